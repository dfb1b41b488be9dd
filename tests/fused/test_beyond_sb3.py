"""What SB3 lacks: a centralized critic, masks for an LSTM, and leaving inactive agents out."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as masked_evaluation
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnvWrapper

import zoo_bridge as zb
from tests.adapters.games import CLOCK, END, LIMIT, clock
from tests.fused.twins import SETTINGS, SMALL, Recorder, assert_close
from zoo_bridge.fused import FusedMaskablePPO, FusedPPO, FusedRecurrentPPO
from zoo_bridge.policies import from_sb3
from zoo_bridge.policies.sb3.network import SB3Policy
from zoo_bridge.selfplay import evaluate

pytestmark = pytest.mark.filterwarnings("error:Fused")
GAME = clock(knockout=True)
ONE_STEP = {**SETTINGS, "n_epochs": 1, "batch_size": 48, "ent_coef": 0.1, "max_grad_norm": 1e9}


def critic_values(policy, latent, states, seats):
    inputs = torch.cat([latent, torch.as_tensor(states).float(), torch.eye(2)[seats]], -1)
    return policy.value_net(policy.mlp_extractor.forward_critic(inputs))[..., 0]


@pytest.mark.parametrize("recurrent", [False, True])
def test_an_update_with_all_three_features_has_the_gradient_of_a_plain_torch_loss(recurrent):
    options = {"critic": "global", "ignore_inactive": True, **ONE_STEP}
    if recurrent:
        lstm = {**SMALL, "lstm_hidden_size": 4}
        model = FusedRecurrentPPO(
            "MlpLstmPolicy", zb.to_sb3(GAME, 3), policy_kwargs=lstm, **options
        )
    else:
        model = FusedMaskablePPO("MlpPolicy", zb.to_sb3(GAME, 3), policy_kwargs=SMALL, **options)
    policy, recorder = copy.deepcopy(model.policy), Recorder()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np.random, "randint", lambda _: 0)  # so that no sequence is cut
        model.learn(1, recorder)
    buffer = jax.tree.map(torch.as_tensor, recorder.buffers[0])
    seen, starts = buffer["observations"], buffer["episode_starts"]

    def remembered(lstm):
        state, outputs = (torch.zeros(1, 6, 4),) * 2, []
        for row, start in zip(seen, starts, strict=True):
            output, state = lstm(row[None], tuple(part * (1 - start[:, None]) for part in state))
            outputs.append(output)
        return torch.cat(outputs)

    actor, critic = (
        map(remembered, (policy.lstm_actor, policy.lstm_critic)) if recurrent else (seen, seen)
    )
    values = critic_values(
        policy, critic, seen[..., [CLOCK, END]], torch.arange(6).repeat(8, 1) % 2
    )
    assert_close(buffer["values"], values.detach())
    active = (torch.arange(6) % 2 == 0) | (seen[..., CLOCK] == 0)
    legal = torch.arange(3) != seen[..., [CLOCK]] % 3
    logits = policy.action_net(policy.mlp_extractor.forward_actor(actor))
    choice = torch.distributions.Categorical(logits=logits.where(legal, -1e8)[active])
    ratio = (choice.log_prob(buffer["actions"][active][:, 0]) - buffer["log_probs"][active]).exp()
    assert_close(ratio.detach(), torch.ones(len(ratio)))
    advantages = buffer["advantages"][active]
    loss = -(ratio * (advantages - advantages.mean()) / advantages.std()).mean()
    loss += 0.5 * (buffer["returns"] - values).square().mean() - 0.1 * choice.entropy().mean()
    loss.backward()
    # After Adam's first step, its first moment is a tenth of the gradient.
    moments = [
        10 * model.policy.optimizer.state[one]["exp_avg"] for one in model.policy.parameters()
    ]
    assert_close(moments, [one.grad for one in policy.parameters()], 1e-4)


@pytest.fixture(scope="module")
def centralized():
    env = zb.to_sb3(GAME, 3, global_state=True)
    model = FusedPPO("MlpPolicy", env, critic="global", policy_kwargs=SMALL, **ONE_STEP)
    policy, recorder = copy.deepcopy(model.policy), Recorder()
    return model.learn(1, recorder), policy, recorder


def test_a_truncated_episode_is_valued_at_its_last_global_state(centralized):
    _, policy, recorder = centralized
    cut_off = 0
    for step, rewards in zip(recorder.steps, recorder.buffers[0]["rewards"], strict=True):
        expected = step["rewards"]
        for slot, info in enumerate(step["infos"]):
            if info["TimeLimit.truncated"]:
                last = torch.as_tensor(info["terminal_observation"])
                state = [LIMIT, info["terminal_observation"][END]]
                expected[slot] += 0.9 * critic_values(policy, last, state, slot % 2).item()
                cut_off += 1
        assert_close(rewards, expected)
    assert cut_off


def test_a_centralized_model_plays_anywhere_and_trains_only_here(centralized, tmp_path):
    model, seen = centralized[0], centralized[2].buffers[0]["observations"][:, 0]
    model.save(tmp_path / "model")
    plain = PPO.load(tmp_path / "model", zb.to_sb3(GAME, 3))
    expected = model.predict(seen, deterministic=True)[0]
    assert_close(plain.predict(seen, deterministic=True)[0], expected)
    snapshot = from_sb3(tmp_path / "model.zip", deterministic=True)
    chosen = jax.vmap(lambda one: snapshot.act(one, None, jax.random.key(0)))(seen)
    assert_close(chosen, expected)
    with pytest.raises(zb.ZooBridgeError, match=r"zoo_bridge\.fused"):
        plain.learn(1)
    again = FusedPPO.load(tmp_path / "model", model.get_env()).learn(1, Recorder())
    assert (again.critic, again._n_updates) == ("global", 2)
    with pytest.raises(zb.ZooBridgeError, match="made for"):
        FusedPPO.load(tmp_path / "model", zb.to_sb3(clock("ann"), 3)).learn(1)


class Unknown(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


def test_features_that_cannot_work_are_refused_with_the_cause():
    with pytest.raises(zb.ZooBridgeError, match="global"):
        FusedPPO("MlpPolicy", zb.to_sb3(GAME, 3), critic="globl")
    with pytest.raises(zb.ZooBridgeError, match="no global state"):
        FusedPPO("MlpPolicy", zb.to_sb3(Cue(), 3), critic="global")
    model = FusedPPO("MlpPolicy", Unknown(zb.to_sb3(GAME, 3)), ignore_inactive=True, **ONE_STEP)
    with pytest.raises(zb.ZooBridgeError, match=r"ignore_inactive.*Unknown"):
        model.learn(1)


class Cue(zb.Env):
    """A door is shown at the start, and only naming it three steps later pays.

    A third door is masked, and would always pay.
    """

    agents = ("agent_0",)
    time_limit = 3

    def observation_space(self, agent):
        return Box(-1, 1, (2,), np.float32)

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, key):
        state = jnp.stack([0, jax.random.randint(key, (), 0, 2)])
        return state, self._timestep(state, jnp.bool(False))

    def step(self, state, actions, key):
        right = (actions["agent_0"] == state[1]) | (actions["agent_0"] == 2)
        return (state := state.at[0].add(1)), self._timestep(state, right)

    def _timestep(self, state, right):
        now, door = state
        return zb.TimeStep(
            observation={"agent_0": jnp.float32([(now == 0) * (2 * door - 1), now / 3])},
            reward=jnp.float32([right & (now == 3)]),
            terminated=jnp.array([now == 3]),
            truncated=jnp.zeros(1, bool),
            action_mask={"agent_0": np.array([True, True, False])},
        )


@pytest.fixture(scope="module")
def remembering():
    options = {"n_steps": 8, "batch_size": 128, "n_epochs": 4, "learning_rate": 1e-2, "seed": 0}
    lstm = {**SMALL, "lstm_hidden_size": 8}
    model = FusedRecurrentPPO("MlpLstmPolicy", zb.to_sb3(Cue(), 32), policy_kwargs=lstm, **options)
    return model.learn(8000)


def test_memory_solves_a_game_that_needs_it_and_a_snapshot_keeps_it(remembering):
    assert np.mean([episode["r"] for episode in remembering.ep_info_buffer]) > 0.95
    assert (remembering.rollout_buffer.actions < 2).all()
    snapshot = from_sb3(remembering, deterministic=True)
    assert isinstance(snapshot, SB3Policy)
    assert (evaluate(Cue(), snapshot, episodes=32, seed=0).returns == 1).all()


def test_the_hidden_state_is_reset_with_the_episode(remembering):
    """With nothing carried over, an episode's first value depends on its door alone."""
    buffer = remembering.rollout_buffer
    firsts = buffer.episode_starts == 1
    assert np.abs(buffer.hidden_states_vf[:, 0][firsts]).min(0).max() > 0.01
    for door in (-1, 1):
        values = buffer.values[firsts & (buffer.observations[..., 0] == door)]
        assert len(values) > 10
        assert np.ptp(values) < 1e-6


