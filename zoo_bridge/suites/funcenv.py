"""Gymnasium's functional JAX environments, `FuncEnv`."""

import importlib
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.envs.functional_jax_env import FunctionalJaxEnv, FunctionalJaxVectorEnv
from gymnasium.experimental.functional import FuncEnv
from gymnasium.spaces import Discrete
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from jax import Array

from zoo_bridge.core import Env, PyTree, State, TimeStep
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, import_extra
from zoo_bridge.suites._foreign.env import ForeignEnv, Outcome
from zoo_bridge.suites._foreign.upstream import accepts, check_options, is_plain, stack_of
from zoo_bridge.suites._foreign.values import as_info, as_member, as_tree, from_tree

# Each game's namespace in Gymnasium's registry, its module there and its class.
_GAMES = {
    "CartPole-v0": ("phys2d", "cartpole", "CartPoleFunctional"),
    "CartPole-v1": ("phys2d", "cartpole", "CartPoleFunctional"),
    "Pendulum-v0": ("phys2d", "pendulum", "PendulumFunctional"),
    "Blackjack-v0": ("tabular", "blackjack", "BlackjackFunctional"),
    "CliffWalking-v0": ("tabular", "cliffwalking", "CliffWalkingFunctional"),
}
_CLIFF_WALKING = "gymnasium.envs.tabular.cliffwalking"


def env_ids() -> list[str]:
    """Gymnasium's own games, without their namespaces `phys2d` and `tabular`."""
    import_extra("flax", "funcenv", "The suite 'funcenv'")
    return list(_GAMES)


def make(name: str, max_cycles: int | None = None, **options: Any) -> Env:
    """The game `name`, with its registered step limit. Option: `params`, the game's own record."""
    game, (namespace, module, kind) = f"funcenv/{name}", _GAMES[name]
    upstream = getattr(importlib.import_module(f"gymnasium.envs.{namespace}.{module}"), kind)()
    check_options(game, options, [] if upstream.default_params is None else ["params"])
    params = options.get("params", upstream.default_params)
    if type(params) is not type(upstream.default_params):
        raise InvalidArgumentError(
            f"params must be a {type(upstream.default_params).__name__}, not {params!r}."
        )
    upstream.default_params = params
    limit = max_cycles or gymnasium.spec(f"{namespace}/{name}").max_episode_steps
    return FunctionalEnv(upstream, limit)


def wrap(upstream: object) -> Env | None:
    """The `Env` for a `FuncEnv`, or for what `gymnasium.make` builds around one."""
    if isinstance(upstream, FuncEnv):
        return FunctionalEnv(upstream, None)
    *wrappers, game = stack_of(upstream, "env")
    if not isinstance(game, FunctionalJaxEnv | FunctionalJaxVectorEnv):
        return None
    for layer in [*wrappers, game]:
        if not is_plain(layer, FunctionalJaxEnv, OrderEnforcing, PassiveEnvChecker, TimeLimit):
            raise IncompatibleError(
                f"The reset and step of {type(layer).__name__} run in Python, and cannot be "
                "compiled. Pass a FuncEnv that makes the same changes, or the result of "
                "gymnasium.make, and use zb.wrappers."
            )
    limits = [layer._max_episode_steps for layer in wrappers if isinstance(layer, TimeLimit)]
    return FunctionalEnv(game.func_env, min(limits, default=None))


class TimedState(NamedTuple):
    """A `FuncEnv` counts no steps."""

    game: State
    steps: Array


class FunctionalEnv(ForeignEnv):
    """All functions of one step get the same key, as in Gymnasium's `FunctionalJaxEnv`."""

    def __init__(self, upstream: FuncEnv, time_limit: int | None) -> None:
        self.upstream, self.time_limit = upstream, time_limit
        self.name = f"funcenv/{type(upstream).__name__}"
        self._drawable = type(upstream).render_image is not FuncEnv.render_image
        # CliffWalking declares its four moves as a Box of one integer.
        self._boxed = type(upstream).transition.__module__ == _CLIFF_WALKING
        self._declare(
            upstream.observation_space, Discrete(4) if self._boxed else upstream.action_space
        )

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        state, timestep = super().reset(key)
        # A first state may hold a plain number where later ones hold an array.
        state = jax.tree.map(lambda model, x: jnp.broadcast_to(x, model.shape), self._state, state)
        return state, timestep

    def _draw(self, state: State) -> np.ndarray:
        import_extra("pygame", "render", "Drawing this game")
        # `render_close` is not called: it would quit pygame, and with it any open window.
        game = from_tree(jax.tree.map(np.asarray, state.game))
        return np.array(self._call("render_image", game, self.upstream.render_init())[1], np.uint8)

    def _reset(self, key: Array) -> Outcome:
        game = self._call("initial", key)
        state, info = TimedState(as_tree(game), jnp.int32(0)), self._call("state_info", game)
        return Outcome(self._observe(game, key), state, info=as_info(info))

    def _step(self, state: TimedState, action: PyTree, key: Array) -> Outcome:
        before, action = from_tree(state.game), action[None] if self._boxed else action
        game, steps = self._call("transition", before, action, key), state.steps + 1
        return Outcome(
            self._observe(game, key),
            TimedState(as_tree(game), steps),
            self._call("reward", before, action, game, key),
            self._call("terminal", game, key),
            self.time_limit is not None and steps >= self.time_limit,
            as_info(self._call("transition_info", before, action, game)),
        )

    def _observe(self, game: State, key: Array) -> PyTree:
        return as_member(self.upstream.observation_space, self._call("observation", game, key))

    def _call(self, name: str, *arguments: Any) -> Any:
        function = getattr(self.upstream, name)
        params = getattr(self.upstream, "default_params", None)
        # After `transform(jax.jit)`, params would be traced, and Blackjack branches on them.
        transformed = "initial" in vars(self.upstream)
        if params is None or transformed or not accepts(function, *arguments, params):
            return function(*arguments)
        return function(*arguments, params)
