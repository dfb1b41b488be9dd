"""Policies that play in Python."""

import random
import warnings

import jax
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from sb3_contrib import ARS, QRDQN, MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

import zoo_bridge as zb
from tests.policies.models import (
    CHOICE,
    FORCE,
    SINE,
    VECTOR,
    Greedy,
    Noise,
    actions,
    assert_close,
    build,
    draw,
    expected_probabilities,
    keys,
)
from zoo_bridge.core.errors import InvalidArgumentError, OpponentError, UnsupportedError
from zoo_bridge.core.learnable import (
    encode_observation,
    learnable_action_space,
    learnable_observation_space,
)
from zoo_bridge.policies import HostPolicy, HostPolicyWarning, RandomPolicy, as_policy, from_sb3
from zoo_bridge.selfplay import Population, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::zoo_bridge.policies.HostPolicyWarning")


def decide(policy, observations, masks=None, memory=()):
    count = len(jax.tree.leaves(observations)[0])
    return policy.decide(memory, observations, masks, np.arange(count, dtype=np.uint32))


def test_a_batched_function_is_called_once_under_nested_vmaps():
    calls = []

    def largest(observations):
        calls.append(observations.shape)
        return observations[:, :4].argmax(1)

    policy = HostPolicy(largest, batched=True).fitted(VECTOR, CHOICE)
    observations = draw(VECTOR, 6).reshape(2, 3, 5)
    chosen = jax.jit(jax.vmap(jax.vmap(policy.act)))(observations, None, keys(6).reshape(2, 3))
    np.testing.assert_array_equal(chosen, observations[..., :4].argmax(-1))
    assert calls == [(6, 5)]


@pytest.mark.parametrize(
    "function",
    [
        lambda observation: 2,
        lambda observation, mask: mask.argmax(),
        lambda observation, mask=None: [mask.argmax()],
        lambda observation, mask, offset=0: torch.tensor(mask.argmax() + offset),
        lambda observation, mask, rng: float(rng.choice(np.flatnonzero(mask))),
    ],
)
def test_functions_get_the_arguments_that_they_name(function):
    action = as_policy(function).act(np.zeros(5), np.arange(4) == 2, jax.random.PRNGKey(0))
    assert (action, action.dtype) == (2, np.int32)


def test_a_function_remembers():
    def count(memory, observation):
        return {"seen": memory["seen"] + 1}, {"say": memory["seen"]}

    policy = HostPolicy(count, memory={"seen": 0}).fitted(VECTOR, Dict(say=CHOICE))

    def step(memory, key):
        return policy.step(memory, np.zeros(5, np.float32), None, key)

    assert jax.lax.scan(step, policy.initial_memory(), keys(3))[1]["say"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("result", [np.nan, 1.5, 2**32 + 1, None, [1, 2], "1"])
def test_a_cast_does_not_hide_a_wrong_action(result):
    policy = HostPolicy(lambda observation: result).fitted(VECTOR, CHOICE)
    with pytest.raises(OpponentError, match="returned"):
        decide(policy, draw(VECTOR))


def test_global_generators_are_seeded_and_put_back():
    def sloppy(observation):
        return random.randrange(99) + np.random.randint(99) + int(torch.randint(99, ()))

    def global_draws():
        return sloppy(None), sloppy(None)

    def seed_all(seed):
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)

    policy = HostPolicy(sloppy).fitted(VECTOR, Discrete(300))
    seed_all(1)
    undisturbed = global_draws()
    seed_all(1)
    first = decide(policy, draw(VECTOR))[1]
    assert global_draws() == undisturbed
    np.testing.assert_array_equal(decide(policy, draw(VECTOR))[1], first)
    assert len(set(first)) > 1


def test_the_user_is_told_once():
    def told_once(observation):
        return 0

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            as_policy(told_once).fitted(VECTOR, CHOICE)
    assert [warning.category for warning in caught] == [HostPolicyWarning]
    assert "slower" in str(caught[0].message)


@pytest.mark.parametrize(
    ("opponent", "remedy"),
    [
        (RandomPolicy, "instance"),
        (None, "cannot play"),
        (lambda params, observation, mask, key: 0, "JaxPolicy"),
    ],
)
def test_what_cannot_play_is_refused(opponent, remedy):
    with pytest.raises(InvalidArgumentError, match=remedy):
        as_policy(opponent)


