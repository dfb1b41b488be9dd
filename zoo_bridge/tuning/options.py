"""`jax.jit` with the compiler settings that suit small simulations."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax

from zoo_bridge._compat import MISSING, NO_LIBRARY_FUSIONS, CompilerOptions, known_options


def tuning_wanted() -> bool:
    """Whether games run compiled on the CPU, JAX allows tuning, and the user has left it on."""
    plain = os.environ.get("ZOO_BRIDGE_TUNING") == "0" or jax.config.values["jax_disable_jit"]
    return not plain and not MISSING and jax.default_backend() == "cpu"


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """A trace makes so many objects that Python would walk all of JAX and torch several times."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def tuned_jit(
    function: Callable[..., Any], also: CompilerOptions | None = None, **options: Any
) -> jax.stages.Wrapped:
    """`jax.jit(function, **options)` with our compiler options, and `also` the given ones.

    A compiler option that the installed XLA does not know is left out.
    """
    wanted = {**NO_LIBRARY_FUSIONS, **(also or {})} if tuning_wanted() else {}
    return jax.jit(function, compiler_options=known_options(wanted), **options)
