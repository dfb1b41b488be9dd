"""What a game that runs in Python needs from those who play it. For a pure game, all is a no-op."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from zoo_bridge.core.env import Env, State
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.core.wrapper import Wrapper


class Session:
    """Owns the instances of a game that one adapter or one evaluation plays, one for each copy.

    Attributes:
        renders: Whether they must be able to draw themselves. Set it before the first start.
    """

    renders = False

    def starting(self, seeds: Sequence[int | None] = ()) -> contextlib.AbstractContextManager[Any]:
        """A block in which `reset` starts this session's instances. Await its results inside.

        It ends with `raise_error`.

        Args:
            seeds: By copy, a seed that its next episode gets as it is, in place of a drawn one.
        """
        return contextlib.nullcontext()

    def raise_error(self) -> None:
        """Raise what an instance has raised in a compiled call, if that has not been done yet."""

    def saved(self, state: State) -> bytes | None:
        """A pickle of the instances, which the batch of bare states must refer to."""
        return None

    def restore(self, instances: Any, state: State) -> State:
        """Take over the unpickled result of `saved`, and return `state` referring to it."""
        return state

    def close(self) -> None:
        """Close the instances."""


def session_of(env: Env) -> Session:
    """A new session for the game under this stack."""
    game: Any = env.unwrapped
    return Session() if is_pure(env) else game.open_session()


def is_pure(env: Env) -> bool:
    """Whether the state holds the whole game, so that any state can be stepped, and again."""
    return not hasattr(type(env.unwrapped), "open_session")


def require_pure(env: Env, purpose: str) -> None:
    if not is_pure(env):
        raise UnsupportedError(
            f"{purpose} needs a game whose state is a tree of arrays, and {env.name} keeps its "
            "state in a Python object. Write the game as a zb.Env for that."
        )


def bare_state(env: Env, state: State) -> State:
    """The state of the game under all wrappers."""
    return bare_state(env.env, env.inner_state(state)) if isinstance(env, Wrapper) else state


def with_bare_state(env: Env, state: State, change: Callable[[State], State]) -> State:
    """`state` with `change` applied to that of the game under all wrappers."""
    if not isinstance(env, Wrapper):
        return change(state)
    return env.with_inner_state(state, with_bare_state(env.env, env.inner_state(state), change))
