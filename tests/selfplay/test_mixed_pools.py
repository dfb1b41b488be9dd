"""Opponents of every kind in one pool, and the ways in which they fail."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO

from tests.policies.models import SINE, Noise, build
from tests.selfplay.bids import BIDS, SEAT, Bids, pool_of, refill
from tests.selfplay.episodes import Recorder, assert_replays
from zoo_bridge.core.errors import OpponentError
from zoo_bridge.policies import HostPolicy, JaxPolicy, from_sb3
from zoo_bridge.selfplay import OpponentWrapper

pytestmark = pytest.mark.filterwarnings("ignore::zoo_bridge.policies.HostPolicyWarning")

GAME = Bids(steps=3, at_once=True)
COPIES = 24


def _quotient(pair, observation, mask, key):
    return pair[0] / pair[1]


def quotient(top, bottom):
    return JaxPolicy(_quotient, jnp.array([top, bottom], jnp.float32))


def model(algorithm=PPO, policy="MlpPolicy", **options):
    """An SB3 model for this game that only ever bids."""
    spaces = GAME.observation_space("player_0"), GAME.action_space("player_0")
    built = build(algorithm, Noise(*spaces), policy, **options)
    with torch.no_grad():
        built.policy.action_net.bias[BIDS:] = -99
    return built


def lstm():
    return model(RecurrentPPO, "MlpLstmPolicy", lstm_hidden_size=6, activation_fn=torch.nn.ReLU)


@pytest.fixture(scope="module")
def compiled():
    pool = pool_of(GAME, a=quotient(1, 1), b=lambda observation: 1, c=from_sb3(lstm(), True))
    return pool, Recorder(OpponentWrapper(GAME, pool), COPIES)


@pytest.fixture
def against(compiled):
    pool, recorder = compiled

    def start(**policies):
        refill(pool, **policies)
        recorder.reset(0)
        return pool, recorder

    return start


def test_compiled_and_host_opponents_share_a_pool_and_play_as_they_do_alone(against):
    models = {"lstm": lstm(), "custom": model(**SINE)}
    pool, recorder = against(
        script=quotient(6, 2),
        python=lambda observation: 4 + int(observation[SEAT]),
        **{name: from_sb3(one, deterministic=True) for name, one in models.items()},
    )
    episodes = recorder.play(6)
    assert {episode.opponent for episode in episodes} == set(pool.ids)
    for episode in episodes:
        if episode.opponent not in models:
            assert_replays(GAME, episode, [pool[episode.opponent]])
            continue
        state, expected = None, []
        for seen in np.array(episode.observations[:-1]):
            seen[SEAT] = 1 - episode.seat
            action, state = models[episode.opponent].predict(seen, state, deterministic=True)
            expected.append(int(action))
        assert episode.opposing_moves == expected


def test_a_host_policy_gets_one_call_a_step_with_just_its_own_games(against):
    calls = {"a": [], "b": []}

    def batched(name):
        def decide(observations):
            calls[name].append(len(observations))
            return np.ones(len(observations), int)

        return HostPolicy(decide, batched=True)

    _, recorder = against(a=batched("a"), b=batched("b"), script=quotient(2, 1))
    met = [episode.opponent for episode in recorder.play(3)]
    assert calls == {name: [met.count(name)] * 3 for name in calls}


def test_a_saved_state_holds_an_lstms_memory_and_a_host_policy_that_has_left(against):
    pool, recorder = against(
        lstm=from_sb3(lstm(), True), dice=lambda observation, mask, rng: rng.integers(BIDS)
    )
    recorder.play(1, move=0)
    state, venv = recorder.venv.get_state(), recorder.venv

    def last_step():
        venv.step(np.zeros(COPIES, int))
        info = venv.step(np.zeros(COPIES, int))[4]["final_info"]
        return info["log"].tolist(), info["opponent_id"].tolist()

    expected = last_step()
    refill(pool, script=quotient(1, 1))
    recorder.reset(1)
    recorder.reset(2)
    venv.set_state(state)
    assert last_step() == expected
    assert set(expected[1]) == {"lstm", "dice"}


def raising(error):
    def decide(observation):
        raise error

    return decide


def overflowing():
    """Finite weights whose outputs are not."""
    built = lstm()
    with torch.no_grad():
        for layer in built.policy.mlp_extractor.policy_net[::2]:
            layer.weight.fill_(3e38)
            layer.bias.fill_(3e38)
    return from_sb3(built, deterministic=True)


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: quotient(0, 0), OpponentError, "'bad' gave NaN"),
        (lambda: quotient(1, 2), OpponentError, "'bad' gave NaN or an action outside"),
        (overflowing, OpponentError, "'bad' gave NaN"),
        (lambda: lambda observation: np.nan, OpponentError, "'bad' raised .*nan"),
        (lambda: lambda observation: 16, OpponentError, "'bad' gave NaN or an action outside"),
        (lambda: raising(KeyError("lost")), OpponentError, "'bad' raised KeyError: 'lost'"),
        (lambda: raising(KeyboardInterrupt("stop")), KeyboardInterrupt, "stop"),
    ],
)
def test_a_failing_opponent_is_named_and_a_reset_without_it_mends_all(against, make, kind, words):
    pool, recorder = against(good=quotient(4, 2), fine=lambda observation: 2, bad=make())
    with pytest.raises(kind, match=words):
        recorder.play(1)
    pool.remove("bad")
    recorder.reset()
    assert {tuple(episode.opposing_moves) for episode in recorder.play(3)} == {(2, 2, 2)}
