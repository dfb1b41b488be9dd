import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from zoo_bridge.runner.packing import Packing

DTYPES = st.sampled_from(
    ["bool", "int8", "uint8", "int16", "int32", "uint32", "float16", "float32"]
)
SHAPES = st.sampled_from([(3,), (3, 0), (3, 2), (3, 2, 4), (3, 683)])


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.lists(arrays.arrays(DTYPES, SHAPES), min_size=3, max_size=12), st.sampled_from([None, 3]))
def test_every_bit_survives_the_trip_to_the_device_and_back(tree, copies):
    tree = tree if copies else [*tree, np.array(-0.0, np.float32)]
    packing = Packing(jax.eval_shape(lambda tree: tree, tree), copies=copies)
    there_and_back = jax.jit(lambda buffers: packing.pack(packing.unpack(buffers)))
    buffers = there_and_back(packing.pack_on_host(tree))
    fetched = packing.unpack([*map(np.array, buffers)]) if copies else packing.fetch(buffers)
    for sent, got in zip(tree, fetched, strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
        assert isinstance(got, np.ndarray)
        assert got.flags.writeable
