"""A game's own infos, attributes and keys, beside what the consumers reserve and ask for."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Dict

import zoo_bridge as zb
from tests.adapters.games import Clock, clock
from tests.wrappers.games import THREE, VECTOR, Toy

RESERVED = ("episode", "terminal_observation", "TimeLimit.truncated", "final_obs", "final_info")
KEYS = (*RESERVED, "action_mask", "active", "active_agent", "global_state", "_clock", "place")


class Talkative(Clock):
    """Has 7 under every key that someone else needs, and 8 under the first choice of a new one."""

    def _timestep(self, state, actions, key):
        timestep = super()._timestep(state, actions, key)
        info = dict.fromkeys((*KEYS, "timestep"), jnp.int32(7)) | {"game_place": jnp.int32(8)}
        return timestep.replace(info=timestep.info | info)

    def doubled(self, value):
        return 2 * jnp.asarray(value)

    def set_knockout(self):
        self.knockout = True


def test_a_vector_keeps_its_keys_and_the_games_values():
    env = zb.to_vector(zb.wrappers.LogWrapper(Talkative()), 1, "SameStep", global_state=True)
    env = gymnasium.wrappers.vector.RecordEpisodeStatistics(env)
    with pytest.warns(UserWarning, match="is given as 'game_") as said:
        _, infos = env.reset(seed=0)
    moved = {*KEYS} - {"active_agent"}
    assert len(said) == len(moved)
    for key in moved - {"place"} | {"game_place", "timestep"}:
        assert infos[f"game_{key}"].tolist() == [7, 7]
    assert (infos["game_place"][0], infos["active_agent"][0], infos["timestep"][0]) == (8, 7, 0)
    assert infos["_clock"].dtype == infos["active"].dtype == bool
    steps = 0
    while "episode" not in infos:
        *_, infos = env.step([1, 1])
        steps += 1
    assert infos["episode"]["l"].tolist() == [steps] * 2
    assert infos["final_info"]["game_episode"].tolist() == [7, 7]


@pytest.mark.filterwarnings("ignore:The info")
def test_one_copy_shows_no_key_that_a_consumer_would_misread():
    infos = zb.to_parallel(Talkative(turn_based=True)).reset(seed=0)[1]["zoe"]
    assert infos.keys().isdisjoint(RESERVED)
    assert (infos["active_agent"], infos["game_active_agent"], infos["active"]) == ("zoe", 7, 7)
    assert infos["action_mask"].tolist() == [0, 1, 1]


@pytest.mark.filterwarnings("ignore:The info")
def test_sb3_counts_only_true_episodes():
    sb3 = pytest.importorskip("stable_baselines3")
    model = sb3.A2C("MlpPolicy", zb.to_sb3(Talkative(("solo",)), 1), seed=0).learn(20)
    lengths = [episode["l"] for episode in model.ep_info_buffer]
    assert set(lengths) <= {2, 3, 4}
    assert 16 < sum(lengths) <= 20


@pytest.mark.parametrize("make", [zb.to_gymnasium, zb.to_parallel, zb.to_aec, zb.to_vector])
def test_reset_options_are_refused(make):
    env = make(clock("solo"), 1) if make is zb.to_vector else make(clock("solo"))
    with pytest.raises(zb.ZooBridgeError, match=r"\['low'\]. Use set_params"):
        env.reset(options={"low": 0.1})


def test_sb3s_options_are_refused_too():
    pytest.importorskip("stable_baselines3")
    env = zb.to_sb3(clock("solo"), 1)
    env.set_options({"low": 0.1})
    with pytest.raises(zb.ZooBridgeError, match=r"\['low'\]. Use set_params"):
        env.reset()


def test_keys_of_observations_come_in_the_order_that_consumers_unpack():
    game = Toy((Dict([("z", VECTOR), ("a", THREE)]),), (THREE,), masks=True)
    env = zb.to_aec(zb.wrappers.MaskInObservation(game))
    env.reset(seed=0)
    board, mask = env.last()[0].values()
    assert (list(board), mask.tolist()) == (["z", "a"], [0, 1, 1])


def test_the_games_attributes_can_be_read_but_not_set():
    game = zb.wrappers.TimeLimit(Talkative(("solo",)), 3)
    single, vector = zb.to_gymnasium(game), zb.to_vector(game, 2)
    assert single.get_wrapper_attr("knockout") is False
    assert vector.get_attr("max_steps") == (3, 3)
    assert [type(one) for one in vector.call("doubled", 2)] == [np.ndarray] * 2
    assert vector.call("doubled", value=2) == (4, 4)
    assert not single.has_wrapper_attr("gravity")
    assert not hasattr(single, "compute_reward")
    for change in (
        lambda: single.set_wrapper_attr("knockout", True),
        lambda: vector.set_attr("knockout", True),
        lambda: vector.call("set_knockout"),
    ):
        with pytest.raises(zb.ZooBridgeError, match=r"'knockout'.*set_params"):
            change()
    assert not game.unwrapped.knockout


def test_wrappers_find_the_time_limit_in_the_spec():
    pytest.importorskip("gymnax")
    env = gymnasium.make("zoo_bridge:gymnax/CartPole-v1", max_cycles=7)
    assert gymnasium.wrappers.TimeAwareObservation(env).max_timesteps == 7


def test_a_helper_named_compute_reward_does_not_make_a_game_one_with_goals():
    class Helped(Clock):
        def compute_reward(self):
            return 1

    assert not hasattr(zb.to_gymnasium(Helped(("solo",))), "compute_reward")
