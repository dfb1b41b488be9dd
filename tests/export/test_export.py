"""An exported file plays as its policy does, or there is no file."""

import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from sb3_contrib import QRDQN, TQC, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import zoo_bridge as zb
from tests.export.episodes import Noise, assert_plays_alike, run_file_alone
from tests.export.player import run_file
from tests.policies import models
from zoo_bridge import wrappers
from zoo_bridge.core.errors import InvalidArgumentError, StorageError, UnsupportedError
from zoo_bridge.policies import HostPolicyWarning, JaxPolicy, RandomPolicy, export_onnx, from_sb3
from zoo_bridge.selfplay import OpponentWrapper, Population

VECTOR, CHOICE = Box(-2, 2, (5,)), Discrete(4)
FORCE = Box(np.float32([-1, 0.1]), np.float32([2, 0.7]))
NESTED = Dict(
    board=Box(0, 1, (3, 3), bool),
    hand=Tuple([Discrete(3, start=-1), MultiDiscrete([2, 3])]),
    speed=Box(-1, 1, (), np.float64),
)
sweep = pytest.mark.sweep


class Attention(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.embedding = nn.Embedding(9, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)

    def forward(self, tokens):
        return self.layer(self.embedding(tokens.long())).max(dim=1).values


class Pooling(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 16)
        self.layers = nn.Sequential(
            *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2)),
            *(nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.LayerNorm(16)),
        )

    def forward(self, planes):
        return self.layers(planes)


def case(name, algorithm, observations, actions, policy="MlpPolicy", marks=sweep, **keywords):
    return pytest.param(algorithm, observations, actions, policy, keywords, id=name, marks=marks)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "agent.onnx"


def linear(outputs, squash=jnp.tanh):
    """A policy of any vector, whose actions show every entry of it."""

    def apply(params, observation, mask, key):
        weights = np.random.default_rng(0).normal(size=(len(observation), outputs))
        return squash(observation @ weights.astype(np.float32) / 4)

    return JaxPolicy(apply)


def input_names(model):
    return [port.name for port in model.graph.input]


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "policy", "keywords"),
    [
        case("dict", PPO, NESTED, MultiDiscrete([3, 2], start=[-1, 5]), "MultiInputPolicy"),
        case("lstm", RecurrentPPO, VECTOR, FORCE, "MlpLstmPolicy", (), n_lstm_layers=2),
        case("cnn", A2C, Box(0, 255, (36, 36, 3), np.uint8), CHOICE, "CnnPolicy"),
        case("attention", PPO, Box(0, 8, (5,), int), CHOICE, features_extractor_class=Attention),
        case("pooling", PPO, Box(-1, 1, (2, 6, 6)), FORCE, features_extractor_class=Pooling),
        case("bits", PPO, Discrete(7), MultiBinary(3)),
        case("parts of an action", PPO, VECTOR, Dict(push=FORCE, turn=Box(-1, 1, ()))),
        case("gsde", PPO, VECTOR, FORCE, use_sde=True, squash_output=True),
        case("dqn", DQN, VECTOR, Discrete(4, start=2)),
        case("qrdqn", QRDQN, VECTOR, CHOICE, n_quantiles=5),
        case("sac", SAC, VECTOR, FORCE),
        case("td3", TD3, VECTOR, FORCE),
        case("tqc", TQC, NESTED, FORCE, "MultiInputPolicy"),
    ],
)
def test_a_live_model_plays_the_same(file, algorithm, observations, actions, policy, keywords):
    game = Noise([observations], [actions])
    model = models.build(algorithm, zb.to_sb3(game, 1), policy, **keywords)
    onnx.checker.check_model(export_onnx(model, file), full_check=True)
    assert_plays_alike(file, game, from_sb3(model))


