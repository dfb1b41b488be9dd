"""Whatever a policy computes in JAX, the file computes too."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

from zoo_bridge.export.lowering import Graph, Tensor, lower
from zoo_bridge.policies.lookup import observation_code

RANDOM = np.random.default_rng(0)
TABLE, KERNEL = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((6, 4), (4, 1, 3, 2)))
DIMENSIONS = ("NHWC", "OIHW", "NCHW")


def image(x):
    return x.transpose(1, 2, 0)[None]


# Each takes floats [2, 5, 6], and integers [3] from -8 to 8, which are often out of range.
OPERATIONS = {
    "activations": lambda x, i: [
        f(x)
        for f in (
            *(jax.nn.elu, jax.nn.gelu, jax.nn.softplus, jax.nn.mish, jax.nn.silu, jax.nn.relu6),
            *(jax.nn.log_softmax, jax.nn.softmax, jax.nn.standardize, jax.nn.hard_swish),
            lambda x: jax.nn.gelu(x, approximate=False),
        )
    ],
    "functions": lambda x, i: [
        *(f(x) for f in (jnp.sin, jnp.cos, jnp.arctan, jnp.arcsinh, jnp.sinh, jnp.exp2, jnp.sign)),
        *(jnp.arctan2(x[0], x[1]), (x + 9) ** -2, (x + 9) ** 0.3, x**3, jnp.square(x), x % 0.7),
        *(jnp.isfinite(1 / jnp.round(x)), lax.round(jnp.floor(x) + 0.5), lax.clamp(-1.0, x, 0.5)),
    ],
    "integers": lambda x, i: [
        *(
            i // 3,
            i % 3,
            i & 5,
            ~i,
            i ^ 3,
            -i,
            abs(i),
            (3 * x).astype(int),
            (i * 99).astype("uint8"),
        ),
        *(i.astype("int8") * 50, (i > 0) | (i < -3), ~(i != 2), x.astype(bool), i @ i, i.prod()),
    ],
    "bits": lambda x, i: [
        *(i << 29, i >> 1, lax.shift_right_logical(i, 9), 1 << abs(i), jnp.copysign(2.0, x)),
        *(x.view("int32"), (1 / jnp.round(x)).view("uint32"), jnp.round(4 * x).view("int32")),
        observation_code((x, i), i > 0),
    ],
    "reductions": lambda x, i: [
        *(x.max((0, 2)), x.min(), x.var(1), x.argmax(1), i.argmin(), (x > 0).argmax(2)),
        *((x > 1).any(0), (x > -1).all(2), (x > 0).sum(), jnp.cumsum(i), lax.cumsum(x, 1, True)),
        *(jnp.cumprod(x, 2), lax.cummax(x, 1), jax.nn.logsumexp(x, 1)),
    ],
    "layout": lambda x, i: [
        *(
            x.T,
            x[::-1, 1::2, ::-2],
            jnp.stack([x[0], x[1], np.ones((5, 6))], 1),
            jnp.tile(i, (2, 3)),
        ),
        *(jnp.split(x, [1, 4], 2), jnp.unstack(x, axis=1), jnp.roll(x, 2, 1), x[:, :0].sum()),
        *(lax.reshape(x, (10, 6), (1, 0, 2)), jnp.broadcast_to(i[:, None], (2, 3, 4)), jnp.tril(x)),
    ],
    "padding": lambda x, i: [
        *(jnp.pad(x, 1, mode) for mode in ("constant", "reflect", "wrap", "edge")),
        lax.pad(x, 2.0, [(0, 0, 0), (-1, 2, 0), (1, -2, 0)]),
        lax.pad(x, x[0, 0, 0], [(0, 1, 1), (-1, 2, 2), (0, 0, 0)]),
    ],
    "reading by index": lambda x, i: [
        *(jnp.asarray(TABLE)[i], jnp.take(TABLE, i, 0, fill_value=7), x[:, i], x[i[0], :, i[1]]),
        *(x[:, np.array([4, 0])], jnp.take_along_axis(x, x.argsort(1), 1), jax.nn.one_hot(i, 4)),
        *(lax.dynamic_slice(x, i, (1, 2, 3)), jax.vmap(lambda row, at: row[at])(x, i[:2])),
    ],
    "writing by index": lambda x, i: [
        *(x.at[:, i[0]].set(1.0), x.at[0, i].add(x[1, :3]), x.at[:, :, i].max(0.0, mode="clip")),
        *(jnp.zeros(4, int).at[i].add(1), lax.dynamic_update_slice(x, x[:1, :2, :3], i)),
    ],
    "sorting": lambda x, i: [
        *(jnp.sort(x, 1), jnp.argsort(i), lax.top_k(x, 2), jnp.lexsort((x[0, 0, :3], i // 4))),
    ],
    "products": lambda x, i: [
        *(x @ TABLE, TABLE.T @ x[0].T, jnp.einsum("hqd,hkd->khq", x, x), jnp.outer(i, x[0, 0])),
        jnp.einsum("abc,abc", x, x),
    ],
    "convolutions": lambda x, i: [
        lax.conv_general_dilated(image(x), KERNEL, (2, 1), "SAME", None, (1, 2), DIMENSIONS, 2),
        lax.conv_general_dilated(
            image(x), KERNEL, (1, 1), [(2, -1)] * 2, (2, 2), None, DIMENSIONS, 2
        ),
        lax.conv(x[:, None], KERNEL, (1, 1), "VALID"),
        jnp.convolve(x[0, 0], TABLE[0]),
    ],
    "pooling": lambda x, i: [
        lax.reduce_window(x, -np.inf, lax.max, (1, 2, 3), (1, 2, 2), "SAME"),
        lax.reduce_window(
            x, 0.0, lax.add, (1, 2, 2), (1, 1, 2), [(0, 0), (1, 0), (1, 1)], None, (1, 2, 1)
        ),
        jax.image.resize(x, (2, 8, 4), "linear"),
    ],
    "control flow": lambda x, i: [
        lax.cond(i[0] > 0, jnp.sin, jnp.zeros_like, x),
        lax.switch(i[1], [jnp.sin, jnp.cos, jnp.abs], x),
        lax.scan(lambda total, row: (jnp.tanh(total + row), total), jnp.zeros(6), x[0]),
        lax.fori_loop(0, 3, lambda at, total: total + x[0, at], jnp.zeros(6)),
        jax.checkpoint(jnp.tanh)(lax.stop_gradient(x)),
        jax.grad(lambda x: jnp.sin(x * x).sum())(x),
    ],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_what_jax_gives_for_each_row(name):
    def function(x, i):
        return jax.tree.leaves(OPERATIONS[name](x, i))

    random, graph = np.random.default_rng(1), Graph()
    inputs = {
        "x": random.normal(size=(16, 2, 5, 6)).astype(np.float32),
        "i": random.integers(-8, 9, (16, 3), np.int32),
    }
    tensors = [
        Tensor(graph.add_input(key, rows.shape[1:], rows.dtype), rows.shape[1:], rows.dtype)
        for key, rows in inputs.items()
    ]
    for index, result in enumerate(map(graph.batched, lower(graph, function, *tensors))):
        graph.add_output(str(index), result.name, result.shape, result.dtype)
    session = onnxruntime.InferenceSession(graph.model([], {}).SerializeToString())
    expected = jax.jit(jax.vmap(function))(*inputs.values())
    for index, pair in enumerate(zip(session.run(None, inputs), expected, strict=True)):
        tolerance = 1e-5 * (pair[0].dtype.kind == "f")
        np.testing.assert_allclose(
            *pair, tolerance, tolerance, err_msg=f"result {index}", strict=True
        )
