"""Interruptions, old counters and memory."""

import functools
import gc
import itertools
import signal
import sys
import weakref

import numpy as np
import pytest

import zoo_bridge as zb
from tests.adapters.games import NOISE, Clock, assert_same, clock
from tests.support.compiles import quick_compiles
from tests.support.memory import resident_megabytes

ACTIONS = np.zeros(4, int)


class InterruptAt:
    """Raises `KeyboardInterrupt` before the n-th line that our code runs."""

    def __init__(self, line):
        self.left = line

    def __call__(self, frame, event, argument):
        if "zoo_bridge" not in frame.f_globals.get("__name__", ""):
            return None
        self.left -= event == "line"
        if self.left < 0:
            signal.default_int_handler(signal.SIGINT, frame)
        return self


def interrupted(call, line, env, before):
    tracer = sys.gettrace()
    try:
        sys.settrace(InterruptAt(line))
        call()
    except KeyboardInterrupt:
        assert_same(env.get_state(), before)
        return True
    finally:
        sys.settrace(tracer)
    return False


@pytest.mark.parametrize(
    ("make", "action"),
    [
        (lambda: zb.to_vector(clock(), 2, "SameStep"), ACTIONS),
        (lambda: zb.to_parallel(clock(knockout=True)), {"zoe": 1, "abe": 1}),
        (lambda: zb.to_aec(clock(turn_based=True)), 1),
        (lambda: zb.to_gymnasium(clock("solo")), 1),
    ],
)
def test_ctrl_c_on_any_line_of_a_step_undoes_the_step(make, action):
    env = make()
    env.reset(seed=0)
    before = env.get_state()
    step = functools.partial(env.step, action)
    step()
    after = env.get_state()
    env.set_state(before)
    last_line = next(n for n in itertools.count() if not interrupted(step, n, env, before))
    assert last_line > 50
    assert_same(env.get_state(), after)


def test_keys_stay_fresh_where_their_counters_wrap():
    env = zb.to_vector(clock(), 2, "SameStep")
    env.reset(seed=0)
    for start in (2**31 - 2, 2**32 - 2):
        state = env.get_state()
        copies = state["copies"]
        copies["position"][0], copies["origin"][0] = start, start
        env.set_state(state)
        noise = [env.step(ACTIONS)[0][0, NOISE] for _ in range(12)]
        assert len(set(noise)) >= 11


def test_compiled_code_goes_with_its_last_adapter():
    env = zb.to_vector(Clock(), 2)
    env.reset()
    env.step(ACTIONS)
    program = weakref.ref(env._runner._state.program)
    del env
    gc.collect()
    assert program() is None


@pytest.mark.sweep
def test_memory_is_flat_over_a_thousand_make_and_close_cycles():
    with quick_compiles():
        sizes = []
        for cycle in range(1000):
            env = zb.to_vector("zoo/rock_paper_scissors", 2)
            env.reset(seed=cycle)
            env.step(ACTIONS)
            env.close()
            sizes.append(resident_megabytes())
    print("MB at every hundredth cycle:", [round(size) for size in sizes[99::100]])
    assert max(sizes[500:]) - max(sizes[:500]) < 30
