"""Every name of JAX, jaxlib and XLA that comes with no promise of stability, with its fallback.

No other module may import them, which `make lint` checks. If the installed JAX lacks a name,
importing this module warns once, and games run untuned. An XLA option that the installed release
does not know is left out silently, since they differ between the supported releases.
"""

import functools
import os
import pkgutil
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding

T = TypeVar("T")

MISSING: list[str] = []


class _Absent:
    """Stands for a missing class. Nothing is an instance of it."""


def _find(name: str, fallback: object = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        MISSING.append(name)
        return fallback


if TYPE_CHECKING:
    from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
    from jax.ref import AbstractRef
else:
    AbstractRef = _find("jax.ref:AbstractRef", _Absent)
    ClosedJaxpr = _find("jax.extend.core:ClosedJaxpr", _Absent)
    Jaxpr = _find("jax.extend.core:Jaxpr", _Absent)
    JaxprEqn = _find("jax.extend.core:JaxprEqn", _Absent)
    Literal = _find("jax.extend.core:Literal", _Absent)
    Var = _find("jax.extend.core:Var", _Absent)

# These four have no substitute. Call them only if nothing is `MISSING`.
dce_jaxpr = _find("jax.interpreters.partial_eval:dce_jaxpr")
jaxpr_as_fun = _find("jax.extend.core:jaxpr_as_fun")
jaxprs_in_params = _find("jax.extend.core:jaxprs_in_params")
_set_xla_metadata = _find("jax.experimental.xla_metadata:set_xla_metadata")

_Tracer = _find("jax.core:Tracer")
_checkify = _find("jax.experimental.checkify:checkify")
_nan_checks = _find("jax.experimental.checkify:nan_checks")
_define_prng_impl = _find("jax.extend.random:define_prng_impl")
_jaxlib = _find("jaxlib.version:__version_info__", ())
_make_cpu_client = _find("jaxlib.xla_client:make_cpu_client")
_BACKENDS = "jax._src.xla_bridge:_backends"  # JAX rebinds it, so `has_started` looks it up again
_find(_BACKENDS)

if MISSING:
    warnings.warn(
        f"zoo_bridge could not tune its games, because JAX {jax.__version__} lacks "
        f"{', '.join(MISSING)}. They run slower, with the same results. Reinstall zoo_bridge to "
        "get a JAX that it supports.",
        stacklevel=2,
    )

CompilerOptions = Mapping[str, bool | int | str]

# XLA's library fusions cost more than they gain on arrays with tiny trailing axes.
NO_LIBRARY_FUSIONS: CompilerOptions = {"xla_cpu_experimental_ynn_fusion_type": ""}
# They do pay on large matrix products, most of all inside a loop.
LIBRARY_PRODUCTS: CompilerOptions = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}
# Handing a small array to another thread takes longer than working on it.
ONE_THREAD: CompilerOptions = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
# A kernel runs on one thread. Before jaxlib 0.12.1 it also needs XLA's older code generator, which
# 0.11.2 and 0.12.0 no longer offer: there a marked call fails on a scatter, so none is marked.
ONE_KERNEL: CompilerOptions = (
    ONE_THREAD if _jaxlib >= (0, 12, 1) else {"xla_cpu_use_fusion_emitters": False, **ONE_THREAD}
)
WIDE_VECTORS: CompilerOptions = {"xla_cpu_prefer_vector_width": 512}  # where the CPU has them
QUICK_COMPILE: CompilerOptions = {"xla_backend_optimization_level": 0}


def known_options(options: CompilerOptions) -> dict[str, bool | int | str]:
    """Those of the compiler `options` that the installed XLA accepts."""
    return {name: value for name, value in options.items() if _is_known(name, value)}


@functools.cache
def _is_known(name: str, value: bool | int | str) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def can_compile_one_kernel() -> bool:
    """Whether `mark_as_one_kernel` works, in a function that is compiled with `ONE_KERNEL`."""
    # This flag turns constants into arguments, and XLA aborts on a kernel with an unread one.
    hoisting = getattr(jax.config, "jax_use_simplified_jaxpr_constants", False)
    return not MISSING and not hoisting and known_options(ONE_KERNEL) == ONE_KERNEL


