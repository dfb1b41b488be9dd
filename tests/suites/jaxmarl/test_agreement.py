"""Every id against its upstream environment, built by JaxMARL and stepped directly."""

import jax
import jaxmarl
import numpy as np
import pytest

import zoo_bridge as zb
from tests.suites.jaxmarl.rollouts import recorded
from tests.suites.playing import assert_same, signature
from zoo_bridge.core.spaces import placeholder

DEFAULT = [
    *("MPE_simple_spread_v3", "MPE_simple_tag_v3", "SMAX", "HeuristicEnemySMAX"),
    *("overcooked", "hanabi", "coin_game", "switch_riddle", "jaxnav"),
]
NAMES = [env_id.partition("/")[2] for env_id in zb.env_ids("jaxmarl")]
RUNNABLE = [name for name in NAMES if not name.startswith(("JaxRobotarium", "LearnedPolicy"))]
VARIANTS = [
    ("MPE_simple_spread_v3", {"action_type": "Continuous", "num_agents": 5}),
    ("MPE_simple_tag_v3", {"num_good_agents": 2}),
    ("MPE_simple_world_comm_v3", {"action_type": "Discrete"}),
    ("SMAX", {"num_allies": 2, "num_enemies": 3, "observation_type": "conic"}),
    ("HeuristicEnemySMAX", {"action_type": "continuous", "walls_cause_death": False}),
    ("hopper_3x1", {"homogenisation_method": "max"}),
    ("overcooked", {"random_reset": True}),
    ("overcooked_v2", {"observation_type": "featurized"}),
    ("overcooked_v2", {"agent_view_size": 2, "random_reset": True}),
    ("hanabi", {"num_agents": 4, "shuffle_player_order": True}),
    ("storm", {"num_agents": 5}),
    ("storm_np", {"num_agents": 3, "num_inner_steps": 20, "num_outer_steps": 2}),
    ("coin_game", {"cnn": True, "egocentric": True}),
    ("jaxnav", {"act_type": "Discrete", "evaporating": True, "info_by_agent": False}),
]
CASES = [
    pytest.param(
        name,
        options,
        marks=() if name in DEFAULT and not options else pytest.mark.sweep,
        id="-".join([name, *options]),
    )
    for name, options in [*((name, {}) for name in RUNNABLE), *VARIANTS]
]


def own(name, values, agent):
    """One agent's part of upstream's observations or rewards."""
    if not name.startswith("storm"):
        return values[agent]
    number = int(agent.removeprefix("agent_"))
    if isinstance(values, dict):
        view, inventory = values["observations"][number], values["inventory"][:, number]
        return {"observation": view, "inventory": inventory}
    return values[number]


def assert_close(ours, theirs):
    assert_same(ours, theirs, rtol=1e-4, atol=1e-4)


def assert_stable_types(env, key):
    first = jax.eval_shape(env.reset, key)
    idle = {agent: placeholder(env.action_space(agent)) for agent in env.agents}
    assert signature(jax.eval_shape(env.step, first[0], idle, key)) == signature(first)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(first))


def test_the_ids_are_upstreams():
    assert sorted(NAMES) == sorted(jaxmarl.registered_envs)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_same_numbers_as_upstream_inside_the_declared_spaces(name, options):
    env, upstream, episodes = recorded(name, **options)
    assert type(env.upstream) is type(upstream)
    assert_stable_types(env, jax.random.key(0))
    deals_again = name.startswith(("storm", "coin_game"))  # see test_rounds.py
    for episode in episodes:
        assert len(episode.steps) <= (env.time_limit or np.inf)
        for _, state, timestep, global_state, theirs in episode.steps:
            observations, their_state, rewards, dones, _ = theirs
            assert timestep.done == dones["__all__"]
            assert timestep.acting.any() != timestep.done
            assert not (timestep.terminated & timestep.truncated).any()
            assert not timestep.truncated.any() or len(episode.steps) == env.time_limit
            assert_close(list(timestep.reward), [own(name, rewards, a) for a in env.agents])
            assert global_state in env.state_space
            if not (deals_again and timestep.done):
                assert_close(jax.tree.leaves(state), jax.tree.leaves(their_state))
                seen = {agent: own(name, observations, agent) for agent in env.agents}
                assert_close(timestep.observation, seen)
        for timestep in [episode.first, *(step.timestep for step in episode.steps)]:
            for agent in env.agents:
                assert timestep.observation[agent] in env.observation_space(agent)

    assert env.can_render == (name not in ("hanabi", "switch_riddle"))
    if env.can_render:
        first, last = env.render(episodes[0].first_state), env.render(episodes[0].steps[-1].state)
        assert (first.dtype, first.ndim, first.shape[2]) == (np.uint8, 3, 3)
        assert (last.dtype, last.shape) == (first.dtype, first.shape)
        assert (first != last).any()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("MPE_simple_v3", "SMAX") else pytest.mark.sweep)
        for name in RUNNABLE
    ],
)
def test_types_are_stable_with_x64(name):
    with jax.enable_x64():
        assert_stable_types(zb.make(f"jaxmarl/{name}"), jax.random.PRNGKey(0))
