"""Translated policies against SB3's own distributions, live and from a .zip."""

import jax
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize, VecTransposeImage

from tests.policies.models import (
    CHOICE,
    FORCE,
    VECTOR,
    Noise,
    actions,
    assert_close,
    build,
    draw,
    expected_probabilities,
    keys,
    probabilities,
    sb3_probabilities,
)
from zoo_bridge.core.errors import IncompatibleError, UnsupportedError
from zoo_bridge.core.learnable import (
    encode_observation,
    learnable_action_space,
    learnable_observation_space,
)
from zoo_bridge.policies import NetworkPolicy, from_sb3
from zoo_bridge.policies.sb3.architecture import ACTIVATIONS
from zoo_bridge.policies.sb3.operations import OPERATIONS

IMAGE = Box(0, 255, (36, 44, 3), np.uint8)
MIXED = Dict(
    [
        ("z", Box(np.float32([[0, 1], [2, 3]]), 9)),
        ("it's: Box(", Discrete(3)),
        ("picture", IMAGE),
        ("a", MultiDiscrete([2, 3])),
        ("bits", MultiBinary(3)),
    ]
)


@pytest.fixture
def convert(tmp_path):
    """The live model's translation, having checked that its .zip gives the very same."""

    def both_ways(model, **options):
        model.save(tmp_path / "model")
        live, saved = from_sb3(model, **options), from_sb3(tmp_path / "model.zip", **options)
        assert isinstance(live, NetworkPolicy)
        assert jax.tree.structure(live) == jax.tree.structure(saved)
        jax.tree.map(np.testing.assert_array_equal, live, saved)
        return live

    return both_ways


@pytest.mark.parametrize(
    ("algorithm", "kind", "observation_space", "action_space", "options"),
    [
        (PPO, "MlpPolicy", VECTOR, CHOICE, {}),
        (A2C, "MlpPolicy", Discrete(6), MultiDiscrete([2, 3]), {"net_arch": []}),
        (PPO, "MlpPolicy", VECTOR, MultiBinary(3), {"net_arch": {"pi": [3], "vf": [4, 4]}}),
        (MaskablePPO, "MlpPolicy", MultiBinary(6), MultiBinary(3), {}),
        (PPO, "MlpPolicy", Box(0, 255, (4, 5, 2), np.uint8), CHOICE, {}),
        (PPO, "MlpPolicy", Box(0, 9, (4, 5, 2), np.uint8), CHOICE, {}),
        (PPO, "CnnPolicy", IMAGE, CHOICE, {"share_features_extractor": False}),
        (A2C, "CnnPolicy", Box(0, 1, (2, 36, 36)), CHOICE, {"normalize_images": False}),
        (MaskablePPO, "MultiInputPolicy", MIXED, CHOICE, {}),
    ],
)
def test_discrete_distributions(convert, algorithm, kind, observation_space, action_space, options):
    model = build(algorithm, Noise(observation_space, action_space), kind, **options)
    observations = draw(observation_space)
    policy = convert(model).fitted(observation_space, action_space)
    assert_close(probabilities(policy, observations), expected_probabilities(model, observations))
    greedy = actions(from_sb3(model, deterministic=True), observations)
    np.testing.assert_array_equal(greedy, model.predict(observations, deterministic=True)[0])


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if ACTIVATIONS[name]])
def test_activations_are_torchs(name):
    values = np.linspace(-25, 25, 201, dtype=np.float32)
    ours = jax.jit(OPERATIONS[ACTIVATIONS[name]])
    assert_close(ours(values), getattr(torch.nn, name)()(torch.tensor(values)))


def test_the_activation_is_read_from_the_model(convert):
    model, observations = build(PPO, activation_fn=torch.nn.GELU), draw(VECTOR)
    expected = expected_probabilities(model, observations)
    assert_close(probabilities(convert(model), observations), expected)


@pytest.mark.parametrize("algorithm", [MaskablePPO, PPO, DQN])
def test_draws_follow_the_masked_distribution(convert, algorithm):
    model, observation = build(algorithm), draw(VECTOR, 1)
    mask = np.array([[True, False, True, True]])
    if algorithm is DQN:
        model.exploration_rate = 0.3
        values = model.q_net(torch.tensor(observation)).detach().numpy()
        mask = values < values.max()
        expected = 0.1 * mask + 0.7 * (values == values[mask].max())
    elif algorithm is MaskablePPO:
        expected = expected_probabilities(model, observation, action_masks=mask)
    else:
        expected = expected_probabilities(model, observation) * mask
        expected /= expected.sum()
    policy = convert(model)
    assert_close(probabilities(policy, observation, mask), expected)
    drawn = actions(policy, observation.repeat(20_000, 0), mask.repeat(20_000, 0))
    shares = np.bincount(drawn, minlength=4) / 20_000
    assert shares[~mask[0]].sum() == 0
    np.testing.assert_allclose(shares, expected[0], atol=0.015)


