"""Torch's ATen operators in JAX, under their names and with their signatures.

The tracer has torch take every other operator apart into these. Stored policies name them, so an
entry may gain arguments but never change its meaning.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# A GPU would otherwise multiply in 10 bits of precision.
EXACT = lax.Precision.HIGHEST

# On the CPU, small filters learn up to four times faster as a matrix product than in XLA's own.
_MOST_PATCH_CELLS = 25

Sizes = int | Sequence[int]
# The hidden and the cell state of an LSTM, each `[layers, sequences, size]`.
LSTMState = tuple[Array, Array]


class Indexed(NamedTuple):
    """The result of a lookup, and whether torch would have taken all its indices."""

    value: Array
    valid: Array


class Chance(NamedTuple):
    """What a random operation draws from. While `off`, every draw is 1, so torch can match it."""

    key: Array
    off: Array | bool = False


class Sequences(NamedTuple):
    """How a batch unrolls in time. Its rows are ordered by step, then by sequence."""

    first: Any  # an `LSTMState`, or one for each LSTM
    keep: Array | np.ndarray  # [steps, sequences]: 0 where the arriving state is dropped
    # A minibatch may start in mid-episode. There `splice` is 1, and the state is `spliced`.
    splice: Array | np.ndarray | None = None
    spliced: Any = None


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


@jax.custom_vjp
def _product(input: Array, weight: Array) -> Array:
    return linear(input, weight)


def _product_gradients(given: tuple[Array, Array], pull: Array) -> tuple[Array, Array]:
    """On the CPU, a weight's gradient is up to eight times faster with its shorter side first."""
    input, weight = given
    rows, pulls = (one.reshape(-1, one.shape[-1]) for one in (input, pull))
    if weight.shape[1] < weight.shape[0]:
        # XLA would otherwise fold the transposition back into the product.
        gradient = lax.optimization_barrier(jnp.matmul(rows.T, pulls, precision=EXACT)).T
    else:
        gradient = jnp.matmul(pulls.T, rows, precision=EXACT)
    return jnp.matmul(pull, weight, precision=EXACT), gradient


_product.defvjp(lambda *given: (linear(*given), given), _product_gradients)


def learning_linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    """`linear`, for a network whose gradient will be taken."""
    product = _product(input, weight) if weight.ndim == 2 else linear(input, weight)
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


def _convolve_transposed(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Array:
    """A convolution with mirrored filters, over the input with gaps between its cells."""
    axes = weight.ndim - 2
    sizes = (_per_axis(one, axes) for one in (stride, padding, output_padding, dilation))
    edges = [
        ((size - 1) * gap - cut, (size - 1) * gap - cut + more, step - 1)
        for size, step, cut, more, gap in zip(weight.shape[2:], *sizes, strict=True)
    ]
    spread = lax.pad(input, jnp.zeros((), input.dtype), [(0, 0, 0)] * 2 + edges)
    by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    filters = jnp.flip(by_group.reshape(-1, *by_group.shape[2:]), tuple(range(2, weight.ndim)))
    return convolve(spread, filters, bias, 1, 0, dilation, groups)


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
) -> Array:
    if np.any(np.not_equal(dilation, 1)) or ceil_mode:
        raise NotImplementedError("pooling with dilation or ceil_mode")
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


def _adaptive_pool(reduce: Callable[..., Array], input: Array, output_size: Sizes) -> Array:
    # The last axis first, so that of equal maxima the one that torch takes gets the gradient.
    for axis, count in reversed([*enumerate(_per_axis(output_size, input.ndim - 2), 2)]):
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
    cudnn: bool = True,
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
    cudnn: bool = True,
) -> Array:
    groups = _standardized(input.reshape(len(input), num_groups, -1), [2], eps)
    return _affine_by_channel(groups.reshape(input.shape), weight, bias)


def _instance_norm(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn: bool = True,
) -> Array:
    if running_mean is not None:
        raise NotImplementedError("instance normalization with running statistics")
    return _group_norm(input, input.shape[1], weight, bias, eps)


