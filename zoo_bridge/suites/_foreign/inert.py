"""A key for code that multiplies all its random numbers by zero."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import define_prng_impl

_INERT = define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: jnp.zeros(1, jnp.uint32),
    split=lambda key, shape: jnp.zeros((*shape, 1), jnp.uint32),
    random_bits=lambda key, width, shape: jnp.full(shape, 2 ** (width - 1), f"uint{width}"),
    fold_in=lambda key, data: key,
    name="inert",
    tag="inert",
)


def inert_key() -> Array:
    """All its draws are the median, a constant, so the compiler has nothing to generate."""
    return jax.random.key(0, impl=_INERT)  # type: ignore[arg-type]
