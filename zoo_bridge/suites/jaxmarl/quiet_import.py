"""Imports JaxMARL without its messages, and leaves the standard streams as they were."""

import contextlib
import sys

from zoo_bridge.core.errors import MissingExtraError
from zoo_bridge.suites._foreign import silenced


def _import_jaxmarl() -> None:
    # Halfway through, JaxMARL points stdout and stderr at `sys.__stdout__` and `sys.__stderr__`.
    original = sys.__stdout__
    with silenced(), contextlib.redirect_stderr(sys.stderr):
        sys.__stdout__ = sys.stdout  # type: ignore[assignment, misc]
        try:
            import jaxmarl  # noqa: F401
        except AttributeError as error:
            if getattr(error.obj, "__name__", None) != "mujoco":
                raise
            raise MissingExtraError(
                "JaxMARL imports Brax, whose packages mujoco and mujoco-mjx are installed in "
                "versions that do not match. Uninstall brax, or in your zoo_bridge checkout run: "
                'pip install ".[mabrax]"'
            ) from error
        finally:
            sys.__stdout__ = original  # type: ignore[misc]


_import_jaxmarl()