def test_a_model_that_learned_with_masks_is_never_played_without_them(remembering, tmp_path):
    seen, masks = np.zeros((3, 2), np.float32), np.eye(3, dtype=bool)
    assert remembering.predict(seen, action_masks=masks)[0].tolist() == [0, 1, 2]
    with pytest.raises(zb.ZooBridgeError, match="do not fit"):
        remembering.predict(seen, action_masks=masks[0])
    remembering.save(tmp_path / "model")
    plain = RecurrentPPO.load(tmp_path / "model", remembering.get_env())
    with pytest.raises(zb.ZooBridgeError, match="FusedRecurrentPPO"):
        plain.learn(1)
    for model in (remembering, plain):
        with pytest.raises(zb.ZooBridgeError, match="action_masks"):
            evaluate_policy(model, remembering.get_env(), 1)
    assert masked_evaluation(remembering, remembering.get_env(), 32)[0] == 1


def test_masks_that_cannot_reach_a_compiled_rollout_are_not_dropped():
    options = {**SETTINGS, "policy_kwargs": {**SMALL, "lstm_hidden_size": 4}}
    with pytest.raises(zb.ZooBridgeError, match="action masks"):
        FusedRecurrentPPO("MlpLstmPolicy", zb.to_gymnasium(Cue()), **options).learn(8)
