"""`check` on one sound game, and on a copy of it broken in each way that it should find."""

import itertools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text

from zoo_bridge import Env, TimeStep, ZooBridgeError
from zoo_bridge.conformance import CheckError, check
from zoo_bridge.wrappers import AutoReset, VecEnv


class Sound(Env):
    """Four steps. An illegal action shows as NaN, and so does a step after the end."""

    agents = ("a", "b")
    time_limit = 4

    def observation_space(self, agent):
        return Dict({"clock": Box(0, 4, (2,), np.float32)})

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, key):
        return {"now": jnp.int32(0)}, self.timestep(jnp.int32(0), True)

    def step(self, state, actions, key):
        now = state["now"] + 1
        return {"now": now}, self.timestep(now, (actions["a"] != 1) & (now <= 4))

    def timestep(self, now, fine):
        fields = {
            "observation": dict.fromkeys(self.agents, clock(jnp.where(fine, now, jnp.nan))),
            "reward": jnp.zeros(2),
            "terminated": jnp.full(2, now >= 4),
            "truncated": jnp.zeros(2, bool),
            "action_mask": {"a": jnp.array([True, False, True])},
        }
        return TimeStep(**fields | self.changes(now))

    def changes(self, now):
        return {}


def clock(value, shape=(2,), dtype=jnp.float32):
    return {"clock": jnp.full(shape, value, dtype)}


def game(**members):
    return type("Broken", (Sound,), members)()


def emitting(changes, **members):
    return game(changes=lambda self, now: changes(now), **members)


def b_sees(view):
    return emitting(lambda now: {"observation": {"a": clock(now), "b": view(now)}})


def stepping(change):
    def step(self, state, actions, key):
        after, timestep = Sound.step(self, state, actions, key)
        return change(self, state, after), timestep

    return game(step=step)


def counting_on_self(self, before, after):
    self.steps = 1
    return after


def writing_in_place(self, before, after):
    before["now"] = after["now"]
    return before


def from_the_host(now, ticks=itertools.count()):  # noqa: B008
    shape = jax.ShapeDtypeStruct((), np.int32)
    tick = jax.pure_callback(lambda _: np.int32(next(ticks)), shape, now, vmap_method="sequential")
    return {"info": {"tick": tick}}


