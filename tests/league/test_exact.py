import jax
import jax.numpy as jnp
import numpy as np
import pyspiel
import pytest
from gymnasium.spaces import Box, Discrete
from open_spiel.python import policy as spiel_policy
from open_spiel.python.algorithms import exploitability, policy_aggregator
from stable_baselines3 import PPO

import zoo_bridge as zb
from tests.league.players import KUHN, playing, pool_of
from zoo_bridge.league import best_response, nash_conv
from zoo_bridge.policies import JaxPolicy, RandomPolicy
from zoo_bridge.policies.lookup import observation_code
from zoo_bridge.selfplay import OpponentWrapper, Population, evaluate

CODE = [1030657780, 3033403938]


def look_up(params, observation, mask):
    return params["table"][jnp.argmax((params["states"] == observation).all(axis=1))]


def draw(params, observation, mask, key):
    return jax.random.categorical(key, jnp.log(look_up(params, observation, mask)))


def random_tabular(oracle, seed):
    """One random policy, as OpenSpiel holds it and as we do. Some actions are never played."""
    theirs, rng = spiel_policy.TabularPolicy(oracle), np.random.default_rng(seed)
    weights = rng.random(theirs.legal_actions_mask.shape) * theirs.legal_actions_mask
    weights[(weights < 0.2) & (weights < weights.max(axis=1, keepdims=True))] = 0
    theirs.action_probability_array = weights / weights.sum(axis=1, keepdims=True)
    params = {"states": theirs.state_in, "table": theirs.action_probability_array}
    return theirs, JaxPolicy(draw, params, probabilities=look_up)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("rock_paper_scissors", 0), ("kuhn_poker", 11 / 12), ("leduc_poker", 4.747222222)],
)
def test_uniform_play(name, expected):
    assert nash_conv(f"zoo/{name}", RandomPolicy()) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", ["kuhn_poker", "leduc_poker"])
def test_tabular_policies_and_their_mixtures_agree_with_openspiel(name):
    game, oracle = zb.make(f"zoo/{name}"), pyspiel.load_game(name)
    theirs, ours = zip(*(random_tabular(oracle, seed) for seed in range(3)), strict=True)
    named = dict(zip("abc", ours, strict=True))
    expected = exploitability.nash_conv(oracle, theirs[0])
    assert nash_conv(game, ours[0]) == pytest.approx(expected, abs=1e-6)

    def of_mixtures(first, second):
        aggregator = policy_aggregator.PolicyAggregator(oracle)
        mixed = aggregator.aggregate([0, 1], [list(theirs)] * 2, [first, second])
        return pytest.approx(exploitability.nash_conv(oracle, mixed), abs=1e-6)

    first, second = [0.5, 0.3, 0.2], [0.1, 0.0, 0.9]
    assert nash_conv(game, pool_of(game, named, shares=first)) == of_mixtures(first, first)
    pools = {
        "player_1": pool_of(game, named, "player_1", second),
        "player_0": pool_of(game, named, "player_0", first),
    }
    assert nash_conv(game, pools) == of_mixtures(first, second)


def test_an_sb3_import_agrees_with_openspiel():
    venv = zb.to_sb3(OpponentWrapper(KUHN, pool_of(KUHN, {"random": RandomPolicy()})), 1)
    model = PPO("MlpPolicy", venv, seed=0, policy_kwargs={"ortho_init": False})
    model.policy.action_net.weight.data *= 10
    oracle = pyspiel.load_game("kuhn_poker")
    theirs = spiel_policy.TabularPolicy(oracle)
    states = model.policy.obs_to_tensor(theirs.state_in)[0]
    probabilities = model.policy.get_distribution(states).distribution.probs
    theirs.action_probability_array = probabilities.detach().numpy().astype(float)
    assert nash_conv(KUHN, model) == pytest.approx(
        exploitability.nash_conv(oracle, theirs), abs=1e-6
    )


def test_a_best_response_earns_its_value_in_play():
    response = best_response(KUHN, RandomPolicy())
    assert (response.value, response.gain) == pytest.approx((11 / 24, 11 / 24))
    played = evaluate(KUHN, response.policy, RandomPolicy(), 20_000, confidence=0.9999)
    assert played.return_interval[0] < response.value < played.return_interval[1]
    assert best_response(KUHN, RandomPolicy(), "player_0").value == pytest.approx(0.5)


def test_a_matrix_game_with_unequal_sides_and_general_sums():
    payoffs, row, column = np.random.default_rng(0).normal(size=(2, 3, 2)), [0.25, 0.75], [0, 1, 0]
    game = zb.make("zoo/matrix", payoffs=payoffs)
    players = {"player_0": playing(*row), "player_1": playing(*column)}
    rows, columns = payoffs[..., 0] @ column, row @ payoffs[..., 1]
    expected = rows.max() - rows @ row + columns.max() - columns @ column
    assert nash_conv(game, players) == pytest.approx(expected, abs=1e-6)
    assert nash_conv(game.with_params(2 * payoffs), players) == pytest.approx(2 * expected, 1e-6)
    with pytest.raises(zb.ZooBridgeError, match="side="):
        best_response(game, players)


