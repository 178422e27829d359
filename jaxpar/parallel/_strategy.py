"""The devices, and the three ways to run one function on them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpar._errors import InputError, check_choice, check_count
from jaxpar._trees import PyTree
from jaxpar.parallel._collectives import Axis
from jaxpar.parallel._layout import Layout

STRATEGIES = ("sharded", "pmap", "fsdp")
_AXIS = "jaxpar_devices"


def choose_devices(wanted: int | Sequence[Any] | None) -> list[Any]:
    """The devices to use, grouped by process so that each host's slots are contiguous."""
    processes = jax.process_count()
    if isinstance(wanted, Sequence | np.ndarray):
        devices = list(wanted)
        if not devices or not all(isinstance(d, jax.Device) for d in devices) or len(set(devices)) < len(devices):
            raise InputError(f"devices must be a count or a list of distinct JAX devices, not {wanted!r}.")
    else:
        check_count("devices", wanted, optional=True)
        devices = jax.devices() if wanted is None else _first_devices(wanted, processes)
    if len({device.process_index for device in devices}) < processes:
        raise InputError(f"All {processes} processes need a device, but devices is {wanted!r}. Leave it out.")
    return sorted(devices, key=lambda device: device.process_index)


def _first_devices(count: int, processes: int) -> list[Any]:
    present = jax.devices()
    if count > len(present):
        raise InputError(
            f"{count} devices were asked for, but JAX has only {len(present)} ({present[0].platform}). Ask for fewer, "
            f"or emulate CPU devices with jaxpar.init(cpu_devices={-(-count // processes)}) before making any array."
        )
    if count == len(present):
        return present
    by_process = [[device for device in present if device.process_index == p] for p in range(processes)]
    chosen = [device for own in by_process for device in own[: count // processes]]
    if len(chosen) != count:
        raise InputError(f"{count} devices can't be shared equally by {processes} processes. Leave devices out.")
    return chosen


class Strategy:
    """Places arrays on the devices and runs functions over the split batch."""

    def __init__(self, name: str, devices: int | Sequence[Any] | None, batch_size: int, microbatches: int) -> None:
        check_choice("strategy", name, STRATEGIES)
        self.name = name
        self.devices = choose_devices(devices)
        self.on_cpu = self.devices[0].platform == "cpu"
        self.layout = Layout(batch_size, microbatches, len(self.devices))
        self.mesh = Mesh(np.array(self.devices), (_AXIS,))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.by_rows = NamedSharding(self.mesh, PartitionSpec(_AXIS))
        self.axis = Axis(name=_AXIS) if name == "pmap" else Axis(replicated=self.replicated)
        own = [place for place, device in enumerate(self.devices) if device.process_index == jax.process_index()]
        self.host_devices = range(own[0], own[-1] + 1)
        self._layouts = {batch_size: self.layout}
        self._replicate = jax.jit(lambda array: array, out_shardings=self.replicated)

    def layout_for(self, padded_rows: int) -> Layout:
        """The layout of a step that its sampler pads to fewer rows than `batch_size`, or to just as many."""
        return self._layouts.get(padded_rows) or self._layouts.setdefault(
            padded_rows, Layout(padded_rows, self.layout.microbatches, len(self.devices))
        )

    def weight_sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """Under "fsdp", splits the longest axis that divides by the device count. Otherwise replicates."""
        count = len(self.devices)
        axes = [axis for axis, size in enumerate(shape) if size and size % count == 0]
        if self.name != "fsdp" or count == 1 or not axes:
            return self.replicated
        longest = max(axes, key=lambda axis: shape[axis])
        return NamedSharding(self.mesh, PartitionSpec(*[None] * longest, _AXIS))

    def whole(self, weights: PyTree) -> PyTree:
        """In traced code, gathers split weights. Left to itself, XLA may gather the activations instead."""
        return jax.lax.with_sharding_constraint(weights, self.replicated) if self.name == "fsdp" else weights

    def over_batch(self, fn: Callable[[PyTree, PyTree], PyTree], *, per_row: bool = False) -> Callable[..., PyTree]:
        """Runs `fn(shared, batch)`, whose result is the same on all devices or, if `per_row`, split like the batch."""
        if self.name != "pmap":
            return fn
        # Without check_vma, gradients stay per-device until we sum them, and users' loops need no `pcast`.
        return jax.shard_map(
            fn,
            mesh=self.mesh,
            in_specs=(self.replicated.spec, self.by_rows.spec),
            out_specs=self.by_rows.spec if per_row else self.replicated.spec,
            check_vma=False,
        )

    def place_rows(self, host_rows: PyTree) -> PyTree:
        """Makes global arrays from this host's slots."""

        def place_one(rows: np.ndarray) -> jax.Array:
            share = len(rows) // len(self.host_devices)

            def device_rows(index: Any) -> np.ndarray:
                start = (index[0].start or 0) - self.host_devices.start * share
                return rows[start : start + share]

            # Half the cost of `jax.device_put`, which matters when a step takes a millisecond.
            return jax.make_array_from_callback((share * len(self.devices), *rows.shape[1:]), self.by_rows, device_rows)

        return jax.tree.map(place_one, host_rows)

    def to_host(self, array: jax.Array) -> np.ndarray:
        """A NumPy copy. For an array split over hosts this is a collective, which every host must call."""
        if not (array.is_fully_addressable or array.is_fully_replicated):
            array = self._replicate(array)
        return np.array(array if array.is_fully_addressable else array.addressable_data(0))


def place(value: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Puts a value that every host holds onto the devices, in buffers of its own that a step may donate."""
    return jax.make_array_from_callback(value.shape, sharding, lambda index: np.array(value[index]))
