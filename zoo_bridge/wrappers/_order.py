"""Refusing an order of wrappers that makes no sense."""

from zoo_bridge.core import Env, Wrapper
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.wrapper import layers


def refuse_outside(wrapper: Wrapper, kind: type[Env], reason: str) -> None:
    """Raise, naming the right order, if `wrapper` stands anywhere outside a wrapper of `kind`."""
    for layer in layers(wrapper.env):
        if isinstance(layer, kind):
            outer, inner = type(wrapper).__name__, type(layer).__name__
            raise IncompatibleError(
                f"{outer} cannot stand outside {inner}: {reason}. Use {inner}({outer}(env))."
            )


def refuse_second(wrapper: Wrapper, kind: type[Env], reason: str) -> None:
    """Raise if the stack under `wrapper` already holds a wrapper of `kind`."""
    if any(isinstance(layer, kind) for layer in layers(wrapper.env)):
        raise IncompatibleError(
            f"{wrapper.env!r} already holds {kind.__name__}, and {reason}. Keep one of the two."
        )
