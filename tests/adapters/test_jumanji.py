import itertools

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from jumanji.specs import DiscreteArray, MultiDiscreteArray, jumanji_specs_to_gym_spaces
from jumanji.testing.env_not_smoke import check_env_does_not_smoke, check_env_specs_does_not_smoke
from jumanji.wrappers import AutoResetWrapper, VmapWrapper

import zoo_bridge as zb
from tests.wrappers.games import IMAGE, NESTED, PUSH, THREE, VECTOR, Toy
from tests.wrappers.loops import EpisodeLoop, RewardLoop
from tests.wrappers.rollouts import assert_close, at, quick_jit
from zoo_bridge import to_jumanji, wrappers
from zoo_bridge.adapters.jumanji import (
    batchify,
    is_homogenous,
    merge_space,
    space_to_spec,
    unbatchify,
)

KEY = jax.random.key(0)


def timeline(view, steps, key=KEY):
    """The (state, timestep) of a reset and of each step, with the spec's default action."""
    step, action = quick_jit(view.step), view.action_spec.generate_value()
    moments = [quick_jit(view.reset)(key)]
    for _ in range(steps):
        moments.append(step(moments[-1][0], action))
    return moments


@pytest.mark.parametrize(
    "game",
    [
        Toy((NESTED, NESTED), masks=True),
        Toy((IMAGE, IMAGE), (PUSH, PUSH)),
        wrappers.PadSpaces(Toy((VECTOR, Box(0, 1, (5,))), (THREE, Discrete(5)))),
    ],
    ids=["nested", "continuous", "padded"],
)
def test_jumanjis_own_checks_pass(game):
    view = to_jumanji(game, global_state=True)
    assert isinstance(view, jumanji.Environment)
    check_env_specs_does_not_smoke(view)
    view.reset = quick_jit(view.reset)
    check_env_does_not_smoke(view, assert_finite_check=True)


def test_steps_equal_the_games_own():
    game = Toy(masks=True, knockout=True, objectives=(3,))
    view = to_jumanji(game, global_state=True)
    assert (view.num_agents, view.action_dim, view.time_limit) == (2, 3, 5)
    assert view.unwrapped is game
    step, moments = quick_jit(game.step), timeline(view, 40)
    count, ends = 0, set()
    for (before, previous), (after, got) in itertools.pairwise(moments):
        view.reward_spec.validate(got.reward)
        view.discount_spec.validate(got.discount)
        count = 0 if previous.last() else count + 1
        assert got.observation.step_count.tolist() == [count] * 2
        assert got.first() == previous.last()
        if got.first():
            assert not got.reward.any()
            continue
        actions = dict.fromkeys(game.agents, np.int32(0))
        state, own = step(before.state, actions, jax.random.split(before.key)[1])
        assert got.last() == own.done
        assert_close((after.state, got.reward), (state, own.reward))
        assert_close(got.discount, 1.0 - own.terminated)
        assert_close(got.extras, {**own.info, **own.agent_info})
        seen = got.observation
        assert_close(seen.agents_view, np.stack([own.observation["zoe"], own.observation["abe"]]))
        assert_close(seen.action_mask[0], own.action_mask["zoe"])
        assert_close(seen.global_state["clock"], np.stack([state["clock"]] * 2))
        if own.done:
            ends.add(tuple(got.discount.tolist()))
    assert ends == {(0, 0), (1, 0)}


def test_each_agent_gets_its_row_and_a_game_without_masks_allows_all():
    view = to_jumanji(Toy(actions=(PUSH, PUSH), turn_based=True))
    step = quick_jit(lambda action: view.step(view.reset(KEY)[0], action)[1])
    timestep = step(np.float32([[1, 2], [0, 4]]))
    assert_close(timestep.extras["actions"], {"zoe": np.array([1, 2]), "abe": np.array([0, 4])})
    assert timestep.observation._fields == ("agents_view", "action_mask", "step_count")
    assert timestep.observation.action_mask.tolist() == [[True] * 2] * 2
    assert timestep.extras["acting"].tolist() == [False, True]


