"""What only one suite's base class allows."""

import functools

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Tuple
from gymnax.environments import environment, spaces
from gymnax.wrappers import purerl
from jumanji import specs
from pgx.tic_tac_toe import TicTacToe

import zoo_bridge as zb
from tests.suites.own.walks import (
    RECORDS,
    GymnaxWalk,
    JaxMarlWalk,
    JumanjiWalk,
    PgxWalk,
    Walk,
    timesteps,
)
from tests.support.compiles import counting_compiles
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, UnsupportedError


@pytest.mark.parametrize("record", RECORDS)
def test_gymnax_parameters_of_any_record_change_by_name_or_whole(record):
    record = RECORDS[record]
    env = zb.wrap(GymnaxWalk.having(record=record))
    for params in ({"stride": 2}, record(stride=2, max_steps_in_episode=3)):
        changed = env.with_params(params)
        assert jax.tree.structure(changed) == jax.tree.structure(env)
        assert sorted(jax.tree.leaves(changed)) == [2, 3]
    played = timesteps(env.with_params({"stride": 1, "max_steps_in_episode": 2}), [0, 0])
    assert (played.reward[-1], played.truncated[-1]) == (2, True)


@pytest.mark.parametrize("record", ["named tuple", "dataclass", "chex"])
def test_changed_gymnax_parameters_of_any_record_are_resumed(record):
    game = zb.wrap(GymnaxWalk.having(record=RECORDS[record]))
    venv, resumed = zb.to_vector(game, 1), zb.to_vector(game, 1)
    venv.reset(seed=0)
    venv.set_params({"stride": 2})
    resumed.set_state(venv.get_state())
    assert resumed.step([0])[1] == 2


class Ruler(GymnaxWalk):
    """Needs `marks` and `unit` in Python, which Gymnax allows as long as no params are passed."""

    default_params = RECORDS["named tuple"](stride=0.25, marks=2, unit="cm", max_steps_in_episode=3)

    def step_env(self, key, state, action, params):
        *results, _ = super().step_env(key, state, action, params)
        return *results, {params.unit: jnp.arange(params.marks)}


def test_gymnax_parameters_that_python_needs_are_compiled_in_and_the_others_still_change(
    monkeypatch,
):
    monkeypatch.setitem(gymnax.registration._registry, "Ruler", Ruler)
    monkeypatch.setattr(gymnax, "registered_envs", ["Ruler"])
    env = zb.make("gymnax/Ruler", marks=3.0, unit="m")
    assert env.params == {"stride": 0.25, "max_steps_in_episode": 3}
    assert timesteps(env).info["m"][-1].tolist() == [0, 1, 2]
    venv = zb.to_vector(env, 1)
    venv.reset(seed=0)
    venv.step([0])
    with counting_compiles() as compiles:
        venv.set_params({"stride": 1})
        assert venv.step([0])[1] == 1.25
    assert "jit(_step)" not in compiles.names
    for changes in ({"marks": 4}, {"unit": "cm"}):
        with pytest.raises(InvalidArgumentError, match="static parameter"):
            env.with_params(changes)


def test_a_gymnax_game_may_have_no_parameters_and_no_observation_space():
    def step_env(self, key, state, action, params):
        return state + 1, state + 1, 0.0, state >= 2, {"truncated": action == 0}

    env = zb.wrap(
        GymnaxWalk.having(
            default_params=None,
            reset_env=lambda self, key, params: (0, 0),
            step_env=step_env,
            action_space=lambda self: spaces.Discrete(2),
            observation_space=environment.Environment.observation_space,
        )
    )
    assert (env.observation_space("agent_0").shape, env.time_limit) == ((), None)
    assert timesteps(env).truncated.ravel().tolist() == [False, False, False, True]
    with pytest.raises(IncompatibleError, match="Define its action_space"):
        zb.wrap(GymnaxWalk.having(action_space=environment.Environment.action_space))


