"""JAX's threads do not survive a fork, so a forked child would wait for them forever."""

from zoo_bridge import _process
from zoo_bridge.core.errors import UnsupportedError


def require_own_jax() -> None:
    """Refuse to run in a process that was forked after JAX had started."""
    if _process.forked_after_jax:
        raise UnsupportedError(
            "This process was forked after JAX had started, and JAX would hang in it. Run the "
            "copies in one process with zb.to_vector or zb.to_sb3, which is also faster, or start "
            'workers with "spawn": AsyncVectorEnv(context="spawn"), '
            'SubprocVecEnv(start_method="spawn"), or num_cpus=0 in SuperSuit.'
        )