def test_the_step_after_an_end_and_its_restart_have_keys_of_their_own():
    class Recording(Toy):
        def reset(self, key):
            state, first = super().reset(key)
            return {**state, "keys": jnp.stack([key, key])}, first

        def step(self, state, actions, key):
            after, timestep = super().step(state, actions, key)
            return {**after, "keys": jnp.stack([key, key])}, timestep

        def restart(self, state, key):
            after, first = self.reset(key)
            return {**after, "keys": state["keys"].at[1].set(key)}, first

    env = zb.to_jumanji(Recording())
    ended = jax.jit(env.reset)(jax.random.PRNGKey(0))[0]._replace(done=jnp.bool_(True))
    stepped, restarted = jax.jit(env.step)(ended, jnp.zeros(2, int))[0].state["keys"]
    assert (stepped != restarted).all()


def test_a_stack_keeps_its_metrics_and_statistics_across_episodes():
    logged = wrappers.RecordEpisodeMetrics(wrappers.VecEnv(wrappers.AutoReset(Toy())))
    view = to_jumanji(wrappers.NormalizeVecReward(logged, 0.9))
    moments = timeline(view, 16)
    episodes, rewards = EpisodeLoop(), RewardLoop(1, 0.9)
    for (_, bare), (_, got) in zip(timeline(to_jumanji(Toy()), 16), moments, strict=True):
        if not got.first():
            paid, done = np.array(bare.reward), bool(bare.last())
            assert_close(
                got.extras["episode_metrics"], episodes.step(paid, done)["episode_metrics"]
            )
            assert_close(got.reward, rewards.step(paid[None], [done])[0], rtol=1e-4)
    state = moments[-1][0]
    assert_close(view.statistics(state), {"reward": rewards.moments.read()})
    loaded = {"reward": {"mean": 1.0, "var": 2.0, "count": 3.0}}
    assert_close(view.statistics(view.load_statistics(state, loaded)), loaded)


def test_jumanjis_wrappers_batch_and_reset_it():
    env = VmapWrapper(AutoResetWrapper(to_jumanji(Toy())))

    def run(keys):
        def step(state, _):
            return env.step(state, jnp.zeros((4, 2), int))

        return jax.lax.scan(step, env.reset(keys)[0], length=12)[1]

    steps = quick_jit(run)(jax.random.split(jax.random.PRNGKey(0), 4))
    count = np.zeros(4)
    for last, shown in zip(steps.last(), steps.observation.step_count, strict=True):
        count = np.where(last, 0, count + 1)
        assert_close(shown[:, 0], count)
    assert steps.last().sum(axis=0).min() >= 2


def test_a_dead_unit_has_no_discount_and_the_suites_own_object_is_found():
    class Fallen(Toy):
        upstream = object()

        def _timestep(self, *arguments):
            alive = {"alive": jnp.array([True, False])}
            return super()._timestep(*arguments).replace(agent_info=alive)

    view = to_jumanji(Fallen())
    assert timeline(view, 1)[-1][1].discount.tolist() == [1, 0]
    assert view.unwrapped is Fallen.upstream


@pytest.mark.sweep
def test_mpe_has_all_observations_as_its_state_and_bootstraps_at_the_limit():
    game = zb.make("jaxmarl/MPE_simple_spread_v3", max_cycles=2)
    view = to_jumanji(game, global_state=True)
    _, last = timeline(view, 2)[-1]
    assert view.unwrapped is game.upstream
    assert last.last()
    assert last.discount.tolist() == [1] * 3
    assert_close(
        last.observation.global_state, np.tile(last.observation.agents_view.ravel(), (3, 1))
    )


