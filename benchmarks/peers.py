"""What people use today, each at its best setting for one process on this machine."""

import importlib.util
import warnings
from functools import partial

import gymnasium
import numpy as np

from zoo_bridge.bench.contenders import (
    random_actions,
    slot_actions,
    stepping_parallel,
    stepping_sb3,
    stepping_vector,
)

# SuperSuit steps its copies one after another, so more of them take longer and gain nothing.
SUPERSUIT_COPIES = 16
SUPERSUIT = "through SuperSuit"
ENVPOOL_IDS = {"cartpole": "CartPole-v1", "snake": "Snake-v1", "connect_four": "ConnectFour-v1"}


def through_supersuit(env, copies):
    import supersuit

    vector = supersuit.pettingzoo_env_to_vec_env_v1(env)
    return supersuit.concat_vec_envs_v1(vector, copies, num_cpus=0, base_class="stable_baselines3")


def mpe2_spread():
    from mpe2.simple_spread.simple_spread import parallel_env

    return parallel_env()


def mpe2(game):
    return stepping_parallel(mpe2_spread(), random_actions(game.env, 1)[:50])


def mpe2_in_supersuit(game, copies):
    copies = min(copies, SUPERSUIT_COPIES)
    venv = through_supersuit(mpe2_spread(), copies)
    return stepping_sb3(venv, slot_actions(game.env, copies)[:25], len(game.env.agents))


def connect_four_in_supersuit(copies):
    """Both players move at random, and two moves count as one step."""
    from pettingzoo.classic.connect_four.connect_four import raw_env
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    copies = min(copies, SUPERSUIT_COPIES)
    # The bare game is faster than the wrapped one, and takes legal moves only.
    venv = through_supersuit(turn_based_aec_to_parallel(raw_env()), copies)
    rows, seen = np.random.default_rng(0).random((26, 2 * copies, 7)), venv.reset()

    def play():
        nonlocal seen
        for preferences in rows:
            seen = venv.step((preferences * seen["action_mask"]).argmax(axis=1))[0]
        return len(rows) * copies // 2

    return play


class OnHost:
    """The wrappers of Gymnax and Brax return JAX arrays, and reset in the same step."""

    def __init__(self, venv, outputs=4):
        self.venv, self.num_envs, self.outputs = venv, venv.num_envs, outputs

    def reset(self):
        self.venv.reset()

    def step(self, actions):
        return [np.asarray(output) for output in self.venv.step(actions)[: self.outputs]]


def gymnax_wrapper(game, copies):
    from gymnax.wrappers.gym import GymnaxToVectorGymWrapper

    venv = OnHost(GymnaxToVectorGymWrapper(game.env.upstream, copies))
    return stepping_sb3(venv, slot_actions(game.env, copies))


def jumanji_wrapper(game):
    """It has no vector form, so its speed is the same for any number of copies."""
    from jumanji.wrappers import JumanjiToGymWrapper

    env, actions = JumanjiToGymWrapper(game.env.upstream), slot_actions(game.env, 1)[:50, 0]
    env.reset()

    def play():
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        return len(actions)

    return play


def gymnasium_cartpole(game, copies):
    venv = gymnasium.make_vec("CartPole-v1", copies, vectorization_mode="vector_entry_point")
    venv.reset(seed=0)
    return stepping_vector(venv, slot_actions(game.env, copies))


def envpool(name, game, copies, threads):
    """Its Connect Four has no opponent, so two random moves count as one step."""
    import envpool

    with warnings.catch_warnings(action="ignore"):
        venv = envpool.make_gymnasium(ENVPOOL_IDS[name], num_envs=copies, num_threads=threads)
        venv.reset()
    return stepping_vector(venv, slot_actions(game.env, copies), 1 + (name == "connect_four"))


def peers(name, game, copies):
    """Names that differ only after a `#` are settings of one peer, of which the best counts."""
    found = {}
    if name == "simple_spread":
        found[SUPERSUIT] = partial(mpe2_in_supersuit, game, copies)
        if copies == 1:
            found["mpe2"] = partial(mpe2, game)
    if name == "connect_four":
        found[SUPERSUIT] = partial(connect_four_in_supersuit, copies)
    if name == "snake":
        found["suite's wrapper"] = partial(jumanji_wrapper, game)
    if name == "cartpole":
        found["suite's wrapper"] = partial(gymnax_wrapper, game, copies)
        found["Gymnasium"] = partial(gymnasium_cartpole, game, copies)
    if name in ENVPOOL_IDS and importlib.util.find_spec("envpool"):
        for threads in (1, 0):  # 0: one for each core
            found[f"EnvPool#{threads}"] = partial(envpool, name, game, copies, threads)
    return found
