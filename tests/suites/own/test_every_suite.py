"""What a third party's game may do in any suite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

import zoo_bridge as zb
from tests.suites.own.walks import RECORDS, WALKS, Walk, get, timesteps
from zoo_bridge.core.errors import IncompatibleError

PLACES, TRAILS = [0, 0.25, 0.5, 0.75], [0, 0, 0.25, 0.5]
# Pgx puts its state through `lax.cond`, which wants one dtype, and it has no infos.
LENIENT = ["gymnax", "jaxmarl", "jumanji"]


def seen(played, name):
    return next(iter(played.observation.values()))[name].ravel().tolist()


def last_flags(played):
    return played.terminated[-1].all(), played.truncated[-1].all()


def in_turn(suites, cases):
    """Each case in each suite. They share this code, so by default they take turns."""
    return [
        pytest.param(
            suite,
            case,
            marks=[] if (row - column) % min(len(suites), len(cases)) == 0 else pytest.mark.sweep,
            id=f"{suite}-{name}",
        )
        for row, suite in enumerate(suites)
        for column, (name, case) in enumerate(cases.items())
    ]


# Pgx cannot put a plain dataclass through `lax.cond`.
KNOWN_TO_JAX = {name: record for name, record in RECORDS.items() if name != "dataclass"}


@pytest.mark.parametrize(
    ("suite", "record"),
    [*in_turn(WALKS, KNOWN_TO_JAX), *in_turn(LENIENT, {"dataclass": RECORDS["dataclass"]})],
)
def test_parameters_states_observations_and_infos_may_be_any_record(suite, record):
    def notes(self, state):
        return record(time=get(state, "time"), label="walk")

    env = zb.wrap(WALKS[suite].having(record=record, notes=notes))
    played = timesteps(env)
    assert (seen(played, "place"), seen(played, "trail")) == (PLACES, TRAILS)
    assert played.reward[:, 0].tolist() == PLACES
    assert last_flags(played) == (False, True)
    if suite != "pgx":  # which declares no space
        assert env.observation_space(env.agents[0])["place"] == Box(0, 9, (1,))
        assert jax.tree.map(lambda leaf: leaf[-1], played.info) == {"time": 3}


@pytest.mark.parametrize("suite", LENIENT)
def test_a_state_of_plain_dataclasses_is_saved_and_resumed(suite):
    venv = zb.to_vector(WALKS[suite].having(record=RECORDS["dataclass"]), 2)
    venv.reset(seed=0)
    state, stay = venv.get_state(), np.zeros(venv.num_envs, int)
    venv.step(stay)
    venv.set_state(state)
    assert set(venv.step(stay)[1]) == {0.25}


@pytest.mark.parametrize(
    ("suite", "start"), in_turn(LENIENT, {"int": 0, "bool": False, "float16": np.float16(0)})
)
def test_a_first_value_of_a_narrower_dtype_cuts_nothing_off(suite, start):
    def walk(self, state, key, stride=0.25):
        return Walk.walk(self, state, key, jnp.float32(stride + 1e-4))

    played = timesteps(WALKS[suite].having(start=start, walk=walk))
    # The trail has its first fraction on the second step.
    np.testing.assert_allclose(seen(played, "trail"), np.multiply(TRAILS, 1.0004), rtol=1e-6)
    np.testing.assert_allclose(seen(played, "place"), np.multiply(PLACES, 1.0004), rtol=1e-6)


@pytest.mark.parametrize(
    ("suite", "values"),
    in_turn(LENIENT, {"int32": (0.5, np.int32(2)), "uint8": (-300, np.uint8(2))}),
)
def test_later_values_of_a_narrower_dtype_leave_the_first_whole(suite, values):
    start, later = values

    def walk(self, state, key, stride=None):
        return state._replace(place=jnp.array(later), time=state.time + 1)

    assert seen(timesteps(WALKS[suite].having(start=start, walk=walk)), "place") == [start, 2, 2, 2]


@pytest.mark.parametrize("suite", LENIENT)
def test_check_reports_a_cast_that_would_change_a_value(suite):
    def view(self, state):
        return {"place": (state.time * self.scale + jnp.zeros(1, int))}

    game = WALKS[suite].having(view=view, scale=1)
    env = zb.wrap(game)
    game.scale = 0.5
    with pytest.raises(zb.ZooBridgeError, match=r"float32 values in .*\['place'\] where .* int32"):
        zb.check(env)


@pytest.mark.parametrize("suite", LENIENT)
def test_a_state_that_changes_its_tree_is_refused(suite):
    def walk(self, state, key, stride=None):
        return {**state, "late": 1.0}

    with pytest.raises(IncompatibleError, match=r"after a reset, but .*late.* after a step"):
        zb.wrap(WALKS[suite].having(record=dict, walk=walk))


@pytest.mark.parametrize("suite", WALKS)
def test_a_limit_in_the_done_flag_is_told_from_a_fall_and_has_its_side_effects_once(suite):
    calls = []

    def ends(self, state, action, limit):
        jax.jit(lambda time: jax.debug.callback(calls.append, time))(state.time)
        return Walk.ends(self, state, action, limit)

    game = WALKS[suite].having(ends=ends, max_steps=2)
    game._env = object()  # a simulator under this name makes no wrapper of it
    env = zb.wrap(game)
    assert not env.can_render
    assert last_flags(timesteps(env, [0, 0])) == (False, True)
    jax.effects_barrier()
    assert sorted(map(int, calls)) == [1, 2]
    assert last_flags(timesteps(env, [0, 1])) == (True, False)


@pytest.mark.parametrize("suite", WALKS)
def test_a_limit_that_is_also_a_shape_or_infinite_does_not_stop_the_game(suite):
    def walk(self, state, key, stride=0.25):
        after = Walk.walk(self, state, key)
        return after._replace(place=after.place + jnp.zeros(self.max_steps).reshape(3)[0])

    played = timesteps(WALKS[suite].having(max_steps=3, walk=walk))
    assert (seen(played, "place"), last_flags(played)) == (PLACES, (False, True))
    assert not timesteps(WALKS[suite].having(max_steps=np.inf), [0, 0]).done.any()


@pytest.mark.parametrize(
    ("suite", "is_over"),
    [
        ("gymnax", lambda state: state.time >= 3),
        ("jaxmarl", lambda state: state.time == 3),
        ("jumanji", lambda state: 3 - state.time <= 0),
        ("pgx", lambda state: state.time >= 3),
    ],
)
def test_an_end_on_a_count_is_refused_until_the_game_says_what_it_is(suite, is_over):
    def game(**facts):
        def ends(self, state, action, limit):
            return is_over(state)

        # Pgx's rewards must not follow the count, or the limit would score the game.
        return WALKS[suite].having(max_steps=None, ends=ends, pay=lambda *_: 1.0, **facts)

    with pytest.raises(IncompatibleError, match="attribute time_limit"):
        zb.wrap(game())
    assert last_flags(timesteps(game(time_limit=None))) == (True, False)
    assert last_flags(timesteps(game(time_limit=3))) == (False, True)


def test_a_limit_that_cannot_be_moved_leaves_an_end_by_the_rules_on_its_step():
    def ends(self, state, action, limit):
        return (action == 1) | (state.time >= 3)

    env = zb.wrap(WALKS["jaxmarl"].having(ends=ends, max_steps=property(lambda self: 3)))
    assert last_flags(timesteps(env, [0, 0, 0])) == (False, True)
    assert last_flags(timesteps(env, [0, 0, 1])) == (True, False)


def test_a_count_that_alone_ends_nothing_raises_no_question():
    def ends(self, state, action, limit):
        return (state.time > 1) & (state.trail > 0.4) & (state.place < 0.6 + state.trail / 3)

    def walk(self, state, key, stride=None):
        return Walk.walk(self, state, key, 0.25 + 1e-3 * jax.random.uniform(key))

    game = WALKS["jaxmarl"].having(ends=ends, walk=walk, max_steps=None)
    assert last_flags(timesteps(game)) == (True, False)


INFOS = {
    "none": (lambda time: None, {}),
    "an array": (lambda time: time, {"info": 3}),
    "nested, with text": (
        lambda time: {"a": {"b": [time, 2.5], "c": "text", 1: True}, 7: time, "d": None},
        {"a": {"b": (3, 2.5), "1": True}, "7": 3},
    ),
}


@pytest.mark.parametrize(("suite", "info"), in_turn(LENIENT, INFOS))
def test_an_info_may_have_any_layout_and_a_reward_several_objectives(suite, info):
    notes, expected = info
    game = WALKS[suite].having(
        notes=lambda self, state: notes(state.time),
        pay=lambda self, state: state.place * jnp.array([1, 2, 4]),
    )
    env = zb.wrap(game)
    played = timesteps(env)
    assert jax.tree.map(lambda leaf: leaf[-1], played.info) == expected
    assert env.reward_space("agent_0").shape == (3,)
    assert played.reward[-1, 0].tolist() == [0.75, 1.5, 3]


@pytest.mark.parametrize("suite", WALKS)
@pytest.mark.parametrize("form", [jax.random.PRNGKey, jax.random.key], ids=["raw", "typed"])
def test_a_game_may_work_with_one_form_of_key_only(suite, form):
    def begin(self, key):
        key = jax.lax.select(True, key, form(0))
        return Walk.begin(self, key)._replace(trail=jax.random.uniform(key))

    key = jax.random.split(jax.random.key(0))[0]
    assert seen(timesteps(WALKS[suite].having(begin=begin)), "trail")[0] == jax.random.uniform(key)


@pytest.mark.parametrize("suite", ["gymnax", "jaxmarl", "pgx"])  # Jumanji's step takes none
def test_no_key_is_used_twice(suite):
    def walk(self, state, key, stride=0.25):
        return Walk.walk(self, state, key, jax.random.uniform(key))

    env = zb.wrap(WALKS[suite].having(walk=walk))
    with jax.debug_key_reuse(True):
        played = timesteps(env)
    assert len(set(np.diff(seen(played, "place")))) == 3


@pytest.mark.parametrize("suite", ["gymnax", "jumanji"])
def test_a_render_with_another_signature_means_no_frames(suite):
    assert not zb.wrap(
        WALKS[suite].having(render=lambda self, state, axes, colour: None)
    ).can_render


def test_a_gymnax_render_may_take_the_state_alone():
    def render(self, state):
        return np.full((2, 2, 3), get(state, "time") + 7, np.uint8)

    env = zb.wrap(WALKS["gymnax"].having(render=render))
    assert (env.render(env.reset(jax.random.key(0))[0]) == 7).all()
