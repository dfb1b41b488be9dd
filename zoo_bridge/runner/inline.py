"""A CPU device that runs each call on the caller's own thread.

JAX hands a call to a worker thread and wakes the caller when it is done. A step waits for its
result anyway, and for a small batch the two hand-overs take longer than the game. The setting
that turns them off is global and the user's to choose, so steps get a CPU client of their own.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding


def sharding_of(device: Any) -> Sharding:
    """All on one device. JAX's releases differ in how they construct that."""
    return jax.device_put(np.int32(0), device).sharding


@functools.cache
def inline_device() -> Any:
    """The device, or None where this JAX cannot make or use one: jaxlib does not promise it."""
    try:
        from jaxlib.xla_client import make_cpu_client

        client: Any = make_cpu_client(asynchronous=False, num_devices=1)
        (device,) = client.devices()
        there = sharding_of(device)
        with jax.transfer_guard("allow"):
            one = jax.device_put(jax.device_put(np.int32(1)), there)
            two = jax.jit(lambda left, right: left + right, out_shardings=there)(one, np.int32(1))
            works = two.devices() == {device} and jax.device_put(two, jax.local_devices()[0]) == 2
        return device if works else None
    except Exception:
        return None
