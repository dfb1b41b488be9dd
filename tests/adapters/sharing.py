"""Adapters over one game object would each compile the same code. Tests let them share it."""

import contextlib
from unittest import mock

from zoo_bridge.runner import runner


@contextlib.contextmanager
def shared_programs():
    """A program holds no state, so runners with equal arguments can use the same one."""
    build, built = runner.Program, []

    def program(env, view, *arguments):
        kind = type(view), vars(view), arguments
        for other_kind, other in built:
            if other_kind == kind and other.runs(env):
                return other
        built.append((kind, build(env, view, *arguments)))
        return built[-1][1]

    with mock.patch.object(runner, "Program", program):
        yield
