import jax
import jax.numpy as jnp
import jumanji
import matplotlib
import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiDiscrete
from huggingface_hub import constants
from jumanji import environments, specs, types, wrappers
from jumanji.environments.routing.sokoban.generator import ToyGenerator
from matplotlib import pyplot

import zoo_bridge as zb
from tests.suites import playing
from tests.suites.playing import assert_cut_off_after, assert_draws, assert_same, play
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, MissingExtraError

CHEAP = {"Snake-v1", "TSP-v1", "Minesweeper-v0", "LevelBasedForaging-v0", "MultiCVRP-v0"}
TEAM_SIZES = {
    "Cleaner-v0": 3,
    "Connector-v3": 10,
    "LevelBasedForaging-v0": 2,
    "MMST-v0": 3,
    "MultiCVRP-v0": 2,
    "RobotWarehouse-v0": 4,
    "SearchAndRescue-v0": 2,
}
JOINT = ("BinPack", "FlatPack", "Minesweeper", "Sudoku", "Tetris")


def upstream_action(env, upstream, actions):
    action = np.stack(list(actions.values())) if len(env.agents) > 1 else actions["agent_0"]
    if type(upstream).__name__ in JOINT:
        action = np.stack(np.unravel_index(action, np.asarray(upstream.action_spec.num_values)))
    return action.astype(upstream.action_spec.dtype)


def assert_sees(env, timestep, observation):
    for index, agent in enumerate(env.agents):
        seen = dict(timestep.observation[agent])
        assert seen.pop("agent_id", index) == index
        assert seen.keys() == set(observation._fields) - {"action_mask"}
        for name, value in seen.items():
            expected = getattr(observation, name)
            if isinstance(value, dict):
                expected = {part: getattr(expected, part) for part in value}
            assert_same(value, expected[index] if "view" in name else expected)
        assert (agent in timestep.action_mask) == hasattr(observation, "action_mask")
        if timestep.action_mask:
            mask = (
                observation.action_mask[index] if len(env.agents) > 1 else observation.action_mask
            )
            assert_same(timestep.action_mask[agent], mask.ravel() | ~mask.any())


def assert_plays_like_jumanji(env, upstream):
    reset, step = jax.jit(upstream.reset), jax.jit(upstream.step)
    for seed, legal in [(0, True), (1, True), (2, False), (3, False)]:
        moves = play(env, seed, steps=520, legal=legal)
        state, theirs = reset(jax.random.key_data(moves[0].key))
        for count, (actions, _, ours, timestep) in enumerate(moves):
            if actions is not None:
                state, theirs = step(state, upstream_action(env, upstream, actions))
            theirs = jax.tree.map(np.asarray, theirs)
            assert_sees(env, timestep, theirs.observation)
            assert_same(timestep.reward, np.broadcast_to(theirs.reward, len(env.agents)))
            assert_same(timestep.info, dict(theirs.extras or {}))
            assert timestep.done == (theirs.step_type == int(types.StepType.LAST))
            assert count == env.time_limit or not timestep.truncated.any()
            if len(env.agents) > 1:
                playing.assert_inside(env.state_space, env.global_state(ours))
    return moves


@pytest.mark.parametrize("name", playing.ids(sorted(jumanji.registered_environments()), CHEAP))
def test_same_numbers_as_jumanji(name):
    options = {"generator": ToyGenerator()} if name == "Sokoban-v0" else {}
    env = zb.make(f"jumanji/{name}", **options)
    assert len(env.agents) == TEAM_SIZES.get(name, 1)
    moves = assert_plays_like_jumanji(env, jumanji.make(name, **options))
    assert_draws(env, moves[-1].state)
    playing.assert_traces_in_every_setting(env)


def circle(index):
    return index % 4


@pytest.mark.parametrize("max_cycles", [4, pytest.param(4004, marks=pytest.mark.sweep)])
def test_snake_is_truncated_after_max_cycles(max_cycles):
    env = zb.make("jumanji/Snake-v1", max_cycles=max_cycles)
    assert_cut_off_after(play(env, policy=circle), max_cycles)


class Glutton(environments.Snake):
    """Its reward depends on the limit."""

    def step(self, state, action):
        state, timestep = super().step(state, action)
        return state, timestep.replace(reward=timestep.reward + self.time_limit)


def test_a_crash_on_the_last_allowed_step_terminates():
    game = environments.Snake
    steps = len(play(zb.wrap(game()), policy=lambda index: 0)) - 1
    crashed = play(zb.wrap(game(time_limit=steps)), policy=lambda index: 0)
    assert len(crashed) - 1 == steps
    assert crashed[-1].timestep.terminated.all()
    assert_cut_off_after(
        play(zb.wrap(game(time_limit=steps - 1)), policy=lambda index: 0), steps - 1
    )


def test_a_subclass_keeps_the_rewards_of_its_true_limit():
    assert_plays_like_jumanji(zb.wrap(Glutton(time_limit=5)), Glutton(time_limit=5))


