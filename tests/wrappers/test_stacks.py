import pickle
from functools import partial

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.wrappers.games import IMAGE, NESTED, PUSH, THREE, VECTOR, Toy
from tests.wrappers.rollouts import assert_close, keys_for, play, sampled_actions
from zoo_bridge import ZooBridgeError
from zoo_bridge import wrappers as w
from zoo_bridge.conformance import check
from zoo_bridge.core.errors import IncompatibleError

WRAPPERS = {
    "ActionRepeat": partial(w.ActionRepeat, repeats=2),
    "FrameStack": partial(w.FrameStack, num_frames=2),
    "LinearizeReward": partial(w.LinearizeReward, weights=[1.0, -0.5]),
    "TimeLimit": partial(w.TimeLimit, max_steps=3),
}
WRAPPERS |= {name: getattr(w, name) for name in w.__all__ if name[0].isupper()} | WRAPPERS

ACTIONS = [
    (THREE, THREE),
    (Discrete(2, start=1), Discrete(4)),
    (MultiDiscrete([2, 3]), MultiDiscrete([4])),
    (PUSH, Box(-1, 1, (3,), np.float32)),
]
OBSERVATIONS = [
    (VECTOR, Box(-np.inf, np.inf, (), np.float32)),
    (VECTOR, Box(0, 4, (2,), np.int32)),
    (IMAGE, IMAGE),
    (NESTED, NESTED),
    (Discrete(3), Discrete(2, start=4)),
]


@st.composite
def stacks(draw):
    actions = draw(st.sampled_from(ACTIONS))
    rules = draw(st.sampled_from([{}, {"turn_based": True}, {"knockout": True}, {"rivals": True}]))
    env = Toy(
        draw(st.sampled_from(OBSERVATIONS)),
        actions,
        masks=actions[0] is not PUSH and draw(st.booleans()),
        objectives=draw(st.sampled_from([(), (2,)])),
        **rules,
    )
    for name in draw(st.permutations(sorted(WRAPPERS)))[: draw(st.integers(3, 9))]:
        try:
            env = WRAPPERS[name](env)
        except IncompatibleError:
            continue
    return env


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@seeded(5)
@given(stacks())
def test_a_stack_that_can_be_built_keeps_the_protocol(env):
    assert check(env, episodes=4).finished_episodes >= 4


@pytest.mark.sweep
@seeded(60)
@given(stacks())
def test_many_stacks_keep_the_protocol(env):
    assert check(env, episodes=4).finished_episodes >= 4


@seeded(12)
@given(stacks(), st.booleans())
def test_steps_keep_their_types_with_x64_and_either_key(env, typed):
    env = w.VecEnv(w.AutoReset(env))
    with jax.enable_x64():
        keys = jax.random.wrap_key_data(keys_for(2)) if typed else keys_for(2)
        first = jax.eval_shape(env.reset, keys)
        second = jax.eval_shape(env.step, first[0], sampled_actions(env, 2), keys)
    assert jax.tree.flatten(second) == jax.tree.flatten(first)
    for leaf in jax.tree.leaves(first):
        assert leaf.dtype.itemsize <= 4
        assert not leaf.weak_type


def test_a_pickled_stack_plays_the_same():
    env = w.RunningNormalizeObservation(w.LogWrapper(w.PadSpaces(w.AddIDToObs(Toy()))))
    assert_close(play(pickle.loads(pickle.dumps(env))), play(env), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("AddIDToObs", "MaskInObservation"),
        ("Centralize", "MaskInObservation"),
        ("FlattenObservation", "MaskInObservation"),
        ("FrameStack", "MaskInObservation"),
        ("PadSpaces", "MaskInObservation"),
        ("ActionRepeat", "LinearizeReward"),
        ("ActionRepeat", "NormalizeVecReward"),
        ("ActionRepeat", "RunningNormalizeObservation"),
        ("LinearizeReward", "NormalizeVecReward"),
    ],
)
def test_a_senseless_order_is_refused_and_the_named_one_works(outer, inner):
    game = Toy(objectives=(2,))
    with pytest.raises(IncompatibleError, match=rf"Use {inner}\({outer}\(env\)\)"):
        WRAPPERS[outer](w.AutoReset(WRAPPERS[inner](game)))
    assert repr(WRAPPERS[inner](WRAPPERS[outer](game))) == f"<{inner}<{outer}<Toy>>>"


@pytest.mark.parametrize(
    "name",
    [
        "LogWrapper",
        "MaskInObservation",
        "NormalizeVecReward",
        "RecordEpisodeMetrics",
        "RunningNormalizeObservation",
    ],
)
def test_a_second_of_a_kind_is_refused(name):
    with pytest.raises(IncompatibleError, match=f"already holds {name}"):
        WRAPPERS[name](w.VecEnv(WRAPPERS[name](Toy())))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: w.LogWrapper("pgx/chess"), "zb.make"),
        (lambda: w.LogWrapper(Toy(), total_timestep=-1), "total_timestep"),
        (lambda: w.TimeLimit(Toy(), 0), "max_steps"),
        (lambda: w.FrameStack(Toy(), 2.5), "num_frames"),
        (lambda: w.ActionRepeat(Toy(), 0), "repeats"),
        (lambda: w.ActionRepeat(Toy(turn_based=True), 2), "turn passes"),
        (lambda: w.AddIDToObs(Toy(), 1), "at least 2"),
        (lambda: w.AddIDToObs(w.AddIDToObs(Toy((NESTED, NESTED)))), "already have"),
        (lambda: w.NormalizeObservation(Toy(), 1, 1), "less than"),
        (lambda: w.NormalizeObservation(Toy(), 0, np.inf), "finite"),
        (lambda: w.NormalizeVecReward(Toy(), 1.5), "gamma"),
        (lambda: w.RunningNormalizeObservation(Toy(), clip=0), "clip"),
        (lambda: w.RunningNormalizeObservation(Toy((THREE, THREE))), "no Box"),
        (lambda: w.LinearizeReward(Toy(), [1.0]), "scalars"),
        (lambda: w.LinearizeReward(Toy(objectives=(3,)), [1, 2]), "3 finite numbers"),
        (lambda: w.LinearizeReward(Toy(objectives=(2,)), [1, np.nan]), "2 finite numbers"),
        (lambda: w.RescaleActions(Toy()), "continuous"),
        (lambda: w.RescaleActions(Toy(actions=(PUSH, Box(0, np.inf, (1,))))), "finite bounds"),
        (lambda: w.MaskInObservation(Toy(actions=(THREE, PUSH))), "takes no action mask"),
        (lambda: w.PadSpaces(Toy((VECTOR, IMAGE))), r"PadSpaces\(FlattenObservation"),
        (lambda: w.PadSpaces(Toy(actions=(THREE, PUSH))), "a policy each"),
        (
            lambda: w.PadSpaces(Toy(actions=[Dict(a=THREE), Dict(a=Discrete(4))])),
            "takes no action mask",
        ),
        (lambda: w.FrameStack(Toy()).observation_space("zo"), "Did you mean 'zoe'"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(ZooBridgeError, match=message):
        build()