@pytest.mark.parametrize("deterministic", [False, True])
def test_no_output_makes_it_choose_a_masked_action(deterministic):
    policy = from_sb3(build(PPO, Noise(VECTOR, MultiDiscrete([3, 4]))), deterministic)
    rng = np.random.default_rng(0)
    logits = np.float32(rng.choice([np.nan, np.inf, -np.inf, 1e30, -1e30, 0, 90], (3000, 7)))
    masks = rng.random((3000, 7)) < 0.4
    rows = np.arange(3000)
    masks[rows, rng.integers(0, 3, 3000)] = masks[rows, rng.integers(3, 7, 3000)] = True
    chosen = jax.jit(jax.vmap(policy.choose))({"logits": logits}, masks, keys(3000))
    assert np.take_along_axis(masks, np.asarray(chosen) + np.array([0, 3]), 1).all()


def test_nan_weights_show_in_the_outputs():
    model = build(PPO, activation_fn=torch.nn.ReLU)
    model.policy.mlp_extractor.policy_net[0].bias.data[0] = np.nan
    _, outputs = jax.jit(from_sb3(model).forward)((), draw(VECTOR)[0])
    assert np.isnan(outputs["logits"]).all()


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (PPO, {}),
        (A2C, {"use_sde": True, "full_std": False}),
        (PPO, {"use_sde": True, "use_expln": True, "squash_output": True}),
        (SAC, {}),
        (SAC, {"use_sde": True, "clip_mean": 0.5}),
        (TD3, {}),
    ],
)
def test_continuous_distributions(convert, algorithm, options):
    model, observations = build(algorithm, Noise(VECTOR, FORCE), **options), draw(VECTOR)
    expected = model.predict(observations, deterministic=True)[0]
    assert_close(
        actions(convert(model, deterministic=algorithm is not TD3), observations), expected
    )
    if algorithm is TD3:
        return
    policy = from_sb3(model)
    _, outputs = jax.jit(jax.vmap(policy.forward))((), observations)
    normal = (model.actor if algorithm is SAC else model.policy).action_dist.distribution
    assert_close(outputs["mean"], normal.loc.detach())
    np.testing.assert_allclose(outputs["std"], normal.scale.detach(), rtol=1e-5)
    with pytest.raises(UnsupportedError, match="continuous"):
        probabilities(policy, observations)
    if not options:
        same = observations[:1].repeat(20_000, 0)
        ours, theirs = actions(policy, same), model.predict(same)[0]
        for moment in (np.mean, np.std):
            np.testing.assert_allclose(moment(ours, 0), moment(theirs, 0), atol=0.04)


@pytest.mark.parametrize(("algorithm", "action_space"), [(DQN, CHOICE), (SAC, FORCE), (TD3, FORCE)])
def test_off_policy_extractors(convert, algorithm, action_space):
    model = build(algorithm, Noise(MIXED, action_space), "MultiInputPolicy")
    observations = draw(MIXED)
    expected = model.predict(observations, deterministic=True)[0]
    assert_close(actions(convert(model, deterministic=True), observations), expected)


@pytest.mark.parametrize("options", [{"n_lstm_layers": 2}, {"enable_critic_lstm": False}])
def test_recurrent_policies_carry_their_state(convert, options):
    model = build(RecurrentPPO, policy="MlpLstmPolicy", lstm_hidden_size=7, **options)
    policy = convert(model)
    memory, state = (
        policy.initial_memory(),
        (torch.zeros(model.policy.lstm_hidden_state_shape),) * 2,
    )
    step, ask = jax.jit(policy.step), jax.jit(policy.probabilities)
    for observation in draw(VECTOR):
        tensor = torch.tensor(observation[None])
        distribution, state = model.policy.get_distribution(tensor, state, torch.zeros(1))
        assert_close(ask(memory, observation, None), sb3_probabilities(distribution)[0])
        memory, _ = step(memory, observation, None, jax.random.PRNGKey(0))