def test_a_malib_policy_is_frozen():
    player, observations = Greedy(), draw(VECTOR, 32)
    masks = np.tile([True, False, True, True], (32, 1))
    scores = player.actor(torch.tensor(observations)).detach().numpy()
    policy = as_policy(player).fitted(VECTOR, CHOICE)
    player.actor.weight.data.neg_()
    expected = np.where(masks, scores, -np.inf).argmax(1)
    np.testing.assert_array_equal(actions(policy, observations, masks), expected)


def test_a_malib_policy_carries_its_hidden_state():
    class Counting:
        def get_initial_state(self, batch_size):
            return [np.zeros((batch_size, 1))]

        def compute_action(self, observation, act_mask, evaluate, hidden_state):
            return hidden_state[0][:, 0], None, None, [hidden_state[0] + 1]

    policy = as_policy(Counting()).fitted(VECTOR, CHOICE)
    memory, chosen = decide(policy, draw(VECTOR, 2), memory=[np.float32([[0], [2]])])
    assert (memory[0].tolist(), chosen.tolist()) == ([[1], [3]], [0, 2])


def insert_dropout(policy):
    policy.mlp_extractor.policy_net.insert(1, torch.nn.Dropout())


def add_hook(policy):
    policy.action_net.register_forward_hook(lambda module, inputs, outputs: -outputs)


def mix_activations(policy):
    policy.mlp_extractor.policy_net[3] = torch.nn.ReLU()


def replace_method(policy):
    policy.action_net.forward = lambda latent: latent[:, :4]


def script(policy):
    policy.action_net = torch.jit.script(policy.action_net)


def bare_activation(policy):
    policy.action_net = torch.nn.Sequential(policy.action_net, torch.nn.ReLU())


@pytest.mark.parametrize(
    "change", [insert_dropout, add_hook, mix_activations, replace_method, script, bare_activation]
)
def test_a_changed_network_plays_as_it_was_changed(change):
    model, observations = build(PPO), draw(VECTOR, 64)
    change(model.policy)
    policy = from_sb3(model, deterministic=True)
    assert isinstance(policy, HostPolicy) == (change in (add_hook, script))
    expected = model.predict(observations, deterministic=True)[0]
    np.testing.assert_array_equal(actions(policy, observations), expected)


def test_a_model_with_its_own_predict_is_refused():
    class Contrary(DQN):
        def predict(self, *arguments, **options):
            return 0, None

    with pytest.raises(UnsupportedError, match="predict"):
        from_sb3(build(Contrary))


@pytest.mark.parametrize("algorithm", [PPO, MaskablePPO])
def test_a_hosted_model_is_a_frozen_copy_with_sb3s_distribution(algorithm):
    env = VecNormalize(DummyVecEnv([Noise]))
    model, observation = build(algorithm, env, **SINE).learn(8), draw(VECTOR, 1)
    policy = from_sb3(model).fitted(VECTOR, CHOICE)
    mask = np.array([[True, True, False, True]])
    expected = (expected_probabilities(model, env.normalize_obs(observation)) * mask)[0]
    model.policy.action_net.bias.data[0] += 9
    drawn = decide(policy, observation.repeat(5000, 0), mask.repeat(5000, 0))[1]
    np.testing.assert_allclose(np.bincount(drawn) / 5000, expected / expected.sum(), atol=0.025)
    assert 2 not in drawn
    # A decision depends on its own seed, not on which others are due.
    fewer = decide(policy, observation.repeat(50, 0), mask.repeat(50, 0))[1]
    np.testing.assert_array_equal(fewer, drawn[:50])


