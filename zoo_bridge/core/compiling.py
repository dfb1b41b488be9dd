"""`jax.jit` with the compiler settings that suit small simulations."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# XLA's library fusions cost more than they gain on arrays with tiny trailing axes.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}


@functools.cache
def compiler_options() -> dict[str, Any]:
    """Those of our settings that the installed XLA knows: they are experimental and may go."""
    if jax.default_backend() != "cpu":
        return {}
    known = {}
    for name, value in _CPU_OPTIONS.items():
        try:
            jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
        except jax.errors.JaxRuntimeError:
            continue
        known[name] = value
    return known


def tuned_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` with those settings, which apply to this function alone."""
    return jax.jit(function, compiler_options=compiler_options(), **options)