def test_a_gymnax_limit_may_be_infinite():
    params = RECORDS["flax"](stride=1.0, max_steps_in_episode=np.inf)
    env = zb.wrap(GymnaxWalk.having(default_params=params))
    assert env.time_limit is None
    assert not timesteps(env).done.any()


def test_a_folded_limit_truncates_inside_gymnaxs_wrappers():
    def begin(self, key):
        return jax.tree.map(lambda leaf: leaf + np.int32(0), Walk.begin(self, key))

    env = zb.wrap(purerl.LogWrapper(GymnaxWalk.having(begin=begin)))
    assert timesteps(env, [0, 0, 0]).truncated[-1]
    assert timesteps(env, [0, 0, 1]).terminated[-1]


def test_a_traced_fraction_for_a_whole_parameter_is_refused():
    env = zb.wrap(GymnaxWalk())
    with pytest.raises(InvalidArgumentError, match="takes int32"):
        jax.eval_shape(lambda steps: env.with_params({"max_steps_in_episode": steps}), 2.5)


@pytest.mark.parametrize(
    "changes",
    [
        {"names": lambda self: [0, 1]},
        {"to_each": lambda self, value: [value, value]},
        {"to_each": lambda self, value: RECORDS["flax"](agent_0=value, agent_1=value)},
        {"to_each": lambda self, value: jax.tree.map(lambda x: jnp.stack([x, x]), value)},
        {
            "to_each": lambda self, x: dict.fromkeys(
                self.agents if isinstance(x, tuple) else ["__all__"], x
            )
        },
        {"action_space": lambda self: spaces.Discrete(2)},
    ],
    ids=["numbered agents", "lists", "records", "stacked", "one reward", "one space for all"],
)
def test_jaxmarl_values_may_be_shared_out_in_any_way(changes):
    played = timesteps(JaxMarlWalk.having(**changes))
    assert played.observation["agent_1"]["place"][-1] == 0.75
    assert played.reward[-1].tolist() == [0.75, 0.75]


def test_jaxmarl_infos_reach_their_agents_where_all_have_one_shape():
    def notes(self, state):
        ragged = {"agent_0": jnp.zeros(1), "agent_1": jnp.zeros(2)}
        return {"agent_0": {"health": 1}, "agent_1": {"health": 2}, "ragged": ragged}

    played = timesteps(JaxMarlWalk.having(notes=notes))
    assert jax.tree.map(lambda rows: rows[-1].tolist(), played.agent_info) == {"health": [1, 2]}
    assert played.info["ragged"]["agent_1"].shape == (4, 2)


@pytest.mark.parametrize("method", ["get_obs", "get_world_state"])
def test_a_jaxmarl_method_with_another_signature_costs_only_the_global_state(method):
    env = zb.wrap(JaxMarlWalk.having(**{method: lambda self, state, key: None}))
    assert env.state_space is None
    assert timesteps(env).reward[-1].tolist() == [0.75, 0.75]
    with pytest.raises(UnsupportedError, match=r"missing 1 required .*get_world_state"):
        env.global_state(None)


def test_jaxmarl_masks_may_be_asked_for_by_agent():
    def by_agent(self, state, agent):
        return jnp.array([1, agent == "agent_1"])

    masks = timesteps(JaxMarlWalk.having(get_avail_actions=by_agent)).action_mask
    assert [masks[agent][0].tolist() for agent in masks] == [[True, False], [True, True]]


@pytest.mark.parametrize(
    "changes",
    [
        {"get_avail_actions": lambda self: None},
        {"get_avail_actions": lambda self, state: self.to_each([True, bool(state.time)])},
        {"get_avail_actions": lambda self, state: self.to_each(jnp.ones(3))},
        {
            "get_avail_actions": lambda self, state: self.to_each(jnp.ones(2)),
            "action_space": lambda self: spaces.Box(0, 1, (), jnp.int32),
        },
    ],
    ids=["another signature", "not traceable", "too long", "a space that takes none"],
)
def test_jaxmarl_masks_that_cannot_be_used_are_refused(changes):
    with pytest.raises(IncompatibleError, match=r"action masks .* cannot be used"):
        zb.wrap(JaxMarlWalk.having(**changes))


