"""Torch's common functions in JAX, under torch's names and with torch's signatures."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# A GPU would otherwise multiply in 10 bits of precision.
EXACT = lax.Precision.HIGHEST

# On the CPU, small filters learn up to four times faster as a matrix product than in XLA's own.
_MOST_PATCH_CELLS = 25

Sizes = int | Sequence[int]


def _per_axis(sizes: Sizes, axes: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(sizes, axes).tolist())


def _per_channel(vector: Array, like: Array) -> Array:
    return vector.reshape(-1, *[1] * (like.ndim - 2))


@jax.custom_jvp
def tanh(input: Array) -> Array:
    """Near 1, XLA's own is a few places off torch's. That is all of the gradient `1 - tanh²`."""
    small = jnp.exp(-2 * jnp.abs(input))
    far = jnp.copysign(1 - 2 * small / (1 + small), input)
    return jnp.where(jnp.abs(input) < 0.03, input - input**3 / 3, far)


tanh.defjvps(lambda tangent, output, _: tangent * (1 - output * output))


def linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    product = jnp.matmul(input, weight.T, precision=EXACT)
    return product if bias is None else product + bias


def convolve(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    axes = weight.ndim - 2
    strides, gaps = _per_axis(stride, axes), _per_axis(dilation, axes)
    reach = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], gaps, strict=True)]
    if isinstance(padding, str):
        edges = lax.padtype_to_pads(input.shape[2:], reach, strides, padding.upper())
    else:
        edges = [(size, size) for size in _per_axis(padding, axes)]
    if groups == 1 and math.prod(reach) <= _MOST_PATCH_CELLS and jax.default_backend() == "cpu":
        patches = _patches(input, reach, strides, gaps, edges)
        filters = jnp.moveaxis(weight, 1, -1).reshape(len(weight), -1)
        rows = linear(patches.reshape(-1, patches.shape[-1]), filters, bias)
        return jnp.moveaxis(rows.reshape(*patches.shape[:-1], -1), -1, 1)
    output = lax.conv_general_dilated(
        input,
        weight,
        strides,
        edges,
        rhs_dilation=gaps,
        feature_group_count=groups,
        precision=EXACT,
    )
    return output if bias is None else output + _per_channel(bias, output)


def _patches(
    input: Array,
    reach: Sequence[int],
    strides: Sequence[int],
    gaps: Sequence[int],
    edges: Sequence[tuple[int, int]],
) -> Array:
    """`[batch, *positions, values]`: what a filter covers at each position."""
    padded = jnp.pad(jnp.moveaxis(input, 1, -1), [(0, 0), *edges, (0, 0)])
    # The last axis first, so that each round copies longer runs than the one before.
    for axis in reversed(range(len(reach))):
        span = padded.shape[axis + 1] - reach[axis] + 1
        starts = range(0, reach[axis], gaps[axis])
        shifted = [
            lax.slice_in_dim(padded, at, at + span, strides[axis], axis + 1) for at in starts
        ]
        padded = jnp.concatenate(shifted, axis=-1)
    return padded


def _windows(input: Array, size: Sizes, stride: Sizes | None, padding: Sizes) -> tuple[Any, ...]:
    axes = input.ndim - 2
    edges = [(n, n) for n in (0, 0, *_per_axis(padding, axes))]
    return (1, 1, *_per_axis(size, axes)), (1, 1, *_per_axis(stride or size, axes)), edges


def _max_pool(
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Array:
    if np.any(np.not_equal(dilation, 1)) or ceil_mode or return_indices:
        raise NotImplementedError("pooling with dilation, ceil_mode or return_indices")
    windows = _windows(input, kernel_size, stride, padding)
    return lax.reduce_window(input, -np.inf, lax.max, *windows)


def _avg_pool(
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    if ceil_mode or divisor_override:
        raise NotImplementedError("pooling with ceil_mode or divisor_override")
    windows = _windows(input, kernel_size, stride, padding)
    total = lax.reduce_window(input, 0.0, lax.add, *windows)
    if count_include_pad:
        return total / math.prod(windows[0])
    return total / lax.reduce_window(jnp.ones_like(input), 0.0, lax.add, *windows)


def _adaptive_pool(
    reduce: Callable[..., Array], input: Array, output_size: Sizes, return_indices: bool = False
) -> Array:
    for axis, count in enumerate(_per_axis(output_size, input.ndim - 2), 2):
        size = input.shape[axis]
        spans = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        parts = [reduce(lax.slice_in_dim(input, *span, axis=axis), axis) for span in spans]
        input = jnp.stack(parts, axis)
    return input


def _standardized(input: Array, axes: Sequence[int], eps: float) -> Array:
    centred = input - input.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)


def _affine(input: Array, weight: Array | None, bias: Array | None) -> Array:
    scaled = input if weight is None else input * weight
    return scaled if bias is None else scaled + bias


def _affine_by_channel(input: Array, weight: Array | None, bias: Array | None) -> Array:
    return _affine(input, *jax.tree.map(lambda vector: _per_channel(vector, input), (weight, bias)))


def _layer_norm(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    return _affine(_standardized(input, range(-len(normalized_shape), 0), eps), weight, bias)


def _rms_norm(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    eps: float | None = None,
) -> Array:
    power = jnp.square(input).mean(range(-len(normalized_shape), 0), keepdims=True)
    floor = np.finfo(np.float32).eps if eps is None else eps
    return _affine(input * lax.rsqrt(power + floor), weight, None)


def _group_norm(
    input: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    groups = _standardized(input.reshape(len(input), num_groups, -1), [2], eps)
    return _affine_by_channel(groups.reshape(input.shape), weight, bias)


def _instance_norm(
    input: Array,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    if running_mean is not None:
        raise NotImplementedError("instance normalization with running statistics")
    return _group_norm(input, input.shape[1], weight, bias, eps)


def _batch_norm(
    input: Array,
    running_mean: Array,
    running_var: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Array, ...]:
    """The output, and in training the new running moments, which torch writes in place."""
    mean, variance = running_mean, running_var
    moved: tuple[Array, ...] = ()
    if training:
        axes = (0, *range(2, input.ndim))
        mean, variance = input.mean(axes), input.var(axes)
        if running_mean is not None:
            count = input.size // len(mean)
            pairs = (running_mean, mean), (running_var, variance * count / max(count - 1, 1))
            moved = tuple(old + momentum * (new - old) for old, new in pairs)
    scale = lax.rsqrt(variance + eps)
    output = (input - _per_channel(mean, input)) * _per_channel(scale, input)
    return _affine_by_channel(output, weight, bias), *moved


def _dropout(input: Array, p: float, whole_channels: bool, key: Array) -> Array:
    shape = input.shape[:2] + (1,) * (input.ndim - 2) if whole_channels else input.shape
    return jnp.where(jax.random.bernoulli(key, 1 - p, shape), input / (1 - p), 0)


def _pad(
    input: Array, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Array:
    edges = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    edges = [(0, 0)] * (input.ndim - len(edges)) + edges
    if mode == "constant":
        return jnp.pad(input, edges, constant_values=value or 0)
    return jnp.pad(input, edges, {"circular": "wrap", "replicate": "edge"}.get(mode, mode))


def _clamp(input: Array, min: float | None = None, max: float | None = None) -> Array:
    # On a bound, torch passes the whole gradient and `jnp.clip` half of it.
    input = input if min is None else jnp.where(input < min, min, input)
    return input if max is None else jnp.where(input > max, max, input)


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    return lambda input, dim, keepdim=False: reduce(input, dim, keepdims=keepdim)


def _index(input: Array, *parts: Any) -> Array:
    """`input[parts]`, where a slice is its three numbers and "..." is an ellipsis."""
    decoded = (slice(*p) if isinstance(p, tuple) else ... if p == "..." else p for p in parts)
    return input[tuple(decoded)]


def _permute(input: Array, *order: Sizes, dims: Sequence[int] = ()) -> Array:
    return input.transpose(np.ravel(order or dims).tolist())


def _split(input: Array, sizes: Sizes, dim: int = 0) -> list[Array]:
    ends = (
        range(sizes, input.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1]
    )
    return jnp.split(input, list(ends), dim)


def _concatenate(tensors: Sequence[Array], dim: int = 0) -> Array:
    return jnp.concatenate(tensors, dim)


ACTIVATION_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "celu": lambda input, alpha=1.0: jax.nn.celu(input, alpha),
    "elu": lambda input, alpha=1.0: jax.nn.elu(input, alpha),
    "gelu": lambda input, approximate="none": jax.nn.gelu(input, approximate == "tanh"),
    "hardsigmoid": jax.nn.hard_sigmoid,
    "hardswish": jax.nn.hard_swish,
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0: jnp.where(
        input <= min_val, min_val, jnp.where(input >= max_val, max_val, input)
    ),
    "leaky_relu": lambda input, negative_slope=0.01: jnp.where(
        input > 0, input, negative_slope * input
    ),
    "mish": jax.nn.mish,
    "prelu": lambda input, weight: jnp.where(input > 0, input, _per_channel(weight, input) * input),
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "selu": jax.nn.selu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softplus": lambda input, beta=1.0, threshold=20.0: jnp.where(
        beta * input > threshold, input, jax.nn.softplus(beta * input) / beta
    ),
    "softsign": jax.nn.soft_sign,
    "tanh": tanh,
}

OPERATIONS: dict[str, Callable[..., Any]] = {
    **ACTIVATION_FUNCTIONS,
    # Layers
    "linear": linear,
    "embedding": lambda input, weight, padding_idx: jnp.where(
        (input == padding_idx)[..., None], lax.stop_gradient(weight)[input], weight[input]
    ),
    **{f"conv{n}d": convolve for n in (1, 2, 3)},
    **{f"max_pool{n}d": _max_pool for n in (1, 2, 3)},
    **{f"avg_pool{n}d": _avg_pool for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": functools.partial(_adaptive_pool, jnp.mean) for n in (1, 2, 3)},
    **{f"adaptive_max_pool{n}d": functools.partial(_adaptive_pool, jnp.max) for n in (1, 2, 3)},
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "dropout": _dropout,
    # Arithmetic
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(jnp, name) for name in ("exp", "log", "log1p", "sqrt", "square", "where")},
    **{name: getattr(jnp, name) for name in ("sin", "cos", "sign", "maximum", "minimum")},
    **{name: _reduction(getattr(jnp, name)) for name in ("sum", "mean", "amax", "amin")},
    "div": operator.truediv,
    "rsub": lambda input, other: other - input,
    "rdiv": lambda input, other: other / input,
    "matmul": functools.partial(jnp.matmul, precision=EXACT),
    "clamp": _clamp,
    "clip": _clamp,
    "softmax": lambda input, dim: jax.nn.softmax(input, dim),
    "log_softmax": lambda input, dim: jax.nn.log_softmax(input, dim),
    "one_hot": lambda input, num_classes: jax.nn.one_hot(input, num_classes, dtype=jnp.int32),
    "detach": lax.stop_gradient,
    # Shapes and types
    "reshape": jnp.reshape,
    "astype": jnp.astype,
    "getitem": _index,
    "permute": _permute,
    "transpose": lambda input, dim0, dim1: input.swapaxes(dim0, dim1),
    "movedim": jnp.moveaxis,
    "flip": lambda input, dims: jnp.flip(input, dims),
    "cat": _concatenate,
    "concat": _concatenate,
    "stack": lambda tensors, dim=0: jnp.stack(tensors, dim),
    "split": _split,
    "chunk": lambda input, chunks, dim=0: _split(input, -(-input.shape[dim] // chunks), dim),
    "pad": _pad,
}


def lstm_cell(gates: Array, cell: Array) -> tuple[Array, Array]:
    """The next hidden and cell state, from the four gates' inputs in torch's order."""
    enter, forget, new, leave = jnp.split(gates, 4, axis=-1)
    cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(enter) * tanh(new)
    return jax.nn.sigmoid(leave) * tanh(cell), cell