@pytest.mark.parametrize(
    ("algorithm", "action_space"),
    [
        (DQN, CHOICE),
        (QRDQN, CHOICE),
        (SAC, FORCE),
        (PPO, FORCE),
        (PPO, MultiBinary(3)),
        (PPO, MultiDiscrete([2, 3])),
        (MaskablePPO, MultiDiscrete([2, 3])),
    ],
)
def test_hosted_models_of_each_kind(algorithm, action_space):
    model, observations = build(algorithm, Noise(VECTOR, action_space), **SINE), draw(VECTOR, 64)
    policy = from_sb3(model, deterministic=True).fitted(VECTOR, action_space)
    assert_close(actions(policy, observations), model.predict(observations, deterministic=True)[0])
    if action_space is CHOICE:
        model.exploration_rate = 0.5
        masks = np.tile([False, True, False, True], (64, 1))
        assert set(decide(from_sb3(model), observations, masks)[1]) == {1, 3}


class OwnPredict(DQNPolicy):
    def _predict(self, observation, deterministic=True):
        return super()._predict(observation)


@pytest.mark.parametrize(
    ("make", "values"),
    [
        (lambda: build(QRDQN), lambda policy, x: policy.quantile_net(x).mean(1)),
        (
            lambda: ARS("MlpPolicy", Noise(), zero_policy=False, seed=0),
            lambda policy, x: policy.action_net(x),
        ),
        (lambda: build(DQN, policy=OwnPredict), lambda policy, x: policy.q_net(x)),
    ],
    ids=["QRDQN", "ARS", "own predict"],
)
@pytest.mark.parametrize("hosted", [False, True])
def test_a_greedy_model_whose_best_move_is_masked_plays_its_second_best(make, values, hosted):
    model, observations = make(), draw(VECTOR, 32)
    if hosted:
        model.policy.register_forward_hook(print)
    ranked = values(model.policy, torch.as_tensor(observations)).argsort(descending=True).numpy()
    masks = np.arange(4) != ranked[:, :1]
    policy = from_sb3(model, deterministic=True)
    assert isinstance(policy, HostPolicy) == hosted
    np.testing.assert_array_equal(actions(policy, observations, masks), ranked[:, 1])


@pytest.mark.parametrize("options", [{}, SINE], ids=["translated", "hosted"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_diverged_network_neither_enters_a_pool_nor_gets_a_score(options, value):
    game = zb.make("zoo/rock_paper_scissors")
    model = build(PPO, Noise(game.observation_space("player_0"), Discrete(3)), **options)
    next(model.policy.parameters()).data[0, 0] = value
    with pytest.raises(InvalidArgumentError, match="'late' hold NaN or infinity"):
        Population(game).add("late", model)
    with pytest.raises(InvalidArgumentError, match="the evaluated policy hold NaN or infinity"):
        evaluate(game, model, RandomPolicy())


@pytest.mark.parametrize("action_space", [CHOICE, FORCE])
def test_a_hosted_lstm_carries_its_state(action_space):
    options = {"lstm_hidden_size": 3, "n_lstm_layers": 2, **SINE}
    model = build(RecurrentPPO, Noise(VECTOR, action_space), "MlpLstmPolicy", **options)
    policy, state = from_sb3(model, deterministic=True), None
    memory = jax.tree.map(lambda part: np.stack([part] * 4), policy.initial_memory())
    for observations in draw(VECTOR, 12).reshape(3, 4, 5):
        expected, state = model.predict(observations, state, deterministic=True)
        memory, chosen = decide(policy, observations, memory=memory)
        assert_close(chosen, expected)
        assert_close(memory[1], state[1].swapaxes(0, 1))


def test_a_hosted_model_speaks_the_games_own_spaces():
    picture = Box(0, 255, (36, 40, 2), np.uint8)
    seen = Dict(type=Tuple([Discrete(3, start=5), Box(0, 1, ())]), picture=picture)
    done = Dict(move=Discrete(3, start=-1), say=Discrete(2))
    env = Noise(learnable_observation_space(seen), learnable_action_space(done))
    model = build(PPO, env, "MultiInputPolicy")
    model.policy.register_forward_hook(print)  # which keeps it in torch
    observations = draw(seen, 32)
    chosen = actions(from_sb3(model, deterministic=True).fitted(seen, done), observations)
    encoded = jax.device_get(jax.vmap(lambda row: encode_observation(seen, row))(observations))
    expected = model.predict(encoded, deterministic=True)[0]
    np.testing.assert_array_equal(chosen["move"], expected[:, 0] - 1)
    np.testing.assert_array_equal(chosen["say"], expected[:, 1])