def test_a_mixture_is_drawn_once_for_the_whole_episode():
    # The first throw gives the opponent away, so the response wins the other two.
    game = zb.make("zoo/matrix", rounds=3)
    pool = pool_of(game, {str(index): playing(*row) for index, row in enumerate(np.eye(3))})
    response = best_response(game, pool)
    assert response.value == pytest.approx(2)
    assert nash_conv(game, playing(1 / 3, 1 / 3, 1 / 3)) == pytest.approx(0, abs=1e-9)


class Recall(zb.Env):
    """One agent sees a biased coin, then nothing twice, and is paid for naming the coin."""

    agents = ("agent_0",)

    def observation_space(self, agent):
        return Box(0, 2, ())

    def action_space(self, agent):
        return Discrete(2, start=5)

    def deal_probabilities(self):
        return [0.25, 0.75]

    def deal(self, index):
        return (index, jnp.int32(0)), self._timestep(index + 1, 0, False)

    def reset(self, key):
        return self.deal(jax.random.bernoulli(key, 0.75).astype(jnp.int32))

    def step(self, state, actions, key):
        coin, turn = state
        paid = (turn == 2) & (actions["agent_0"] == coin + 5)
        return (coin, turn + 1), self._timestep(0, paid, turn >= 2)

    def _timestep(self, seen, reward, over):
        return zb.TimeStep(
            observation={"agent_0": jnp.float32(seen)},
            reward=jnp.array([reward]),
            terminated=jnp.array([over]),
            truncated=jnp.array([False]),
        )


def test_a_response_remembers_what_the_observation_leaves_out(tmp_path):
    game = Recall()
    response = best_response(game, playing(0, 1).replace(apply=lambda *_: 6))
    assert (response.value, response.gain) == pytest.approx((1, 0.25))
    pool_of(game, {"best": response.policy}).save(tmp_path)
    stored = Population.load(tmp_path)["best"]
    assert nash_conv(game, stored) == pytest.approx(0)
    assert evaluate(game, stored, episodes=50).mean_return == 1


def test_wrappers_are_part_of_the_tree():
    game = zb.wrappers.MaskInObservation(KUHN)
    assert nash_conv(game, RandomPolicy()) == pytest.approx(11 / 12)
    assert nash_conv(zb.make("zoo/kuhn_poker", max_cycles=1), RandomPolicy()) == 0


def test_x64_gives_the_same_value():
    with jax.enable_x64():
        response = best_response(KUHN, RandomPolicy())
        value = nash_conv(KUHN, response.policy)
    assert nash_conv(KUHN, response.policy) == pytest.approx(value)


def test_codes_in_stored_tables_keep_their_meaning():
    observation = {"a": np.array([0.1, -0.0], np.float32), "b": np.int32(3)}
    assert observation_code(observation, np.array([True, False])).tolist() == CODE
    observation["a"] = np.array([np.nextafter(np.float32(0.1), 0), 0], np.float32)
    assert observation_code(observation, np.array([True, False])).tolist() == CODE


class RareLuck(Recall):
    def step(self, state, actions, key):
        state, timestep = super().step(state, actions, key)
        return state, timestep.replace(reward=timestep.reward + (jax.random.uniform(key) < 1e-6))


def remembers_its_action(params, memory, observation, mask, key):
    action = jax.random.randint(key, (), 0, 2, jnp.int32)
    return action, action


@pytest.mark.parametrize(
    ("game", "players", "message"),
    [
        (RareLuck(), RandomPolicy(), "deal_probabilities"),
        (KUHN, JaxPolicy(lambda *_: 0), "probabilities="),
        (KUHN, playing(0.5, 0.6), "add up to 1"),
        (KUHN, playing(0.5, 0.25, 0.25), "shape"),
        ("zoo/leduc_poker", playing(1, 0, 0), "legal actions"),
        (KUHN, Population(KUHN), "empty"),
        (KUHN, {"player_0": RandomPolicy()}, "player_1"),
        (KUHN, pool_of("zoo/leduc_poker", {"a": RandomPolicy()}), "observations"),
        (KUHN, pool_of(KUHN, {"a": RandomPolicy()}, "player_0"), "each side"),
        (
            KUHN,
            JaxPolicy(remembers_its_action, memory=np.int32(0), probabilities=lambda *_: 0),
            "random key",
        ),
    ],
)
def test_what_has_no_exact_value_is_refused(game, players, message):
    with pytest.raises(zb.ZooBridgeError, match=message):
        nash_conv(game, players)


def test_a_large_game_is_refused(monkeypatch):
    monkeypatch.setattr("zoo_bridge.league.exact.MAX_HISTORIES", 2000)
    with pytest.raises(zb.ZooBridgeError, match=r"histories.*nash_conv_lower_bound"):
        nash_conv(zb.make("zoo/matrix", rounds=50), RandomPolicy())
