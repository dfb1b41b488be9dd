"""Bad input gets an error with a remedy and changes nothing; untidy input means what it says."""

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import zoo_bridge as zb
from tests.adapters.games import Clock, assert_same, clock
from tests.wrappers.games import IMAGE, PUSH, VECTOR, Toy

SCREEN = Box(0, 255, (2048, 2048, 1), np.uint8)


def refused(env, call, kind, words):
    before = env.get_state()
    with pytest.raises(kind, match=words) as caught:
        call()
    assert isinstance(caught.value, zb.ZooBridgeError)
    assert_same(env.get_state(), before)


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (3, "out of range"),
        (-1, "out of range"),
        (2**32 + 1, "out of range"),
        (1.5, "whole number"),
        (np.nan, "whole number"),
        (np.inf, "out of range"),
        ([1, 2], "shape"),
        ("left", "must be numbers"),
        (None, "must be numbers"),
    ],
)
def test_a_bad_action(action, words):
    parallel, aec, vector = zb.to_parallel(clock()), zb.to_aec(clock()), zb.to_vector(clock(), 1)
    for env, actions in (
        (parallel, {"zoe": 0, "abe": action}),
        (aec, action),
        (vector, [action, action]),
    ):
        env.reset(seed=0)
        refused(env, lambda env=env, actions=actions: env.step(actions), ValueError, words)


@pytest.mark.parametrize(
    ("actions", "words"),
    [({"zoe": 0}, "needs an action for .'abe'"), ({"zoe": 0, "ape": 0}, "'abe'"), ([0, 0], "dict")],
)
def test_a_bad_dict_of_actions(actions, words):
    env = zb.to_parallel(clock())
    env.reset(seed=0)
    refused(env, lambda: env.step(actions), ValueError, words)


def test_strict_refuses_a_masked_action_that_is_otherwise_the_games_business():
    lenient, strict = (zb.to_parallel(clock(), strict=strict) for strict in (False, True))
    vector = zb.to_vector(clock(), 1, strict=True)
    for env in (lenient, strict, vector):
        env.reset(seed=0)
    assert lenient.step({"zoe": 0, "abe": 1})[1]["zoe"] == 10
    refused(strict, lambda: strict.step({"zoe": 0, "abe": 1}), ValueError, r"Legal now: \[1, 2\]")
    refused(vector, lambda: vector.step([1, 0]), ValueError, "slot 1")


def results_of(env, forms):
    env.reset(seed=0)
    saved = env.get_state()
    for form in forms:
        env.set_state(saved)
        yield env.step(form)


def test_untidy_actions_give_the_same_result_as_clean_ones():
    scalars = [1, 1.0, True, np.int8(1), np.uint64(1), np.float64(1), [1], np.ones(1), jnp.int32(1)]
    batches = [np.int32([1, 2]), [1, 2], (1.0, 2.0), np.int64([[1], [2]]), jnp.array([1, 2])]
    pushes = [np.float32([0.5, 3]), [0.5, 3], np.float64([0.5, 3]), np.float16([[0.5], [3]])]
    for env, forms in (
        (zb.to_gymnasium(clock("solo")), scalars),
        (zb.to_vector(clock(), 1), batches),
        (zb.to_gymnasium(Toy((VECTOR,), (PUSH,))), pushes),
    ):
        clean, *others = results_of(env, forms)
        for other in others:
            assert_same(other, clean)


def test_torch_tensors_are_actions_too():
    torch = pytest.importorskip("torch")
    forms = [[1, 2], torch.tensor([1, 2]), torch.tensor([1.0, 2.0], requires_grad=True)]
    clean, *others = results_of(zb.to_vector(clock(), 1), forms)
    for other in others:
        assert_same(other, clean)


def test_an_action_beyond_the_width_of_jax_is_not_wrapped_around():
    env = zb.to_gymnasium(Toy((VECTOR,), (Box(0, 2**40, (1,), np.int64),)))
    env.reset(seed=0)
    refused(env, lambda: env.step([2**32 + 1]), ValueError, "out of range")


def test_counts_and_seeds_may_be_whole_floats():
    env, single = zb.to_vector(clock(), 1e0, devices=1.0), zb.to_parallel(clock())
    np.testing.assert_array_equal(env.reset(seed=1e3)[0][0], single.reset(seed=1e3)[0]["zoe"])
    assert env.np_random_seed == 1000


def test_a_step_that_the_memory_cannot_hold_is_refused():
    class Greedy(Clock):
        def step(self, state, actions, key):
            np.empty(2**60, np.uint8)

    env = zb.to_vector(Greedy(), 1)
    env.reset(seed=0)
    refused(env, lambda: env.step([0, 0]), ValueError, "memory does not hold num_envs=1")