def mark_as_one_kernel(result: Array) -> Array:
    """Asks XLA to compile the call that gave `result` whole, as it does its own small loops."""
    return _set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")


def expanded_closed_jaxpr(traced: jax.stages.Traced) -> ClosedJaxpr:
    """A trace as XLA will get it. JAX 0.12 traces some functions as one opaque operation."""
    return getattr(traced, "lojax", traced).jaxpr


def is_tracer(value: object) -> bool:
    """Whether `value` is an array that JAX is tracing, and so has no numbers yet."""
    if _Tracer is None:
        return isinstance(value, Array) and not hasattr(value, "sharding")
    return isinstance(value, _Tracer)


def has_started() -> bool:
    """Whether JAX has started its threads. This takes no lock, so a forked child may ask."""
    return _BACKENDS not in MISSING and bool(pkgutil.resolve_name(_BACKENDS))


def used_inputs(function: Callable[[T], object], inputs: T) -> list[bool]:
    """For each leaf of the pytree `inputs`, whether `function(inputs)` is computed from it."""
    if dce_jaxpr is None:  # the compiler drops unused arguments too, but takes longer
        (kept,), _ = jax.jit(function).lower(inputs).compile().input_shardings
        return jax.tree.leaves(jax.tree.map(lambda _, sharding: sharding is not None, inputs, kept))
    jaxpr = jax.make_jaxpr(function)(inputs).jaxpr
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]


def computes_nan(function: Callable[..., object], *arguments: object) -> bool:
    """Whether any operation of `function(*arguments)` gives NaN. False where JAX cannot tell."""
    try:
        error, _ = jax.jit(_checkify(function, _nan_checks))(*arguments)
    except Exception:  # checkify is missing, or cannot follow this program
        return False
    return error.get() is not None


_INERT = _define_prng_impl and _define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: jnp.zeros(1, jnp.uint32),
    split=lambda key, shape: jnp.zeros((*shape, 1), jnp.uint32),
    random_bits=lambda key, width, shape: jnp.full(shape, 2 ** (width - 1), f"uint{width}"),
    fold_in=lambda key, data: key,
    name="inert",
    tag="inert",
)


def inert_key() -> Array:
    """A key for code that multiplies all its random numbers by zero.

    Every draw is the median, a constant, so the compiler has nothing to generate. The fallback is
    an ordinary key.
    """
    return jax.random.key(0, impl=_INERT)


def sharding_of(device: jax.Device) -> Sharding:
    """The sharding that puts a whole array on `device`. JAX's releases construct it differently."""
    return jax.device_put(np.int32(0), device).sharding


@functools.cache
def serial_device() -> jax.Device | None:
    """As `inline_device`, but a call hands no work to other threads, which slow a small one.

    XLA spreads each matrix product over its client's threads, whatever the compiler's options, and
    reads their number from a variable when the client is made.
    """
    jax.local_devices()  # so that JAX's own client does not read it
    before, os.environ["PJRT_NPROC"] = os.environ.get("PJRT_NPROC"), "1"
    try:
        return inline_device.__wrapped__()
    finally:
        del os.environ["PJRT_NPROC"]
        os.environ.update({} if before is None else {"PJRT_NPROC": before})


@functools.cache
def inline_device() -> jax.Device | None:
    """A CPU device that runs each call on the caller's thread, or None if jaxlib offers none.

    JAX hands a call to a worker thread and wakes the caller when it is done. A step waits for its
    result anyway, and for a small batch the two hand-overs take longer than the game. The setting
    that turns them off is global and the user's to choose, so steps get a CPU client of their own.
    """
    try:
        (device,) = _make_cpu_client(asynchronous=False, num_devices=1).devices()
        there = sharding_of(device)
        with jax.transfer_guard("allow"):
            one = jax.device_put(jax.device_put(np.int32(1)), there)
            two = jax.jit(lambda left, right: left + right, out_shardings=there)(one, np.int32(1))
            works = two.devices() == {device} and jax.device_put(two, jax.local_devices()[0]) == 2
        return device if works else None
    except Exception:
        return None
