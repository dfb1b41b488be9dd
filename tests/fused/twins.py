"""A fused model and SB3's own, made to take the same actions and the same minibatches."""

import jax
import numpy as np
import torch
from gymnasium.spaces import Discrete
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from zoo_bridge.fused import FusedMaskablePPO, FusedPPO, FusedRecurrentPPO

PLAIN = {FusedPPO: PPO, FusedMaskablePPO: MaskablePPO, FusedRecurrentPPO: RecurrentPPO}
SMALL = {"net_arch": [8]}
SETTINGS = {"n_steps": 8, "batch_size": 16, "n_epochs": 2, "gamma": 0.9, "seed": 0, "device": "cpu"}


def as_arrays(tree):
    return jax.tree.map(lambda leaf: np.array(getattr(leaf, "numpy", lambda: leaf)()), tree)


def arrays_of(buffer):
    kept = {name: one for name, one in vars(buffer).items() if isinstance(one, np.ndarray | dict)}
    return as_arrays({name: one for name, one in kept.items() if "seq_" not in name})


class Recorder(BaseCallback):
    """Keeps every step's `locals` and every rollout's buffer."""

    def __init__(self, stop_after=None):
        super().__init__()
        self.steps, self.buffers, self.stop_after = [], [], stop_after

    def _on_step(self):
        names = (
            "obs_tensor",
            "clipped_actions",
            "values",
            "log_probs",
            "new_obs",
            "rewards",
            "dones",
        )
        names += "n_steps", "infos", "action_masks", "lstm_states", "episode_starts"
        step = as_arrays({name: self.locals[name] for name in names if name in self.locals})
        for info in step["infos"]:
            info.get("episode", {}).pop("t", None)
        self.steps.append(
            step | {"clock": self.num_timesteps, "row": self.model.rollout_buffer.pos}
        )
        return self.n_calls != self.stop_after

    def _on_rollout_end(self):
        self.buffers.append(arrays_of(self.model.rollout_buffer))


def force_actions(policy, actions):
    """Makes a policy take given actions, with its own values and log-probabilities of them."""
    rows, forward = iter(actions), policy.forward

    def forced(observation, *memory, **masks):
        chosen = torch.as_tensor(next(rows))
        chosen = chosen.flatten() if isinstance(policy.action_space, Discrete) else chosen
        exact = chosen if isinstance(policy.action_space, Discrete) else chosen.float()
        figures = policy.evaluate_actions(observation, exact, *memory, **masks)[:2]
        states = forward(observation, *memory, **masks)[3:]
        return chosen.reshape(-1, *policy.action_space.shape), *figures, *states

    policy.forward = forced


def assert_close(got, expected, tolerance=1e-5):
    got, expected = as_arrays((got, expected))
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, one), other in zip(
        jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True
    ):
        where = jax.tree_util.keystr(path)
        assert one.shape == other.shape, where
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, err_msg=where)


def learned(model):
    """The weights and the optimizer's moments."""
    return dict(model.policy.state_dict()), model.policy.optimizer.state_dict()["state"]


def assert_learns_as_sb3(
    fused, policy, make_env, rollouts=3, prepare=lambda model: None, **options
):
    """Compares steps, buffers, weights and logs. Returns both models."""
    options = {**SETTINGS, "policy_kwargs": SMALL, **options}
    got, expected = Recorder(), Recorder()
    ours = fused(policy, make_env(), **options)
    before = ours.policy.parameters_to_vector()
    prepare(ours)
    ours.learn(steps := rollouts * ours.n_steps * ours.n_envs, got)
    theirs = PLAIN[fused](policy, make_env(), **options)
    prepare(theirs)
    force_actions(theirs.policy, np.concatenate([buffer["actions"] for buffer in got.buffers]))
    theirs.learn(steps, expected)

    assert np.abs(ours.policy.parameters_to_vector() - before).max() > 1e-4
    assert_close(*(dict(model.policy.state_dict()) for model in (ours, theirs)))
    assert_close(learned(ours), learned(theirs), 1e-4)
    for one, other in zip(got.steps + got.buffers, expected.steps + expected.buffers, strict=True):
        assert_close({name: one[name] for name in other}, other, 1e-4)
    assert_close(*(dict(model.logger.name_to_value) for model in (ours, theirs)), 1e-4)
    assert_close(*([[e["r"], e["l"]] for e in model.ep_info_buffer] for model in (ours, theirs)))
    return ours, theirs
