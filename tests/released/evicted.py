"""A state whose games run against opponents of every kind, none of which its pool holds any more.

To pin a release, call `record` and `record_hosted` with that release on the path.
"""

import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

import zoo_bridge as zb
from tests.policies.models import SINE
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.policies import (
    HostPolicy,
    JaxPolicy,
    NormalizedPolicy,
    RandomPolicy,
    as_policy,
    from_sb3,
)
from zoo_bridge.policies.lookup import LookupPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population

GAME = zb.make("zoo/matrix", payoffs=[[1, 2, 3], [4, 5, 6], [7, 8, 9]], rounds=9)
COPIES = 8


def adapter(**policies):
    pool = Population(GAME, "player_1")
    for name, policy in (policies or {"other": RandomPolicy()}).items():
        pool.add(name, policy)
    return zb.to_vector(OpponentWrapper(GAME, pool, learner="player_0"), COPIES)


def rewards(venv):
    return [venv.step((np.arange(COPIES) + step) % 3)[1].tolist() for step in range(6)]


def _scripted(weight, observation, mask, key):
    return (weight * jnp.abs(observation).argmax()).astype(int) % 3


def _hosted(observation):
    return int(np.abs(observation[-1]) * 9) % 3


class _Malib:
    def compute_action(self, observation, act_mask, evaluate, hidden_state):
        return np.abs(observation).argmax(1) % 3


def _recorded(**policies):
    venv = adapter(**policies)
    for copy in range(COPIES):
        venv.pin(list(policies)[copy % len(policies)], copies=[copy])
    venv.reset(seed=0)
    venv.step(np.zeros(COPIES, int))
    return venv.get_state(), rewards(venv)


def record(file):
    def model(env):
        return PPO("MlpPolicy", env, policy_kwargs={"net_arch": [4]}, n_steps=8, seed=0).learn(8)

    normalizer = Normalizer(np.full(7, 0.3), np.full(7, 0.1), 5, 1e-8)
    network = from_sb3(model(zb.to_sb3(GAME, 4)), deterministic=True)
    known = _recorded(
        random=RandomPolicy(),
        lookup=LookupPolicy(np.zeros((1, 2)), [2], 3),
        network=network,
        wrapped=NormalizedPolicy(network, normalizer),
        normalized=from_sb3(model(VecNormalize(zb.to_sb3(GAME, 4))), deterministic=True),
    )
    script, host = JaxPolicy(_scripted, np.float32(2)), HostPolicy(_hosted)
    wrapped = {"a": NormalizedPolicy(script, normalizer), "b": NormalizedPolicy(host, normalizer)}
    own = _recorded(script=script, host=host, **wrapped)
    Path(file).write_bytes(pickle.dumps({"known": known, "own": own}))


def record_hosted(file):
    """The kinds that play on the host and are instances of our classes."""
    venv, options = VecNormalize(zb.to_sb3(GAME, 4)), {"policy_kwargs": {"net_arch": [4], **SINE}}
    model = PPO("MlpPolicy", venv, n_steps=8, seed=0, **options).learn(8)
    policies = {"sb3": from_sb3(model, deterministic=True), "malib": as_policy(_Malib())}
    Path(file).write_bytes(pickle.dumps(_recorded(**policies)))