def test_statistics_frames_ids_padding_and_masks_are_inside(file):
    game = Noise(
        [NESTED["hand"], Tuple([Discrete(2), MultiDiscrete([4])])], [CHOICE, Discrete(3)], True
    )
    shared = wrappers.PadSpaces(wrappers.FlattenObservation(game))
    stack = wrappers.FrameStack(wrappers.AddIDToObs(shared), 3)
    venv = zb.to_sb3(wrappers.RunningNormalizeObservation(wrappers.TimeLimit(stack, 4)), 2)
    model = models.build(MaskablePPO, venv).learn(32)
    exported = export_onnx(model, file)
    assert input_names(exported) == [
        *("observation.0", "observation.1", "action_mask", "hidden_state", "agent")
    ]
    assert json.loads(exported.metadata_props[1].value) == {"agent_0": 0, "agent_1": 1}
    assert_plays_alike(file, stack, from_sb3(model), run=run_file_alone)

    session = onnxruntime.InferenceSession(file)
    given = {
        "observation.0": [0],
        "observation.1": [[1, 2]],
        "action_mask": [[True] * 4],
        "hidden_state": np.zeros((1, session.get_inputs()[3].shape[1]), np.float32),
    }
    session.run(None, {**given, "agent": [0]})
    for other in (1, 2, -2):  # an agent of other shapes, and two that there are not
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, {**given, "agent": [other]})


def test_each_side_of_self_play_plays_its_own_turns(file):
    game = Noise([VECTOR, Box(0, 1, (2, 2))], [CHOICE, Discrete(3)], True, turn_based=True)
    game.teams = {"cat": ("agent_0",), "mouse": ("agent_1",)}
    stack = wrappers.FlattenObservation(game)
    pool = Population(stack, "cat")
    pool.add("random", RandomPolicy())
    model = models.build(MaskablePPO, zb.to_sb3(OpponentWrapper(stack, {"cat": pool}), 1))
    assert input_names(export_onnx(model, file)) == ["observation", "action_mask"]
    assert_plays_alike(file, stack, from_sb3(model), ["agent_1"])
    with pytest.raises(InvalidArgumentError, match="side="):
        export_onnx(from_sb3(model), file, stack, overwrite=True)


def test_a_zip_needs_no_game_and_acts_as_sb3_does(file):
    model = models.build(PPO, models.Noise(VECTOR, FORCE))
    model.save(file.with_name("model.zip"))
    export_onnx(file.with_name("model.zip"), file)
    seen = models.draw(VECTOR)
    (result,) = run_file(file, [[{"observation": seen}]])
    models.assert_close(result["action"], model.predict(seen, deterministic=True)[0])


@sweep
def test_the_statistics_of_vec_normalize_are_inside(file):
    venv = VecNormalize(zb.to_sb3(Noise([Box(5, 9, (3,))], [FORCE]), 2))
    model = models.build(PPO, venv).learn(32)
    export_onnx(model, file)
    seen = models.draw(Box(5, 9, (3,)))
    (result,) = run_file(file, [[{"observation": seen}]])
    expected = model.predict(venv.normalize_obs(seen), deterministic=True)[0]
    models.assert_close(result["action"], expected)


class LastAction(zb.Wrapper):
    """Shows an agent what it did, and plays the opposite."""

    def observation_space(self, agent):
        return Box(-2, 2, (7,))

    def reset(self, key):
        state, timestep = self.env.reset(key)
        return state, self.shown(timestep, dict.fromkeys(self.agents, jnp.ones(2)))

    def step(self, state, actions, key):
        state, timestep = self.env.step(state, {a: -x for a, x in actions.items()}, key)
        return state, self.shown(timestep, actions)

    def shown(self, timestep, extras):
        seen = {a: jnp.append(x, extras[a]) for a, x in timestep.observation.items()}
        return timestep.replace(observation=seen)


def test_the_users_own_wrapper_and_the_games_own_bounds_are_inside(file):
    game = Noise([VECTOR] * 2, [FORCE, Box(-3, 3, (1,))])
    scaled = wrappers.NormalizeObservation(wrappers.RescaleActions(wrappers.PadSpaces(game)))
    stack = LastAction(scaled)
    export_onnx(linear(2), file, stack)
    assert_plays_alike(file, stack, linear(2))


def test_a_repeated_action_is_held(file):
    game = Noise([VECTOR], [FORCE])
    export_onnx(linear(2), file, wrappers.ActionRepeat(game, 3))
    seen = models.draw(VECTOR, 7)
    steps = [{"observation": row[None], "agent": [0]} for row in seen]
    actions = np.concatenate([result["action"] for result in run_file(file, [steps])])
    models.assert_close(actions, models.actions(linear(2), seen[[0, 0, 0, 3, 3, 3, 6]]))


