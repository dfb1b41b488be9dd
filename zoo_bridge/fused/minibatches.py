"""The minibatches of an update: those that SB3's buffers would draw from NumPy's generator.

SB3 numbers a rollout's samples by slot and then by step. Here they are rows by step, then by slot.
"""

import jax
import numpy as np

from zoo_bridge.fused.networks import HiddenState
from zoo_bridge.fused.update import Minibatch
from zoo_bridge.policies.sb3.operations import Sequences


def shuffled(steps: int, slots: int, size: int, epochs: int) -> Minibatch:
    """A new permutation for each epoch, cut into minibatches. An epoch's last may be short."""
    total = steps * slots
    padded = -(-total // size) * size
    rows = np.zeros((epochs, padded), np.int32)
    row_of = np.arange(total, dtype=np.int32).reshape(steps, slots).T.ravel()
    for epoch in rows:
        epoch[:total] = row_of[np.random.permutation(total)]
    real = np.tile(np.arange(padded) < total, epochs).reshape(-1, size)
    return Minibatch(rows.reshape(-1, size), None if padded == total else real, None)


def in_sequence(starts: np.ndarray, hidden: HiddenState, size: int, epochs: int) -> Minibatch:
    """Runs of consecutive samples, from a random place in each epoch, as in `RecurrentPPO`.

    sb3-contrib cuts a run at each new episode and pads the pieces. Here it is wrapped into lines of
    one length, and the hidden state is reset on the way, so that all minibatches have one shape.

    Args:
        starts: bool `[steps, slots]`, the episodes' first steps.
        hidden: The states before each step, in arrays of `[steps, layers, slots, size]`.
        size: Samples in a minibatch.
        epochs: Passes over the rollout.
    """
    steps, slots = starts.shape
    total, length, lines = starts.size, min(size, steps), -(-size // steps)
    offsets = np.tile(np.arange(0, total, size), epochs)[:, None, None]
    rotations = [np.random.randint(total) for _ in range(epochs)]
    firsts = np.repeat(rotations, len(offsets) // epochs)[:, None, None] + offsets
    # A line is one slot's steps. The run's end wraps round to fill the gap before its start.
    shifts = firsts % steps if length == steps else np.zeros_like(firsts)
    places = (np.arange(lines * length).reshape(lines, length).T - shifts) % (lines * length)
    slot, step = np.divmod((firsts + places) % total, steps)  # each [minibatches, length, lines]
    real = places < np.minimum(size, total - offsets)

    goes_on = ~starts[step, slot]
    stored = (step == 0) | (places == 0)
    stored[:, 0] = False  # every line starts from its stored state anyway
    # What is left is one place at most, in the first line.
    batch, column = np.arange(len(stored)), stored[:, :, 0].argmax(1)
    splice_at = step[batch, column, :1], slot[batch, column, :1]

    def states_at(step: np.ndarray, slot: np.ndarray) -> HiddenState:
        return jax.tree.map(lambda states: states[step, :, slot].swapaxes(1, 2), hidden)

    sequences = Sequences(
        first=states_at(step[:, 0], slot[:, 0]),
        keep=(goes_on & ~stored).astype(np.float32),
        splice=(goes_on & stored).astype(np.float32),
        spliced=states_at(*splice_at),
    )
    rows = (step * slots + slot).astype(np.int32).reshape(len(step), -1)
    return Minibatch(rows, real.reshape(rows.shape), sequences)