BROKEN = {
    r"b's observation\['clock'\] is outside its space: entry \[0\] is 6.0, not in \[0.0, 4.0\] "
    r"\(episode 0, step 3\)": b_sees(lambda now: clock(2 * now)),
    r"b's observation\['clock'\] is NaN \(episode 0, reset\)": b_sees(lambda now: clock(now / now)),
    r"has the shape \(3,\), but its space declares \(2,\)": b_sees(lambda now: clock(now, (3,))),
    "dtype int32, but its space declares float32": b_sees(lambda now: clock(now, dtype=jnp.int32)),
    "b's observation must be a dict with the keys": b_sees(lambda now: now),
    "an entry for each of": emitting(lambda now: {"observation": {"a": clock(now)}}),
    r"a's reward is infinite \(episode 0, step 2\)": emitting(
        lambda now: {"reward": jnp.stack([1 / (now - 2), 0])}
    ),
    "b's reward is outside its space: it is 2.0": emitting(
        lambda now: {"reward": np.arange(2) * now}, reward_space=lambda *_: Box(0, 1, ())
    ),
    r"info\['speed'\] is NaN": emitting(lambda now: {"info": {"speed": now / now}}),
    r"reward has the shape \(1,\), but needs \(2,\)": emitting(
        lambda now: {"reward": jnp.zeros(1), "raw_reward": jnp.zeros(2)}
    ),
    r"agent_info\['hp'\] has the shape \(\)": emitting(lambda now: {"agent_info": {"hp": now}}),
    r"b is acting with no legal action \(episode 0, step 2\)": emitting(
        lambda now: {"action_mask": {"a": np.arange(3) != 1, "b": jnp.full(3, now != 2)}}
    ),
    "a's mask: An action mask of shape": emitting(
        lambda now: {"action_mask": {"a": np.ones(2, bool)}}
    ),
    "entry for 'c'": emitting(lambda now: {"action_mask": {"c": np.ones(3, bool)}}),
    "b's terminated or truncated flag was set and then cleared": emitting(
        lambda now: {"truncated": jnp.stack([False, now == 1])}
    ),
    "b is acting although it is done": emitting(
        lambda now: {"truncated": jnp.stack([False, now > 1]), "acting": np.ones(2, bool)}
    ),
    "over before its first step": emitting(lambda now: {"terminated": np.ones(2, bool)}),
    "goes on past its time_limit of 3": game(time_limit=3),
    "turn-based, but several agents act": game(turn_based=True),
    "turn-based, but nobody": emitting(lambda now: {"acting": np.zeros(2, bool)}, turn_based=True),
    "The global state is outside its space": game(
        state_space=Discrete(3), global_state=lambda self, state: state["now"]
    ),
    "global_state raised UnsupportedError": game(state_space=Discrete(3)),
    r"state\['now'\] differs: int32\[\] from reset, but float32\[\] from step": stepping(
        lambda self, before, after: {"now": after["now"].astype(jnp.float32)}
    ),
    r"state\['more'\] differs: missing from reset": stepping(
        lambda self, before, after: {**after, "more": after["now"]}
    ),
    "The state's tree differs": stepping(lambda self, before, after: {**after, "more": None}),
    r"weakly typed int32\[\] from step. Give Python": stepping(lambda *_: {"now": 1}),
    "is impure: it uses a Python value": emitting(lambda now: {"reward": np.random.rand(2)}),
    "step is impure: it changes self.steps of Broken": stepping(counting_on_self),
    r"step is impure: it changes its argument state\['now'\]": stepping(writing_in_place),
    "is impure: equal calls gave different results": emitting(from_the_host),
    "step cannot be compiled": stepping(lambda self, old, new: new if new["now"] else old),
    "step raised KeyError: 'then'": stepping(lambda self, before, after: before["then"]),
    r"reset must return \(state, zb.TimeStep\)": game(
        reset=lambda self, key: Sound.reset(self, key)[::-1]
    ),
    r"is NaN \(episode 0, restart\)": game(
        restart=lambda self, state, key: ({"now": jnp.int32(3)}, self.timestep(3, False))
    ),
    "distinct names": game(agents=("a", "a")),
    "teams must hold each": game(teams={"red": ("a",)}),
    "time_limit must be": game(time_limit=0),
    "must be a Gymnasium space": game(action_space=lambda self, agent: 3),
    "no fixed array form": game(observation_space=lambda self, agent: Text(5)),
    "reports a fault: stuck": game(fault=lambda self, info: RuntimeError("stuck")),
}


@pytest.mark.parametrize("finding", BROKEN)
def test_each_fault_is_found_and_nothing_else(finding):
    report = check(BROKEN[finding], episodes=2, raise_on_problems=False)
    assert not report.ok
    assert not report
    assert re.search(finding, report.problems[0]), report
    # At most the same fault again, for the other agent or the other method.
    assert len(report.problems) <= 2, report


def test_a_sound_game_passes_through_vec_env_and_auto_reset():
    report = check(VecEnv(AutoReset(Sound())), episodes=16)
    assert report.ok
    assert report.problems == ()
    assert str(report) == "Sound: no problems in 64 steps and 16 finished episodes."


def test_what_a_finished_episode_emits_is_ignored():
    def reset(self, key):
        now = jax.random.randint(key, (), 0, 4, jnp.int32)
        return {"now": now}, self.timestep(now, True)

    report = check(game(reset=reset))
    assert report.finished_episodes == 8 < report.steps < 32


def test_max_steps_stops_long_episodes():
    report = check(Sound(), episodes=3, max_steps=2)
    assert (report.steps, report.finished_episodes) == (6, 0)


def test_a_failure_cannot_be_missed():
    with pytest.raises(CheckError, match=r"Broken: 1 problem in .*\n- The episode goes") as caught:
        check(game(time_limit=3))
    assert isinstance(caught.value, ZooBridgeError)
    assert pickle.loads(pickle.dumps(caught.value)).report == caught.value.report


def test_the_games_own_exception_is_the_cause():
    with pytest.raises(CheckError) as caught:
        check(stepping(lambda self, before, after: before["then"]))
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("options", [{"episodes": 0}, {"max_steps": 1.5}, {"seed": -1}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(ZooBridgeError, match=next(iter(options))):
        check(Sound(), **options)


def test_a_class_is_not_a_game():
    with pytest.raises(ZooBridgeError, match="instance"):
        check(Sound)