def test_a_subclass_keeps_the_end_on_a_count_that_it_inherits_but_must_explain_its_own():
    catch, cart_pole = (type(gymnax.make(name)[0]) for name in ("Catch-bsuite", "CartPole-v1"))
    assert timesteps(type("Mine", (catch,), {})(), [0] * 9).terminated[-1]

    class Short(cart_pole):
        def step_env(self, key, state, action, params):
            seen, state, reward, done, info = super().step_env(key, state, action, params)
            return seen, state, reward, done | (state.time >= 5), info

    with pytest.raises(IncompatibleError, match="attribute time_limit"):
        zb.wrap(Short())


def test_an_override_that_copies_the_name_of_gymnaxs_step_still_runs():
    game = gymnax.make("CartPole-v1")[0]
    plain = game.step

    @functools.wraps(plain)
    def shaped(*arguments):
        seen, state, reward, *rest = plain(*arguments)
        return seen, state, reward - 5, *rest

    game.step = shaped
    assert timesteps(game).reward[-1] == -4


def test_jumanji_specs_may_be_methods_and_plain_containers():
    place = specs.BoundedArray((1,), float, 0, 9)
    game = JumanjiWalk.having(
        observation_spec=lambda self: (place, {"trail": place}),
        action_spec=lambda self: specs.DiscreteArray(2),
        view=lambda self, state: [state.place[None], RECORDS["chex"](trail=state.trail[None])],
    )
    env, declared = zb.wrap(game), Box(0, 9, (1,))
    assert env.observation_space("agent_0") == Tuple([declared, Dict(trail=declared)])
    assert timesteps(env).observation["agent_0"][1]["trail"][-1] == 0.5


def test_a_jumanji_team_may_leave_its_reward_spec_at_the_default():
    changes = {
        "action_spec": specs.MultiDiscreteArray(jnp.array([2, 2])),
        "pay": lambda self, state: state.place * jnp.array([1, 2]),
    }
    with pytest.raises(IncompatibleError, match=r"pays several agents.*per_agent_fields"):
        zb.wrap(JumanjiWalk.having(**changes))
    played = timesteps(JumanjiWalk.having(**changes, per_agent_fields=()))
    assert played.reward[-1].tolist() == [0.75, 1.5]


def test_a_jumanji_mask_stays_in_the_observation_where_the_actions_take_none():
    game = JumanjiWalk.having(
        action_spec=specs.BoundedArray((), float, 0, 1),
        view=lambda self, state: {"action_mask": jnp.ones(2, bool)},
    )
    played = timesteps(game)
    assert (list(played.observation["agent_0"]), played.action_mask) == (["action_mask"], {})


@pytest.mark.parametrize("name", ["Snake-v1", pytest.param("Game2048-v1", marks=pytest.mark.sweep)])
def test_jumanji_plays_the_same_episodes_whatever_jaxs_default_generator_is(name):
    def first_boards():
        venv = zb.to_vector(f"jumanji/{name}", 2)
        venv.reset(seed=0)
        venv.set_state(venv.get_state())
        return venv.step(np.zeros(2, int))[0]

    expected = first_boards()
    with jax.default_prng_impl("rbg"):
        np.testing.assert_equal(first_boards(), expected)


def test_a_pgx_limit_at_which_the_game_is_scored_terminates():
    game = PgxWalk.having(paid=lambda self, walker, done: done * jnp.float32([1, -1]))
    assert timesteps(game).terminated[-1].all()


def test_a_pgx_observe_without_a_player_still_shows_each_its_own_side():
    class Inverted(TicTacToe):
        def observe(self, state):
            return ~super().observe(state)

    found, plain = (timesteps(game, [4, 0]).observation for game in (Inverted(), TicTacToe()))
    np.testing.assert_equal(found, jax.tree.map(np.logical_not, plain))