@pytest.mark.parametrize(
    "name",
    playing.ids(
        [
            *(name for name in TEAM_SIZES if name != "MultiCVRP-v0"),
            "Maze-v0",
            "PacMan-v1",
            "RubiksCube-v0",
            "SlidingTilePuzzle-v0",
            "Tetris-v0",
        ],
        {"Cleaner-v0"},
    ),
)
def test_every_time_limit_is_a_truncation(name):
    moves = play(zb.make(f"jumanji/{name}", max_cycles=2))
    assert len(moves) == 3
    last = moves[-1].timestep
    # In Connector, an agent may have been through before the limit.
    assert last.truncated.any() if name == "Connector-v3" else last.truncated.all()


@pytest.mark.sweep
def test_a_connector_agent_that_is_through_waits_for_its_team():
    env = zb.make("jumanji/Connector-v3")
    waited = False
    for _, _, state, timestep in play(env)[1:-1]:
        can_move = np.asarray(state.game.action_mask[:, 1:].any(axis=1))
        np.testing.assert_array_equal(timestep.acting, can_move & ~state.game.agents.connected)
        assert not timestep.terminated.any()
        waited |= not timestep.acting.all()
    assert waited


def test_making_leaves_numpys_global_generator_alone():
    np.random.seed(5)
    zb.make("jumanji/MMST-v0")  # whose viewer seeds it
    assert np.random.random() == np.random.RandomState(5).random()


def test_masks_by_kind():
    assert zb.make("jumanji/Minesweeper-v0").action_space("agent_0") == Discrete(100)
    assert zb.make("jumanji/MultiCVRP-v0").action_space("agent_1") == Discrete(21)
    one = zb.wrap(wrappers.MultiToSingleWrapper(environments.LevelBasedForaging(time_limit=3)))
    assert one.action_space("agent_0") == MultiDiscrete([6, 6])
    assert_cut_off_after(play(one), 3)


class Relay(jumanji.Environment):
    """Two agents, each paid its own action and shown its own total."""

    observation_spec = specs.Spec(dict, totals=specs.Array((2,), jnp.int32))
    action_spec = specs.MultiDiscreteArray(jnp.array([3, 4]))
    reward_spec = specs.Array((2,), float)

    def reset(self, key):
        return jnp.zeros(2, jnp.int32), types.restart({"totals": jnp.zeros(2, jnp.int32)}, shape=2)

    def step(self, state, action):
        state = state + action
        return state, types.truncation(
            action, {"totals": state}, extras={"sum": state.sum()}, shape=2
        )


def test_a_game_of_ones_own_states_its_private_fields():
    relay = Relay()
    with pytest.raises(IncompatibleError, match="per_agent_fields"):
        zb.wrap(relay)
    relay.per_agent_fields = ("total",)
    with pytest.raises(IncompatibleError, match="no field 'total'"):
        zb.wrap(relay)
    relay.per_agent_fields = ("totals",)
    env = zb.wrap(relay)
    assert not env.can_render
    assert env.action_space("agent_1") == Discrete(4)
    actions, _, _, last = play(env)[-1]
    assert last.observation["agent_1"] == {"agent_id": 1, "totals": actions["agent_1"]}
    assert last.reward.tolist() == list(actions.values())
    assert last.info == {"sum": last.reward.sum()}
    assert last.truncated.all()


@pytest.mark.parametrize(
    "driver", [wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper]
)
def test_jumanjis_own_resets_and_batches_are_refused(driver):
    with pytest.raises(IncompatibleError, match="unwrapped"):
        zb.wrap(wrappers.Wrapper(driver(environments.Snake())))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": 5}, "no option 'rows'"),
        ({"num_rows": "many"}, "must be one number"),
        ({"time_limit": 0}, "whole number"),
        ({"time_limit": 9, "max_cycles": 5}, "contradict"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        zb.make("jumanji/Snake-v1", **options)


def test_sokoban_asks_for_its_levels_and_runs_with_them(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(MissingExtraError, match="generator="):
        zb.make("jumanji/Sokoban-v0")
    cache, commit = tmp_path / "models--InstaDeepAI--boxoban-levels", "0" * 40
    (cache / "snapshots" / commit).mkdir(parents=True)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(commit)
    toy = ToyGenerator()(jax.random.PRNGKey(0))
    level = np.stack([toy.fixed_grid, toy.variable_grid], axis=-1)
    np.save(cache / "snapshots" / commit / "unfiltered-train.npy", level[None])
    moves = play(zb.make("jumanji/Sokoban-v0", max_cycles=2))
    assert_same(moves[0].state.fixed_grid, toy.fixed_grid)
    assert_cut_off_after(moves, 2)


def test_frames_are_the_callers_and_pyplot_is_left_alone():
    env = zb.make("jumanji/Snake-v1", num_rows=6)
    before, after = (move.state for move in play(env, steps=1))
    with matplotlib.rc_context({"savefig.bbox": "tight"}):
        own = pyplot.figure("Snake")
        backend, numbers = matplotlib.get_backend(), pyplot.get_fignums()
        first = assert_draws(env, before)
        kept = first.copy()
        assert not np.array_equal(assert_draws(env, after), first)
    np.testing.assert_array_equal(first, kept)
    assert (matplotlib.get_backend(), pyplot.get_fignums()) == (backend, numbers)
    assert pyplot.gcf() is own
    assert not own.axes
    pyplot.close(own)
