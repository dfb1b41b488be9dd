"""Which devices hold which copies."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from numbers import Real

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from zoo_bridge._compat import inline_device, serial_device, sharding_of
from zoo_bridge.core import PyTree
from zoo_bridge.core.batching import DEVICE_AXIS
from zoo_bridge.core.errors import InvalidArgumentError, whole_number
from zoo_bridge.core.memory import available_devices

Devices = int | Sequence[jax.Device] | None


@dataclasses.dataclass(frozen=True)
class Placement:
    """Equal runs of copies, one on each device."""

    devices: tuple[jax.Device, ...]
    handed_out: bool = False  # the caller gets device arrays, which must be on these very devices
    serial: bool = False  # a call keeps to its caller's thread

    @classmethod
    def of(cls, copies: int, devices: Devices = None, handed_out: bool = False) -> "Placement":
        """The `devices` asked for; by default one, since the others may be another program's."""
        available = available_devices()
        if devices is None:
            return cls((available[0],), handed_out)
        is_count = isinstance(devices, Real) and not isinstance(devices, bool)
        if is_count and devices in range(1, len(available) + 1):
            devices = available[: whole_number("devices", devices)]
        known = isinstance(devices, Sequence) and all(isinstance(d, jax.Device) for d in devices)
        if not known or not 0 < len(devices) == len(set(devices)):  # type: ignore[arg-type]
            raise InvalidArgumentError(
                f"devices must be a count up to {len(available)} or a list of distinct devices "
                f"from {available}, not {devices!r}."
            )
        chosen = tuple(devices)  # type: ignore[arg-type]
        if copies % len(chosen):
            raise InvalidArgumentError(
                f"{copies} sub-environments do not divide among {len(chosen)} devices. "
                f"Make num_envs a multiple of {len(chosen)}."
            )
        return cls(chosen, handed_out)

    @classmethod
    def up_to(cls, copies: int, most: int, handed_out: bool) -> "Placement":
        available = available_devices()[:most]
        count = max(count for count in range(1, len(available) + 1) if copies % count == 0)
        return cls(tuple(available[:count]), handed_out)

    @property
    def sharded(self) -> bool:
        return len(self.devices) > 1

    @functools.cached_property
    def on_one_thread(self) -> "Placement":
        return dataclasses.replace(self, serial=True)

    @functools.cached_property
    def split(self) -> Sharding:
        """For an array with a leading axis of copies or slots."""
        return self._sharding(PartitionSpec(DEVICE_AXIS))

    @functools.cached_property
    def shared(self) -> Sharding:
        """For what every copy reads."""
        return self._sharding(PartitionSpec())

    def on_each(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """`function(shared, per_copy)`, run by each device on its own copies.

        Left to the compiler, the sorts and gathers of a step would move copies between devices.
        """
        if not self.sharded:
            return function
        split = PartitionSpec(DEVICE_AXIS)
        specs = PartitionSpec(), split
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=specs, out_specs=split, check_vma=False
        )

    @functools.cached_property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (DEVICE_AXIS,))

    def _sharding(self, spec: PartitionSpec) -> Sharding:
        if self.sharded:
            return NamedSharding(self._mesh, spec)
        (device,) = self.devices
        if device.platform == "cpu" and not self.handed_out:
            device = (serial_device() if self.serial else inline_device()) or device
        return sharding_of(device)