def test_vec_normalize_is_picked_up_and_frozen(tmp_path):
    # The first feature hardly varies, which float32 statistics would get wrong.
    space = Dict(a=Box(np.float32([7.3, -50]), np.float32([7.3001, 90])), b=VECTOR)
    env = VecNormalize(DummyVecEnv([lambda: Noise(space)]), norm_obs_keys=["a"], clip_obs=1.5)
    env.obs_rms["a"].count = 1e-12
    model = build(PPO, env, "MultiInputPolicy").learn(16)
    observations = draw(space)
    expected = expected_probabilities(model, env.normalize_obs(observations))
    model.save(tmp_path / "model")
    env.save(tmp_path / "stats.pkl")
    policies = [
        from_sb3(model),
        from_sb3(tmp_path / "model", vec_normalize=env),
        from_sb3(tmp_path / "model", vec_normalize=tmp_path / "stats.pkl", trust=True),
    ]
    model.learn(16)
    for policy in policies:
        assert_close(probabilities(policy, observations), expected)
    with pytest.raises(UnsupportedError, match="trust=True"):
        from_sb3(tmp_path / "model", vec_normalize=tmp_path / "stats.pkl")
    with pytest.raises(IncompatibleError, match=r"under VecNormalize.*vec_normalize=False"):
        from_sb3(tmp_path / "model")
    with pytest.raises(IncompatibleError, match="statistics of shape"):
        from_sb3(build(PPO), vec_normalize=env)


@pytest.mark.parametrize("transposed", [False, True])
def test_normalised_images(transposed):
    space = Box(0, 255, (4, 5, 2), np.uint8)
    env = DummyVecEnv([lambda: Noise(space)])
    model = build(PPO, VecNormalize(VecTransposeImage(env) if transposed else env)).learn(8)
    images = draw(space)
    seen = model.env.normalize_obs(images.transpose(0, 3, 1, 2) if transposed else images)
    policy = from_sb3(model).fitted(space, CHOICE)
    assert_close(probabilities(policy, images), expected_probabilities(model, seen))


def test_snapshots_are_copies_of_one_architecture():
    model, observations = build(MaskablePPO).learn(8), draw(VECTOR)
    before = expected_probabilities(model, observations)
    first = from_sb3(model).fitted(VECTOR, Discrete(4))
    second = from_sb3(model.learn(16)).fitted(VECTOR, Discrete(4))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert_close(probabilities(first, observations), before)
    assert np.abs(probabilities(second, observations) - before).max() > 1e-4


@pytest.mark.parametrize("x64", [False, True])
def test_fitted_speaks_the_games_own_spaces(x64):
    seen = Dict({"type": Tuple([Discrete(3, start=5), Box(0, 1, ())]), "a.b": VECTOR})
    done = Dict(move=Discrete(3, start=-1), say=Discrete(2))
    env = Noise(learnable_observation_space(seen), learnable_action_space(done))
    model, observations = build(PPO, env, "MultiInputPolicy"), draw(seen)
    with jax.enable_x64(x64):
        policy = from_sb3(model, deterministic=True).fitted(seen, done)
        assert jax.tree.structure(policy.fitted(seen, done)) == jax.tree.structure(policy)
        chosen = actions(policy, observations)
    encoded = jax.device_get(jax.vmap(lambda row: encode_observation(seen, row))(observations))
    expected = model.predict(encoded, deterministic=True)[0]
    np.testing.assert_array_equal(chosen["move"], expected[:, 0] - 1)
    np.testing.assert_array_equal(chosen["say"], expected[:, 1])
    assert chosen["say"].dtype == np.int32


@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (Box(0, 1, (6,)), FORCE, r"\(5,\).*\(6,\)"),
        (MultiDiscrete([2] * 5), FORCE, r"\(5,\).*MultiDiscrete"),
        (Dict(a=VECTOR), FORCE, r"\(5,\).*Dict"),
        (VECTOR, Box(-1, 1, (2,)), r"0\.7.*Box\(-1\.0, 1\.0"),
        (VECTOR, Discrete(2), r"Box.*Discrete\(2\)"),
    ],
)
def test_a_misfit_shows_both_spaces(observation_space, action_space, message):
    policy = from_sb3(build(PPO, Noise(VECTOR, FORCE)))
    with pytest.raises(IncompatibleError, match=message):
        policy.fitted(observation_space, action_space)
