"""The benchmark's games, each as the bridge runs it and as its own suite does."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from zoo_bridge.core import Env, PyTree
from zoo_bridge.core.batching import strongly_typed
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population
from zoo_bridge.suites.registry import make

# step(state, the agents' actions, key) -> (state, what a trainer reads)
Step = Callable[[PyTree, Array, Array], tuple[PyTree, PyTree]]


class Game(NamedTuple):
    env: Env
    init: Callable[[Array], PyTree]
    step: Step  # with the suite's own auto-reset
    bare_step: Step  # with no resets


def _jaxmarl(env: Env, fixed_key: Callable[[], Array] | None = None) -> Game:
    upstream = env.upstream

    def stepping(method: Any, fixed_key: Callable[[], Array] | None) -> Step:
        def step(state: PyTree, actions: Array, key: Array) -> tuple[PyTree, PyTree]:
            by_agent = dict(zip(upstream.agents, actions, strict=True))
            seen, state, reward, done, _ = method(
                fixed_key() if fixed_key else key, state, by_agent
            )
            masks = upstream.get_avail_actions(state) if "world_state" in seen else None
            return state, ([seen[agent] for agent in upstream.agents], masks, reward, done)

        return step

    steps = stepping(upstream.step, None), stepping(upstream.step_env, fixed_key)
    return Game(env, lambda key: upstream.reset(key)[1], *steps)


def _simple_spread() -> Game:
    from zoo_bridge._compat import inert_key

    # The bridge skips MPE's noise of size zero, so the limit does too.
    return _jaxmarl(make("jaxmarl/MPE_simple_spread_v3"), inert_key)


def _smax(scenario: str) -> Callable[[], Game]:
    return lambda: _jaxmarl(make("jaxmarl/HeuristicEnemySMAX", scenario=scenario))


def _connect_four() -> Game:
    """A step is the learner's move and a random reply."""
    board = make("pgx/connect_four")
    from pgx.experimental import act_randomly, auto_reset

    pool = Population(board)
    pool.add("random", RandomPolicy())

    def move_and_reply(state: Any, action: Array, key: Array) -> Any:
        moved = board.upstream.step(state, action)
        replied = board.upstream.step(moved, act_randomly(key, moved.legal_action_mask[None])[0])
        return replied.replace(rewards=moved.rewards + replied.rewards)

    def stepping(method: Any) -> Step:
        def step(state: Any, actions: Array, key: Array) -> tuple[PyTree, PyTree]:
            state = method(state, actions[0], key)
            reward = state.rewards[state.current_player]
            return state, (state.observation, state.legal_action_mask, reward, state.terminated)

        return step

    steps = stepping(auto_reset(move_and_reply, board.upstream.init)), stepping(move_and_reply)
    return Game(OpponentWrapper(board, pool), board.upstream.init, *steps)


def _snake() -> Game:
    env = make("jumanji/Snake-v1")
    from jumanji.wrappers import AutoResetWrapper

    def stepping(upstream: Any) -> Step:
        def step(state: PyTree, actions: Array, key: Array) -> tuple[PyTree, PyTree]:
            state, timestep = upstream.step(state, actions[0])
            return state, (timestep.observation, timestep.reward, timestep.last())

        return step

    steps = stepping(AutoResetWrapper(env.upstream)), stepping(env.upstream)
    return Game(env, lambda key: env.upstream.reset(key)[0], *steps)


def _cartpole() -> Game:
    env = make("gymnax/CartPole-v1")
    upstream, params = env.upstream, env.upstream.default_params

    def stepping(method: Any) -> Step:
        def step(state: PyTree, actions: Array, key: Array) -> tuple[PyTree, PyTree]:
            seen, state, reward, *flags, _ = method(key, state, actions[0], params)
            return state, (seen, jnp.asarray(reward), flags)

        return step

    steps = stepping(upstream.step), stepping(upstream.step_env)
    return Game(env, lambda key: upstream.reset(key, params)[1], *steps)


GAMES: dict[str, Callable[[], Game]] = {
    "simple_spread": _simple_spread,
    "smax_3m": _smax("3m"),
    "smax_5m_vs_6m": _smax("5m_vs_6m"),
    "connect_four": _connect_four,
    "snake": _snake,
    "cartpole": _cartpole,
}


def first_states(game: Game, copies: int) -> PyTree:
    """The suite's states of so many new games, in the types that its step returns."""
    init = jax.jit(jax.vmap(lambda key: strongly_typed(game.init(key))))
    return init(jax.random.split(jax.random.key(0), copies))
