"""PettingZoo's test kit, conversions and wrappers."""

import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pettingzoo
import pettingzoo.test as kit
import pytest
from gymnasium.utils.env_checker import data_equivalence
from pettingzoo.utils import average_total_reward, conversions, wrappers

import zoo_bridge as zb
from tests.ecosystem.games import Drawn, Lasting, parallel_episode

# Advice on the style of a game, which is the game's business and not the adapter's.
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:We recommend agents to be named",
    "ignore:Observation numpy array is all zeros",
    "ignore:The observation contains negative numbers",
)

GAMES = {
    "simultaneous": Drawn(),
    "knockout": Lasting(3, knockout=True, masks=True),
    "turns": Drawn(turn_based=True, masks=True, rivals=True),
}


@pytest.fixture(scope="module", params=GAMES)
def pair(request):
    """A game's AEC and parallel adapters."""
    return zb.to_aec(GAMES[request.param]), zb.to_parallel(GAMES[request.param])


def aec_episode(env, seed):
    """What each agent is told at each of its turns. Its n-th action is n % 3."""
    env.reset(seed=seed)
    told = {agent: [] for agent in env.possible_agents}
    for agent in env.agent_iter(100):
        observation, reward, terminated, truncated, _ = env.last()
        env.step(None if terminated or truncated else len(told[agent]) % 3)
        told[agent].append((observation.tolist(), reward, terminated, truncated))
    assert not env.agents
    return told


def test_the_kit_s_api_state_and_bombardment_tests(pair):
    aec, parallel = pair
    kit.api_test(aec, 30)
    kit.parallel_api_test(parallel, 30)
    kit.state_test(aec, parallel)
    kit.bombardment_test(aec, 20)


def test_the_kit_s_seed_tests():
    kit.seed_test(partial(zb.to_aec, GAMES["turns"]))
    kit.parallel_seed_test(partial(zb.to_parallel, GAMES["knockout"]))


def test_the_kit_s_render_test():
    kit.render_test(partial(zb.to_aec, GAMES["knockout"]))


def test_the_kit_s_max_cycles_test():
    aec, parallel = (
        partial(pettingzoo.make, api, "zoo/matrix", rounds=100) for api in ("aec", "parallel")
    )
    kit.max_cycles_test(SimpleNamespace(env=aec, parallel_env=parallel))


@pytest.mark.sweep
@pytest.mark.parametrize("env_id", ["jaxmarl/MPE_simple_tag_v3", "jaxmarl/SMAX", "pgx/go_9x9"])
def test_the_whole_kit_on_games_of_the_suites(env_id):
    warnings.filterwarnings("ignore", module="pettingzoo.test")  # unbounded spaces and the like
    aec, parallel = (partial(pettingzoo.make, api, env_id) for api in ("aec", "parallel"))
    kit.api_test(aec(), 50)
    kit.parallel_api_test(parallel(), 50)
    kit.seed_test(aec, 20)
    kit.parallel_seed_test(parallel, 20)
    kit.render_test(aec)
    if not zb.make(env_id).turn_based:
        kit.state_test(aec(), parallel())
        kit.max_cycles_test(SimpleNamespace(env=aec, parallel_env=parallel))


def test_conversions_agree_with_our_other_adapter(pair):
    aec, parallel = pair
    turn_based = not aec.metadata["is_parallelizable"]
    convert = conversions.turn_based_aec_to_parallel if turn_based else conversions.aec_to_parallel
    for seed in range(6):
        ours, theirs = (parallel_episode(env, seed) for env in (parallel, convert(aec)))
        assert data_equivalence(ours[0], theirs[0])
        for step, converted in zip(ours[1], theirs[1], strict=True):
            assert data_equivalence(step[0], converted[0])
            assert step[1:4] == converted[1:4]
            assert data_equivalence(step[4], converted[4])
        if not turn_based:
            assert aec_episode(conversions.parallel_to_aec(parallel), seed) == aec_episode(
                aec, seed
            )


def test_a_turn_based_game_is_not_converted_as_a_simultaneous_one():
    with pytest.raises(AssertionError, match="not generally safe"):
        conversions.aec_to_parallel(zb.to_aec(GAMES["turns"]))


def test_guarding_wrappers_change_nothing(pair):
    aec, _ = pair
    guarded = wrappers.OrderEnforcingWrapper(wrappers.AssertOutOfBoundsWrapper(aec))
    assert aec_episode(guarded, 2) == aec_episode(aec, 2)
    assert np.isfinite(average_total_reward(guarded, max_episodes=3))


def test_an_illegal_move_ends_the_game_under_terminate_illegal():
    env = wrappers.TerminateIllegalWrapper(zb.to_aec(GAMES["turns"]), illegal_reward=-7)
    env.reset(seed=0)
    env.step(int(np.argmin(env.last()[4]["action_mask"])))
    paid = {}
    for agent in env.agent_iter(10):
        paid[agent] = env.last()[1]
        env.step(None)
    assert paid == {"zoe": -7, "abe": 0}
    assert len(aec_episode(env.unwrapped, 0)["zoe"]) > 1


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("AgentIndicator{}V1", ()),
        ("ClipReward{}V1", ()),
        ("DelayObservation{}V1", (1,)),
        ("DtypeObservation{}V1", (np.float64,)),
        ("FlattenObservation{}V1", ()),
        ("FrameSkip{}V1", (2,)),
        ("FrameStackV3", (2,)),
        ("MaxObservation{}V1", (2,)),
        ("NanRandom{}V1", ()),
        ("PadActionSpace{}V1", ()),
        ("PadObservations{}V1", ()),
        ("RescaleObservation{}V1", ()),
        ("ReshapeObservation{}V1", ((3, 1),)),
        ("StickyAction{}V1", (0.5,)),
    ],
)
@pytest.mark.parametrize("pair", ["simultaneous"], indirect=True)
def test_wrapped_adapters_pass_the_api_tests(pair, name, arguments):
    aec, parallel = pair
    kit.api_test(getattr(wrappers, name.format(""))(aec, *arguments), 20)
    kit.parallel_api_test(getattr(wrappers, name.format("Parallel"))(parallel, *arguments), 20)


@pytest.mark.parametrize("pair", ["knockout"], indirect=True)
def test_several_episodes_pass_as_one(pair):
    aec, parallel = pair
    assert len(parallel_episode(wrappers.MultiEpisodeParallelEnv(parallel, 3), 0)[1]) == 15
    assert len(aec_episode(wrappers.MultiEpisodeEnv(aec, 3), 0)["zoe"]) > 15


@pytest.mark.parametrize("pair", ["knockout"], indirect=True)
def test_black_death_keeps_every_agent_to_the_end(pair):
    _, parallel = pair
    bare = parallel_episode(parallel, 2)[1]
    kept = parallel_episode(wrappers.BlackDeathParallelV4(parallel), 2)[1]
    assert [len(step[0]) for step in bare] == [3, 3, 2, 2, 2]
    assert [len(step[0]) for step in kept] == [3] * 5