def test_a_policy_that_samples_gives_its_most_likely_action_and_keeps_its_first_memory(file):
    def odds(params, memory, observation, mask):
        return jax.nn.softmax(memory + observation[:4], where=mask)

    def sample(params, memory, observation, mask, key):
        chances = odds(params, memory, observation, mask)
        return memory * observation[1:], jax.random.choice(key, 4, p=chances)

    def best(params, memory, observation, mask, key):
        return memory * observation[1:], odds(params, memory, observation, mask).argmax()

    game, memory = Noise([VECTOR], [CHOICE], True), jnp.arange(1.0, 5)
    export_onnx(JaxPolicy(sample, memory=memory, probabilities=odds), file, game)
    assert_plays_alike(file, game, JaxPolicy(best, memory=memory, probabilities=odds))


def showing(extra):
    class Showing(LastAction):
        def step(self, state, actions, key):
            state, timestep = self.env.step(state, actions, key)
            extras = dict.fromkeys(self.agents, jnp.full(2, extra(state, timestep), jnp.float32))
            return state, self.shown(timestep, extras)

    return Showing(PAIR)


class Twice(zb.Wrapper):
    def step(self, state, actions, key):
        return self.env.step(self.env.step(state, actions, key)[0], actions, key)


PAIR = Noise([VECTOR] * 2, [FORCE] * 2)


@pytest.mark.parametrize(
    ("policy", "game", "cause"),
    [
        (RandomPolicy(), PAIR, "draws random numbers"),
        (JaxPolicy(lambda *_: jnp.zeros(2), reads_state=True), PAIR, "reads the game's state"),
        (linear(2, lambda x: jnp.fft.fft(x).real), PAIR, "JAX's fft"),
        (linear(2, lambda x: jax.lax.while_loop(lambda x: x[0] < 9, jnp.exp, x)), PAIR, "a loop"),
        (linear(2), showing(lambda state, timestep: timestep.reward[0]), "Showing.* rewards"),
        (
            linear(2),
            showing(lambda _, timestep: timestep.observation["agent_1"][0]),
            "other agents",
        ),
        (linear(2), showing(lambda state, timestep: state / 10), "StateOfTheGame"),
        (linear(2), Twice(PAIR), "several steps"),
        (linear(2), wrappers.FrameStack(PAIR.replace(turn_based=True)), "waits for its turn"),
    ],
)
def test_what_a_file_cannot_do_is_refused_with_the_cause(file, policy, game, cause):
    with pytest.raises(UnsupportedError, match=f"cannot be exported: .*{cause}"):
        export_onnx(policy, file, game)
    assert not list(file.parent.iterdir())


def test_a_file_that_would_play_otherwise_is_refused(file):
    # Beyond the range of an integer, JAX stops at its end, and ONNX does not.
    coarse = linear(2, lambda x: (x * 1e12).astype(jnp.int32) / 1e9)
    with pytest.raises(UnsupportedError, match="onnxruntime gives another action"):
        export_onnx(coarse, file, PAIR)


def test_an_existing_file_is_replaced_only_on_request_and_by_a_whole_one(file):
    file.write_bytes(b"mine")
    with pytest.raises(StorageError, match="overwrite=True"):
        export_onnx(linear(2), file, PAIR)
    hosted = models.build(PPO, **models.SINE)
    quiet = warnings.catch_warnings(action="ignore", category=HostPolicyWarning)
    with quiet, pytest.raises(UnsupportedError, match="plays in Python"):
        export_onnx(hosted, file, overwrite=True)
    assert file.read_bytes() == b"mine"
    export_onnx(linear(2), file, PAIR, overwrite=True)
    assert input_names(onnx.load(file)) == ["observation"]
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "model.zip"}, r"ends in \.onnx"),
        ({"game": None}, "game="),
        ({"side": "red"}, "no side 'red'"),
        ({"agent": "agent_2"}, "no agent 'agent_2'"),
        ({"policy": "latest"}, "stored policies"),
        ({"options": {"size": 3}}, "go with an id"),
    ],
)
def test_a_bad_argument_is_refused(file, arguments, message):
    with pytest.raises(zb.ZooBridgeError, match=message):
        export_onnx(linear(2), **{"path": file, "game": PAIR, **arguments})
