"""The ways to step a game. All take the same random actions, which are drawn beforehand."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Discrete

from zoo_bridge import api
from zoo_bridge.bench.games import Game, first_states
from zoo_bridge.bench.timing import Play
from zoo_bridge.core import Env
from zoo_bridge.core.memory import bytes_of, require_memory
from zoo_bridge.core.spaces import bounds
from zoo_bridge.pools.teams import first_shapes
from zoo_bridge.tuning import kernel_jit, vectorized

PURE_JAX, LIMIT, PLAIN_LOOP = "pure JAX", "the limit", "plain loop"


def _steps_per_call(copies: int) -> int:
    return min(500, max(26, 16_384 // copies))


def require_room(env: Env, copies: int) -> None:
    """Refuse so many copies that a scan's observations alone would not fit into memory."""
    outputs = bytes_of(first_shapes(env)[1].observation) * _steps_per_call(copies) * copies
    require_memory("--copies", copies, outputs, jax.devices()[:1])


def random_actions(env: Env, copies: int) -> np.ndarray:
    """`[steps, copies, agents]`: one call's worth, enough to hide the cost of calling a scan."""
    space, rng = env.action_space(env.agents[0]), np.random.default_rng(0)
    shape = (_steps_per_call(copies), copies, len(env.agents), *(space.shape or ()))
    if isinstance(space, Discrete):
        return rng.integers(int(space.n), size=shape, dtype=np.int32)
    return rng.uniform(*bounds(space), shape).astype(np.float32)


def scan(game: Game, copies: int, limit: bool = False) -> Play:
    """No host in the loop. The outputs of every step are kept, on the device."""
    step = jax.vmap(game.bare_step if limit else game.step)

    def play_all(states: Any, actions: Any, key: Any) -> Any:
        def one(carry: Any, actions: Any) -> Any:
            key, step_key = jax.random.split(carry[1])
            states, outputs = step(carry[0], actions, jax.random.split(step_key, copies))
            return (states, key), outputs

        return jax.lax.scan(vectorized(one, copies) if limit else one, (states, key), actions)

    compiled = (kernel_jit if limit else jax.jit)(play_all)
    actions = jax.device_put(random_actions(game.env, copies))
    arguments = first_states(game, copies), actions, jax.random.key(1)

    def play() -> int:
        jax.block_until_ready(compiled(*arguments))
        return len(actions) * copies

    return play


def plain_loop(game: Game, copies: int) -> Play:
    """What people write by hand: `jit(vmap(step))`, new keys, and `np.asarray` on the outputs."""
    step, rows = jax.jit(jax.vmap(game.step)), random_actions(game.env, copies)[:50]
    states, key = first_states(game, copies), jax.random.key(1)

    def play() -> int:
        nonlocal states, key
        for actions in rows:
            key, step_key = jax.random.split(key)
            states, outputs = step(states, actions, jax.random.split(step_key, copies))
            jax.tree.map(np.asarray, outputs)
        return len(rows) * copies

    return play


def stepping_vector(venv: Any, rows: np.ndarray, slots_per_copy: int = 1) -> Play:
    """For Gymnasium's API with next-step resets. A step that only resets is not a game step."""

    def play() -> int:
        resets = 0
        for actions in rows:
            _, _, terminated, truncated, _ = venv.step(actions)
            resets += int(np.count_nonzero(terminated | truncated))
        return (len(rows) * len(terminated) - resets) // slots_per_copy

    return play


def stepping_sb3(venv: Any, rows: np.ndarray, slots_per_copy: int = 1) -> Play:
    venv.reset()

    def play() -> int:
        for actions in rows:
            venv.step(actions)
        return len(rows) * venv.num_envs // slots_per_copy

    return play


def stepping_parallel(env: Any, rows: np.ndarray) -> Play:
    choices = [dict(zip(env.possible_agents, row[0].tolist(), strict=True)) for row in rows]
    env.reset(seed=0)

    def play() -> int:
        for actions in choices:
            env.step(actions)
            if not env.agents:
                env.reset()
        return len(choices)

    return play


def slot_actions(env: Env, copies: int) -> np.ndarray:
    rows = random_actions(env, copies)
    return rows.reshape(len(rows), -1, *rows.shape[3:])


def vector(env: Env, copies: int, staggered: bool = False) -> Play:
    venv, rows = api.to_vector(env, copies), slot_actions(env, copies)
    venv.reset(seed=0)
    length = env.time_limit or 0
    for age in range(length if staggered else 0):
        venv.step(rows[0])
        venv.reset(options={"reset_mask": np.arange(copies) % length == age})
    return stepping_vector(venv, rows, len(env.agents))


def sb3(env: Env, copies: int) -> Play:
    return stepping_sb3(api.to_sb3(env, copies, 0), slot_actions(env, copies), len(env.agents))


def parallel(env: Env) -> Play:
    return stepping_parallel(api.to_parallel(env), random_actions(env, 1))


def standard(name: str, game: Game, copies: int) -> dict[str, Callable[[], Play]]:
    """The contenders that need no other library than the game's suite and SB3."""
    builders = {
        LIMIT: functools.partial(scan, game, copies, limit=True),
        PURE_JAX: functools.partial(scan, game, copies),
        PLAIN_LOOP: functools.partial(plain_loop, game, copies),
        "to_vector": functools.partial(vector, game.env, copies),
    }
    if name == "simple_spread" and copies > 1:  # elsewhere, episodes differ in length anyway
        builders["to_vector, staggered"] = functools.partial(vector, game.env, copies, True)
    if importlib.util.find_spec("stable_baselines3"):
        builders["to_sb3"] = functools.partial(sb3, game.env, copies)
    if copies == 1:
        builders["to_parallel"] = functools.partial(parallel, game.env)
    return dict(builders)