def _batch_norm(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool = True,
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


def _lstm(
    input: Array, sequences: Sequences, layers: Sequence[Sequence[Array]]
) -> tuple[Array, Array, Array]:
    """The outputs for rows that unroll as `sequences` says, and the last hidden and cell state."""
    lasts = []
    for layer, weights in enumerate(layers):
        first, spliced = jax.tree.map(
            operator.itemgetter(layer), (sequences.first, sequences.spliced)
        )
        step = functools.partial(_lstm_step, weights, spliced)
        steps = input.reshape(*sequences.keep.shape, -1), sequences.keep, sequences.splice
        if len(sequences.keep) == 1:
            last, input = step(_lstm_cell, first, jax.tree.map(operator.itemgetter(0), steps))
        else:
            # Computing the activations again is faster than storing them for every step.
            activate = jax.checkpoint(_lstm_cell, prevent_cse=False)
            last, input = lax.scan(functools.partial(step, activate), first, steps)
        input = input.reshape(-1, input.shape[-1])
        lasts.append(last)
    hidden, cell = map(jnp.stack, zip(*lasts, strict=True))
    return input, hidden, cell


def _lstm_step(
    weights: Sequence[Array],
    spliced: LSTMState,
    activate: Callable[[Array, Array], LSTMState],
    state: LSTMState,
    at: tuple[Array, Array, Array | None],
) -> tuple[LSTMState, Array]:
    (entry, recurrent, bias, second_bias), (input, keep, splice) = weights, at
    hidden, cell = (keep[:, None] * part for part in state)
    if splice is not None:
        hidden, cell = hidden + splice[:, None] * spliced[0], cell + splice[:, None] * spliced[1]
    # The input's product could leave the loop, but its result would not stay in the cache.
    state = activate(linear(input, entry, bias + second_bias) + linear(hidden, recurrent), cell)
    return state, state[0]


def _lstm_cell(gates: Array, cell: Array) -> LSTMState:
    enter, forget, new, leave = jnp.split(gates, 4, axis=-1)
    cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(enter) * tanh(new)
    return jax.nn.sigmoid(leave) * tanh(cell), cell


def _dropout(input: Array, p: float, whole_channels: bool, chance: Chance) -> Array:
    shape = input.shape[:2] + (1,) * (input.ndim - 2) if whole_channels else input.shape
    kept = jax.random.bernoulli(chance.key, 1 - p, shape) | chance.off
    return jnp.where(kept, input / (1 - p), 0)


def _noise(draw: Callable[..., Array], shape: Sequence[int], chance: Chance) -> Array:
    return jnp.where(chance.off, 1, draw(chance.key, shape, jnp.float32))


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


def _div(input: Array, other: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return input // other
    return jnp.trunc(input / other) if rounding_mode else input / other


def _scaled(value: Array, alpha: float) -> Array:
    return value if alpha == 1 else alpha * value


def _abs(input: Array) -> Array:
    return input * jnp.sign(input)  # at 0, torch's gradient is 0 and that of `jnp.abs` 1


def _root(input: Array, degree: float) -> Array:
    """With the gradient that torch gives a norm or a deviation of 0, which is 0."""
    return jnp.where(input == 0, 0, jnp.where(input == 0, 1, input) ** (1 / degree))


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def reduced(input: Array, dim: Sizes | None = None, keepdim: bool = False) -> Array:
        return reduce(input, None if dim == () else dim, keepdims=keepdim)

    return reduced


def _variance(
    input: Array, dim: Sizes | None = None, correction: int = 1, keepdim: bool = False
) -> Array:
    return _reduction(functools.partial(jnp.var, ddof=correction))(input, dim, keepdim)


def _norm(input: Array, ord: float = 2, dim: Sizes | None = None, keepdim: bool = False) -> Array:
    if ord == math.inf:
        return _reduction(jnp.max)(_abs(input), dim, keepdim)
    return _root(_reduction(jnp.sum)(_abs(input) ** ord, dim, keepdim), ord)


def _extreme(
    find: Callable[..., Array], input: Array, dim: int, keepdim: bool = False
) -> tuple[Array, Array]:
    """The values and their places. Of equal values, the first gets the gradient."""
    places = find(input, dim, keepdims=True)
    values = jnp.take_along_axis(input, places, dim, mode="promise_in_bounds")
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


def _top_k(
    input: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    if not sorted:
        raise NotImplementedError("topk with sorted=False")
    places = lax.top_k(jnp.moveaxis(input if largest else -input, dim, -1), k)[1]
    places = jnp.moveaxis(places, -1, dim)
    return jnp.take_along_axis(input, places, dim, mode="promise_in_bounds"), places


def _first_max(input: Array, axis: int) -> Array:
    return _extreme(jnp.argmax, input, axis)[0]


def _safe_softmax(input: Array, dim: int, dtype: None = None) -> Array:
    """Attention's softmax, which gives 0 where everything is masked."""
    blind = jnp.isneginf(input).all(dim, keepdims=True)
    return jnp.where(blind, 0, jax.nn.softmax(jnp.where(blind, 0, input), dim))


def _within(index: Array, size: int, lowest: int = 0) -> Array:
    return ((lowest <= index) & (index < size)).all()


def _embedding(
    weight: Array, index: Array, padding_idx: int = -1, by_frequency: bool = False
) -> Indexed:
    if by_frequency:
        raise NotImplementedError("an embedding with scale_grad_by_freq")
    rows = jnp.asarray(weight)[index]
    if padding_idx >= 0:
        rows = jnp.where((index == padding_idx)[..., None], lax.stop_gradient(rows), rows)
    return Indexed(rows, _within(index, len(weight)))


def _one_hot(index: Array, num_classes: int) -> Indexed:
    return Indexed(jax.nn.one_hot(index, num_classes, dtype=jnp.int32), _within(index, num_classes))


def _places(input: Array, indices: Sequence[Array | None]) -> tuple[tuple[Any, ...], Array]:
    """ATen's list of indices as one that JAX takes, and whether they are all valid."""
    pairs = zip(indices, input.shape, strict=False)
    valid = [_within(index, size, -size) for index, size in pairs if index is not None]
    return tuple(slice(None) if one is None else one for one in indices), jnp.stack(valid).all()


def _index(input: Array, indices: Sequence[Array | None]) -> Indexed:
    places, valid = _places(input, indices)
    return Indexed(jnp.asarray(input)[places], valid)


def _index_put(
    input: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Indexed | Array:
    mask = indices[0]
    if mask is not None and mask.dtype == bool and len(indices) == 1 and not jnp.ndim(values):
        mask = mask.reshape(mask.shape + (1,) * (input.ndim - mask.ndim))
        return jnp.where(mask, input + values if accumulate else values, input)
    places, valid = _places(input, indices)
    target = jnp.asarray(input).at[places]
    return Indexed(target.add(values) if accumulate else target.set(values), valid)


def _along(input: Array, dim: int, index: Array) -> tuple[tuple[Any, ...], Array]:
    """The places that `gather` reads and `scatter` writes, and whether they are all valid."""
    places: list[Any] = list(np.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places), _within(index, input.shape[dim])


def _gather(input: Array, dim: int, index: Array) -> Indexed:
    places, valid = _along(input, dim, index)
    return Indexed(jnp.asarray(input)[places], valid)


def _scatter(method: str, input: Array, dim: int, index: Array, source: Array) -> Indexed:
    places, valid = _along(input, dim, index)
    if jnp.ndim(source):
        source = source[tuple(map(slice, index.shape))]
    return Indexed(getattr(jnp.asarray(input).at[places], method)(source), valid)


def _getitem(input: Array, *parts: Any) -> Array:
    """`input[parts]`, where a slice is its three numbers and "..." is an ellipsis."""
    decoded = (slice(*p) if isinstance(p, tuple) else ... if p == "..." else p for p in parts)
    return input[tuple(decoded)]


def _along_axis(input: Array, dim: int, part: object) -> Array:
    return input[(*[slice(None)] * (dim % input.ndim), part)]


def _split(input: Array, sizes: Sizes, dim: int = 0) -> list[Array]:
    ends = (
        range(sizes, input.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1]
    )
    return jnp.split(input, list(ends), dim)


def _overwritten(old: Array, old_layout: Sequence[Any], new: Array, layout: Sequence[Any]) -> Array:
    """`old` after `new` was written to memory that they share. A layout is strides and offset."""

    def addresses(shape: Sequence[int], strides: Sequence[int], offset: int) -> np.ndarray:
        steps = map(operator.mul, np.indices(shape, sparse=True), strides)
        return np.broadcast_to(offset + sum(steps), shape)

    own, written = addresses(old.shape, *old_layout), addresses(new.shape, *layout).ravel()
    sources = np.full(max(own.max(), written.max()) + 1, -1, np.int32)
    sources[written] = np.arange(written.size)
    return jnp.where(sources[own] < 0, old, jnp.ravel(new)[sources[own]])


# These take a `Chance` as their last argument.
RANDOM_OPERATIONS: dict[str, Callable[..., Array]] = {
    "dropout": _dropout,
    "rand": functools.partial(_noise, jax.random.uniform),
    "randn": functools.partial(_noise, jax.random.normal),
}

_AS_IN_NUMPY = (
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "square", "reciprocal"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "atanh"),
    *("sign", "floor", "ceil", "trunc", "round", "remainder", "fmod", "floor_divide"),
    *("maximum", "minimum", "where", "isnan", "isinf", "flip", "tril", "triu"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"),
)

OPERATIONS: dict[str, Callable[..., Any]] = {
    **RANDOM_OPERATIONS,
    # Activations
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
    "log_sigmoid": jax.nn.log_sigmoid,
    "tanh": tanh,
    "softmax": lambda input, dim, dtype=None: jax.nn.softmax(input, dim),
    "log_softmax": lambda input, dim, dtype=None: jax.nn.log_softmax(input, dim),
    "_safe_softmax": _safe_softmax,
    # Layers
    "linear": linear,
    "embedding": _embedding,
    "unrolled_lstm": _lstm,
    **{f"conv{n}d": convolve for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": _convolve_transposed for n in (1, 2, 3)},
    **{f"max_pool{n}d": _max_pool for n in (1, 2, 3)},
    **{f"avg_pool{n}d": _avg_pool for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": functools.partial(_adaptive_pool, jnp.mean) for n in (1, 2, 3)},
    **{f"adaptive_max_pool{n}d": functools.partial(_adaptive_pool, _first_max) for n in (1, 2, 3)},
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    # Arithmetic
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY},
    **{name: getattr(operator, name) for name in ("mul", "neg", "pow")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: functools.partial(jnp.matmul, precision=EXACT) for name in ("matmul", "mm", "bmm")},
    "einsum": lambda equation, tensors, path=None: jnp.einsum(equation, *tensors, precision=EXACT),
    "add": lambda input, other, alpha=1: input + _scaled(other, alpha),
    "sub": lambda input, other, alpha=1: input - _scaled(other, alpha),
    "rsub": lambda input, other, alpha=1: other - _scaled(input, alpha),
    "div": _div,
    "abs": _abs,
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "masked_fill": lambda input, mask, value: jnp.where(mask, value, input),
    "detach": lax.stop_gradient,
    # Reductions
    **{name: _reduction(getattr(jnp, name)) for name in ("sum", "mean", "prod", "any", "all")},
    **{name: _reduction(getattr(jnp, name)) for name in ("amax", "amin", "argmax", "argmin")},
    "logsumexp": _reduction(jax.nn.logsumexp),
    "max": functools.partial(_extreme, jnp.argmax),
    "min": functools.partial(_extreme, jnp.argmin),
    "topk": _top_k,
    "var": _variance,
    "std": lambda *arguments, **options: _root(_variance(*arguments, **options), 2),
    "linalg_vector_norm": _norm,
    "cumsum": jnp.cumsum,
    # Lookups
    "one_hot": _one_hot,
    "index": _index,
    "index_put": _index_put,
    "index_select": lambda input, dim, index: Indexed(
        jnp.take(input, index, dim), _within(index, input.shape[dim])
    ),
    "gather": _gather,
    "scatter": functools.partial(_scatter, "set"),
    "scatter_add": functools.partial(_scatter, "add"),
    # Shapes and types
    "reshape": jnp.reshape,
    "expand": jnp.broadcast_to,
    "repeat": jnp.tile,
    "astype": jnp.astype,
    "getitem": _getitem,
    "select": _along_axis,
    "slice": lambda input, dim=0, start=None, end=None, step=1: _along_axis(
        input, dim, slice(start, end, step)
    ),
    "permute": jnp.transpose,
    "transpose": jnp.swapaxes,
    "t": jnp.transpose,
    "movedim": jnp.moveaxis,
    "cat": lambda tensors, dim=0: jnp.concatenate([t for t in tensors if t.size], dim),
    "stack": lambda tensors, dim=0: jnp.stack(tensors, dim),
    "split": _split,
    "split_with_sizes": _split,
    "chunk": lambda input, chunks, dim=0: _split(input, -(-input.shape[dim] // chunks), dim),
    "unbind": lambda input, dim=0: jnp.unstack(input, axis=dim),
    "pad": _pad,
    "overwritten": _overwritten,
}