def test_actions_with_parts():
    space = Dict({"aim": MultiDiscrete([2, 3]), "push": Box(-1.0, 1.0, (1,)), "use": Discrete(2)})
    env = zb.to_gymnasium(Toy((VECTOR,), (space,)))
    env.reset(seed=0)
    good = {"aim": [1, 2], "push": 0.5, "use": 1}
    refused(env, lambda: env.step({**good, "push": 1e300}), ValueError, "'push'.* not finite")
    refused(env, lambda: env.step({**good, "aim": [2, 2]}), ValueError, "'aim'.* out of range")
    refused(env, lambda: env.step({"use": 1}), ValueError, "parts")
    reached = env.step(good)[4]["actions"]["zoe"]
    assert (reached["aim"].tolist(), reached["push"].tolist(), reached["use"]) == ([1, 2], [0.5], 1)


@pytest.mark.parametrize(
    ("make", "action"),
    [
        (lambda: zb.to_parallel(clock()), {"zoe": 0, "abe": 0}),
        (lambda: zb.to_aec(clock()), 0),
        (lambda: zb.to_gymnasium(clock("solo")), 0),
        (lambda: zb.to_vector(clock(), 1), [0, 0]),
    ],
)
def test_step_before_reset_and_after_close(make, action):
    env = make()
    with pytest.raises(zb.ZooBridgeError, match=r"Call reset\(\) first"):
        env.step(action)
    env.reset()
    env.step(action)
    env.close()
    env.close()
    for call in (lambda: env.step(action), env.reset):
        with pytest.raises(zb.ZooBridgeError, match="closed"):
            call()


def test_step_after_the_end():
    env, vector = zb.to_parallel(clock()), zb.to_vector(clock(), 1, "Disabled")
    env.reset(seed=0)
    vector.reset(seed=0)
    while env.agents:
        env.step({"zoe": 0, "abe": 0})
        vector.step([0, 0])
    refused(env, lambda: env.step({"zoe": 0}), RuntimeError, "episode is over")
    refused(vector, lambda: vector.step([0, 0]), RuntimeError, "reset_mask")
    assert env.step({}) == ({},) * 5


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"seed": -1}, "at least 0"),
        ({"seed": 1.5}, "whole number"),
        ({"seed": [1, 2]}, "each sub-environment"),
        ({"options": {"reset_mask": np.array([True, False])}}, "as a whole"),
        ({"options": {"reset_mask": [0, 1]}}, "bools"),
    ],
)
def test_a_bad_reset(arguments, words):
    env = zb.to_vector(clock(), 1)
    env.reset(seed=0)
    refused(env, lambda: env.reset(**arguments), ValueError, words)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: zb.to_vector(clock(), 0), "from 1 to 4194304"),
        (lambda: zb.to_vector(clock(), 10**12), "from 1 to 4194304"),
        (lambda: zb.to_vector(clock(), 2.5), "whole number"),
        (lambda: zb.to_vector(clock(), np.inf), "whole number"),
        (lambda: zb.to_vector(Toy((SCREEN, SCREEN)), 4e6), r"num_envs=4000000 needs .* GiB"),
        (lambda: zb.wrappers.AddIDToObs(clock(), 1e12), "num_agents=1000000000000 needs"),
        (lambda: zb.wrappers.AddIDToObs(Toy((SCREEN, SCREEN)), 6e4), "num_agents=60000 needs"),
        (lambda: zb.wrappers.TimeLimit(clock(), np.inf), "from 1 to 2147483647"),
        (lambda: zb.to_vector(clock(), 2).pin(copies=range(10**12)), "indices below 2"),
        (lambda: zb.to_vector(clock(), 2).pin(copies=1), "indices below 2"),
        (lambda: zb.to_vector(clock(), 2, "sometimes"), "NextStep"),
        (lambda: zb.to_vector(clock(), 2, array="pytorch"), "'torch'"),
        (lambda: zb.to_vector(clock(), 2, devices=99), "count up to"),
        (lambda: zb.to_vector(clock(turn_based=True), 2), "OpponentWrapper"),
        (lambda: zb.to_vector(Toy((VECTOR, IMAGE)), 2), "PadSpaces"),
        (lambda: zb.to_gymnasium(clock()), "Centralize"),
        (lambda: zb.to_parallel(clock(), render_mode="ansi"), "rgb_array"),
        (lambda: zb.to_parallel(Toy(), render_mode="human"), "cannot render"),
        (lambda: zb.to_parallel("zoo/rock_paper_scisors"), "zoo/rock_paper_scissors"),
        (lambda: zb.to_parallel(object()), "known suite"),
    ],
)
def test_an_adapter_that_cannot_work_is_refused(make, words):
    with pytest.raises(zb.ZooBridgeError, match=words):
        make()
