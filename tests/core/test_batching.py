import jax
import jax.numpy as jnp
import numpy as np

from zoo_bridge.core.batching import copy_index, over_copies, sum_over_copies, when
from zoo_bridge.tuning import tuned_jit


def test_work_behind_a_gate_runs_only_if_some_copy_needs_it():
    runs = []

    def doubled_where(flag, value):
        def compute():
            jax.debug.callback(lambda: runs.append(None))
            return 2 * value

        return when(flag, compute, value)

    step, values = jax.jit(jax.vmap(jax.vmap(doubled_where))), jnp.ones((2, 2))
    assert step(np.zeros((2, 2), bool), values).tolist() == [[1, 1], [1, 1]]
    jax.effects_barrier()
    assert runs == []
    assert step(np.eye(2, dtype=bool), values).tolist() == [[2, 1], [1, 2]]
    jax.effects_barrier()
    assert runs == [None]


def test_copies_know_their_index_and_their_sum_and_so_does_one_alone():
    def look(value):
        return copy_index(), sum_over_copies(value)

    indices, sums = tuned_jit(over_copies(look))(np.float32([1, 2, 4]))
    assert (indices.tolist(), sums.tolist()) == ([0, 1, 2], [7, 7, 7])
    assert look(3.0) == (0, 3.0)