@pytest.mark.sweep
def test_smax_gives_dead_units_no_discount_and_says_who_won():
    view = to_jumanji(zb.make("jaxmarl/HeuristicEnemySMAX", scenario="3m"), global_state=True)

    def run(key):
        def step(state, _):
            state, timestep = view.step(state, jnp.full(3, 4))  # stand still
            return state, (state.state, timestep)

        return jax.lax.scan(step, view.reset(key)[0], length=view.time_limit)[1]

    states, steps = jax.device_get(quick_jit(run)(KEY))
    end = int(steps.last().argmax())
    alive = states.state.unit_alive[:end, :3]
    assert (alive.any(axis=1) & ~alive.all(axis=1)).any()
    np.testing.assert_array_equal(steps.discount[:end], alive)
    assert not steps.discount[end].any()
    assert not steps.extras["won_episode"][end]
    before, seen = at(states, end - 1), at(steps.observation, end - 1)
    available = jax.jit(view.unwrapped.get_avail_actions)(before)
    np.testing.assert_array_equal(seen.action_mask, batchify(available, view.agents))


@pytest.mark.parametrize("action", [np.zeros(3, int), np.zeros((4, 2), int), np.zeros(2), 0])
def test_a_misshapen_action_is_refused(action):
    view = to_jumanji(Toy())
    with pytest.raises(zb.ZooBridgeError, match=r"int32 of shape \(2,\)"):
        jax.eval_shape(lambda: view.step(view.reset(KEY)[0], action))


def test_unequal_agents_and_a_missing_state_are_refused():
    with pytest.raises(zb.ZooBridgeError, match="PadSpaces"):
        to_jumanji(Toy(actions=(THREE, Discrete(4))))
    with pytest.raises(zb.ZooBridgeError, match="no global state"):
        to_jumanji(Toy().replace(state_space=None), global_state=True)


def test_homogeneity_compares_whole_spaces():
    assert is_homogenous(Toy())
    assert not is_homogenous(Toy((VECTOR, Box(0, 1, (3,), np.float32))))
    assert not is_homogenous(Toy(actions=(THREE, Discrete(3, start=1))))


def test_batchify_follows_the_agents_order_and_unbatchify_undoes_it():
    values = {"a": {"x": np.array([1, 2])}, "b": {"x": np.array([3, 4])}}
    stacked = batchify({**values, "__all__": None}, ["b", "a"])
    assert stacked["x"].tolist() == [[3, 4], [1, 2]]
    assert_close(unbatchify(stacked, ["b", "a"]), values)
    with pytest.raises(zb.ZooBridgeError, match="3 agents"):
        unbatchify(stacked, ["a", "b", "c"])
    with pytest.raises(zb.ZooBridgeError, match="'c'"):
        batchify(values, ["a", "c"])
    with pytest.raises(zb.ZooBridgeError, match="PadSpaces"):
        batchify({"a": np.zeros(2), "b": np.zeros(3)}, ["a", "b"])


def test_merged_spaces_have_an_agent_axis():
    space = Dict({"move": THREE, "aim": Tuple([Box(0, 2, (4,))])})
    expected = Dict({"move": MultiDiscrete([3, 3]), "aim": Tuple([Box(0, 2, (2, 4))])})
    assert merge_space({"a": space, "b": space}) == expected
    with pytest.raises(zb.ZooBridgeError, match="PadSpaces"):
        merge_space({"a": THREE, "b": Discrete(4)})


def test_specs_come_back_as_their_spaces():
    space = Dict({"name": THREE, "parts": Dict({"dice": MultiDiscrete([2, 3]), "v": VECTOR})})
    spec = space_to_spec(space)
    assert isinstance(spec["name"], DiscreteArray)
    assert isinstance(spec.parts.dice, MultiDiscreteArray)
    assert jumanji_specs_to_gym_spaces(spec) == space


def test_nested_specs_generate_and_judge_values():
    spec = space_to_spec(Dict({**NESTED.spaces, "count": Box(-np.inf, np.inf, (), np.int64)}))
    value = spec.generate_value()
    assert_close(spec.validate(value), value)
    assert value["bag"][0] == 1
    assert spec["count"].maximum == 2**31 - 1
    with pytest.raises(ValueError, match="within bounds"):
        spec.validate({**value, "bag": (jnp.int32(0), *value["bag"][1:])})
    with pytest.raises(ValueError, match="Expected the parts"):
        spec.validate({"bag": value["bag"]})
