"""`to_parallel`, `to_aec` and `to_gymnasium`."""

import itertools

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.utils.env_checker import check_env
from pettingzoo import test as kit

import zoo_bridge as zb
from tests.adapters.games import ACTION, CLOCK, END, LIMIT, Clock, assert_same, clock, flags_of
from tests.support.compiles import counting_compiles

SEEDS = range(12)


def test_parallel_gives_true_last_observations_and_tells_truncation_from_termination():
    env, endings = zb.to_parallel(clock()), set()
    for seed in SEEDS:
        env.reset(seed=seed)
        steps = 0
        while env.agents:
            seen, reward, terminated, truncated, info = env.step({"zoe": 1, "abe": 2})
            steps += 1
            assert seen["abe"][[CLOCK, ACTION]].tolist() == [steps, 2]
            assert reward == {"zoe": 1 + 10 * steps, "abe": 2 + 10 * steps}
            assert (terminated["zoe"], truncated["zoe"]) == flags_of(seen["zoe"])
            assert {type(terminated["abe"]), type(truncated["abe"])} == {bool}
            assert (info["abe"]["clock"], info["abe"]["place/seat"]) == (steps, 1)
            assert_same(info["zoe"]["action_mask"], (np.arange(3) != steps % 3).astype(np.int8))
            assert env.state().tolist() == [steps, seen["zoe"][END]]
        endings.add((steps, terminated["zoe"], truncated["zoe"]))
    # Ending by the rules on the last allowed step is a termination.
    assert {(LIMIT, True, False), (LIMIT, False, True), (2, True, False)} <= endings


def test_an_agent_that_is_out_reports_once_and_its_later_actions_are_ignored():
    env = zb.to_parallel(clock(knockout=True))
    env.reset(seed=0)
    assert env.step({"zoe": 0, "abe": 0})[2] == {"zoe": False, "abe": True}
    assert env.agents == ["zoe"]
    saved = env.get_state()
    clean = env.step({"zoe": 1})
    assert all(part.keys() == {"zoe"} for part in clean)
    for leftover in (2, None, 99):
        env.set_state(saved)
        assert_same(env.step({"zoe": 1, "abe": leftover}), clean)


def test_parallel_names_the_mover_of_a_turn_based_game():
    game = clock(turn_based=True)
    env, numeric = zb.to_parallel(game), zb.to_parallel(game, numeric_infos=True)
    assert env.reset(seed=0)[1]["abe"]["active_agent"] == "zoe"
    seen, *_, info = env.step({"zoe": 1, "abe": 2})
    assert (info["zoe"]["active_agent"], seen["abe"][ACTION]) == ("abe", 0)
    assert "active_agent" not in numeric.reset(seed=0)[1]["abe"]


def test_aec_holds_simultaneous_actions_until_the_last_agent_has_chosen():
    env, parallel = zb.to_aec(clock()), zb.to_parallel(clock())
    env.reset(seed=3)
    first, _ = parallel.reset(seed=3)
    env.step(1)
    assert env.agent_selection == "abe"
    assert_same({agent: env.observe(agent) for agent in env.agents}, first)
    env.step(2)
    seen, reward, *_ = parallel.step({"zoe": 1, "abe": 2})
    assert_same(env.last()[:2], (seen["zoe"], reward["zoe"]))


def test_aec_follows_the_turns_and_pays_what_came_in_between():
    env = zb.to_aec(clock(turn_based=True))
    for seed in SEEDS:
        env.reset(seed=seed)
        movers, paid = [], dict.fromkeys(env.agents, 0)
        for agent in env.agent_iter():
            seen, reward, terminated, truncated, _ = env.last()
            paid[agent] += reward
            assert (terminated, truncated) == flags_of(seen)
            if terminated or truncated:
                env.step(None)
            else:
                movers.append(agent)
                env.step(1)
        steps = int(min(seen[END], LIMIT))
        assert movers == ["zoe", "abe", "zoe", "abe"][:steps]
        assert paid == {agent: movers.count(agent) + 5 * steps * (steps + 1) for agent in paid}


def test_gymnasium_plays_the_same_episodes_as_parallel():
    env, parallel = zb.to_gymnasium(clock("solo")), zb.to_parallel(clock("solo"))
    for seed in (5, None, None, None, 2**40):
        assert_same(env.reset(seed=seed)[0], parallel.reset(seed=seed)[0]["solo"])
        while parallel.agents:
            expected = [part["solo"] for part in parallel.step({"solo": 2})]
            assert_same(env.step(2)[:4], expected[:4])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"knockout": True}, {"turn_based": True}], ids=str)
def test_pettingzoos_own_checkers_pass(options):
    game = clock(**options)
    kit.parallel_api_test(zb.to_parallel(game))
    kit.api_test(zb.to_aec(game))
    kit.parallel_seed_test(lambda: zb.to_parallel(game), num_cycles=20)
    kit.seed_test(lambda: zb.to_aec(game), num_cycles=20)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_gymnasiums_own_checker_passes():
    check_env(zb.to_gymnasium(clock("solo"), render_mode="rgb_array"))


def test_what_a_caller_gets_is_the_callers():
    env = zb.to_aec(clock())
    env.reset(seed=0)
    before = env.observe("zoe").copy()
    env.observe("zoe")[:] = -1
    assert_same(env.observe("zoe"), before)
    single = zb.to_gymnasium(clock("solo"))
    single.reset(seed=0)
    single.action_masks()[:] = True
    assert single.action_masks().tolist() == [False, True, True]


def test_a_reset_and_a_step_compile_once():
    env = zb.to_parallel(clock("a", "b", "c"))
    with counting_compiles() as compiles:
        for seed in (0, None, 7):
            env.reset(seed=seed)
            while env.agents:
                env.step(dict.fromkeys(env.agents, np.int64(1)))
    assert [name for name in compiles.names if "lambda" not in name] == [
        "jit(_reset)",
        "jit(_step)",
    ]


@pytest.mark.parametrize("choices", [3, 40])  # few joint actions are kept on the device
def test_every_joint_action_reaches_the_game_each_time(choices):
    class Wide(Clock):
        def action_space(self, agent):
            return Discrete(choices, start=-1)

        def _timestep(self, state, actions, key):
            return super()._timestep(state, actions, key).replace(action_mask={})

    env = zb.to_parallel(Wide())
    for zoe, abe in [*itertools.product((-1, 0, choices - 2), repeat=2)] * 2:
        env.reset()
        assert env.step({"zoe": zoe, "abe": np.array([abe])})[1] == {
            "zoe": 10 + zoe,
            "abe": 10 + abe,
        }


def test_frames_show_the_present_state():
    env = zb.to_parallel(clock(), render_mode="rgb_array")
    env.reset(seed=0)
    env.step({"zoe": 0, "abe": 0})
    assert_same(env.render(), np.ones((2, 2, 3), np.uint8))


def test_a_game_that_was_changed_in_place_is_compiled_again():
    class Paying(Clock):
        def step(self, state, actions, key):
            state, timestep = super().step(state, actions, key)
            return state, timestep.replace(reward=self.pay)

    game = Paying(("solo",))
    game.pay, adapters = np.zeros(1), []
    for pay in (1, 2):
        game.pay[0] = pay
        adapters.append(zb.to_gymnasium(game))
        adapters[-1].reset(seed=0)
        assert adapters[-1].step(0)[1] == pay
