"""Chooses the devices, puts rows and weights on them, and runs one function on them under each strategy."""

import copy
import dataclasses
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxpar._errors import InputError, check_count, shorten
from jaxpar._host import release_pages
from jaxpar._trees import PyTree
from jaxpar.backend import Tuning, tuning_for
from jaxpar.parallel._collectives import Axis
from jaxpar.parallel._layout import Batch, Layout, Selection

_log = logging.getLogger("jaxpar")

SplitAxis = int | None
SplitShapes = Mapping[tuple[int, ...], int]
"""For the shape of each weight that is split, the axis."""

LARGE = 2**18
"""An array of this many elements is worth a collective of its own, whatever the model."""
_SMALL_SHARE = 1 / 16
Devices = int | Sequence[Any] | None

STRATEGIES = ("sharded", "pmap", "fsdp")
_AXIS, _GROUPS = "jaxpar_devices", "jaxpar_groups"
_ALIGNMENT = 64  # A CPU device takes over a buffer that is aligned so, and copies any other.


@dataclass(frozen=True)
class Slicing:
    """The one rule for where a model's arrays are split: along an axis that the user has chosen, or else by shape.

    Attributes:
        mesh: Arrays are split over its last axis, and replicated over any other.
        smallest: Arrays of fewer elements are replicated, unless the user has chosen an axis for them.
        chosen: By a weight's name, its shape and the axes that the user wants split. With no axis, it stays whole.
    """

    mesh: Mesh | AbstractMesh
    smallest: float
    chosen: Mapping[str, tuple[tuple[int, ...], Sequence[int]]] = field(default_factory=dict)

    @classmethod
    def of(cls, weights: Mapping[str, Any], axes: Mapping[str, Sequence[int]], mesh: Mesh | AbstractMesh) -> "Slicing":
        """Leaves whole the smallest of the weights, up to a sixteenth of the model, but no large one."""
        chosen = {name: (np.shape(weights[name]), each) for name, each in axes.items()}
        counts = Counter(int(np.size(weight)) for weight in weights.values())
        room = _SMALL_SHARE * sum(size * count for size, count in counts.items())
        for size, count in sorted(counts.items()):
            room -= size * count
            if room < 0 or size >= LARGE:
                return cls(mesh, min(size, LARGE), chosen)
        return cls(mesh, LARGE, chosen)

    @property
    def parts(self) -> int:
        return self.mesh.axis_sizes[-1]

    def _allowed(self, shape: tuple[int, ...], name: str) -> Sequence[int]:
        """An optimizer's moment or an average lies like the weight whose name ends its own, if their shapes agree."""
        parts = name.split("/")
        for ending in ("/".join(parts[start:]) for start in range(len(parts))):
            if ending in self.chosen and self.chosen[ending][0] == shape:
                return self.chosen[ending][1]
        return range(len(shape)) if math.prod(shape) >= self.smallest else ()

    def axis(self, shape: tuple[int, ...], name: str = "") -> SplitAxis:
        """The longest allowed axis that divides evenly. The first of three or more comes last: a scan may run on it."""
        even = [axis for axis in self._allowed(shape, name) if self.parts > 1 and shape[axis] % self.parts == 0]
        return max(even, key=lambda axis: (axis > 0 or len(shape) < 3, shape[axis]), default=None)

    def shapes(self, weights: Mapping[str, Any]) -> SplitShapes:
        axes = ((np.shape(weight), self.axis(np.shape(weight), name)) for name, weight in weights.items())
        return {shape: axis for shape, axis in axes if axis is not None}

    def warn_of_uneven(self, weights: Mapping[str, Any]) -> None:
        sizes = {name: np.size(weight) for name, weight in weights.items()}
        large = {name: np.shape(weights[name]) for name, size in sizes.items() if size >= LARGE}
        whole = {
            name: shape
            for name, shape in large.items()
            if self._allowed(shape, name) and self.axis(shape, name) is None
        }
        if self.parts > 1 and sum(sizes[name] for name in whole) > _SMALL_SHARE * sum(sizes.values()):
            fitting = math.gcd(
                self.parts, *(max(math.gcd(size, self.parts) for size in shape) for shape in large.values())
            )
            _log.warning(
                "Each device holds all of %s, since no axis that may be split divides into %d slices. Change those "
                "sizes%s.",
                shorten((f"{name} {shape}" for name, shape in whole.items()), 3),
                self.parts,
                f", or give fsdp_group={fitting}" if fitting > 1 else " or the number of devices",
            )

    def along(self, axis: SplitAxis) -> NamedSharding:
        spec = () if axis is None else (*[None] * axis, self.mesh.axis_names[-1])
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def sharding(self, shape: tuple[int, ...], name: str = "") -> NamedSharding:
        return self.along(self.axis(shape, name))


class Placement:
    """Places arrays on the devices and runs functions over the split batch.

    Attributes:
        axis: The batch axis as the traced code sees it: mapped under "pmap", and that of global arrays otherwise.
        weight_parts: Into how many slices a weight is split.
        gathers_by_layer: Whether split weights are gathered one at a time, where they are used.
        recomputes: Whether the step recomputes activations, which takes a compiler option on some devices.
        host_devices: The places of this process's own among the `devices`.
    """

    def __init__(
        self,
        strategy: str,
        devices: Devices,
        batch_size: int,
        microbatches: int,
        fsdp_group: int | None = None,
        recomputes: bool = False,
    ) -> None:
        if microbatches > batch_size:
            raise InputError(
                f"accumulate={microbatches} can't cut a batch of {batch_size}. batch_size is the whole step's."
            )
        self.strategy, self.recomputes = strategy, recomputes
        self.devices = _chosen(devices)
        self.platform: str = self.devices[0].platform
        self.layout = Layout(int(batch_size), int(microbatches), len(self.devices))
        self.mesh = _mesh(self.devices, strategy, fsdp_group)
        self.weight_parts: int = self.mesh.shape[_AXIS] if strategy == "fsdp" else 1
        self.gathers_by_layer = self.weight_parts > 1
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.by_rows = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        self.axis = Axis(name=_AXIS) if strategy == "pmap" else Axis(split=self.by_rows)
        own = [place for place, device in enumerate(self.devices) if device.process_index == jax.process_index()]
        self.host_devices = range(own[0], own[-1] + 1) if own else range(0)
        self._layouts: dict[int, Layout] = {}
        self._replicate = jax.jit(lambda array: array, out_shardings=self.replicated)

    @property
    def own_devices(self) -> list[Any]:
        return [self.devices[place] for place in self.host_devices]

    @property
    def tuning(self) -> Tuning:
        sharing, gathers = 1 if self.axis.name else len(self.devices), self.gathers_by_layer
        return tuning_for(self.platform, sharing, self.weight_parts, gathers=gathers, recomputes=self.recomputes)

    @property
    def compiler_options(self) -> dict[str, Any]:
        return self.tuning.compiler_options

    def check_devices(self) -> None:
        """Refuses devices that can't keep this placement's promises. Only an exact one has anything to check."""

    def undivided(self) -> "Placement":
        """A placement on the same devices whose traced code sees all rows, as under "sharded"."""
        whole = copy.copy(self)
        whole.axis = Axis(split=self.by_rows)
        return whole

    def describe(self, padded_rows: int | None = None) -> str:
        layout = self._layout_for(padded_rows or self.layout.batch_size)
        padding = f", {layout.slots - layout.batch_size} of padding in all" if layout.slots > layout.batch_size else ""
        rows = f"{layout.microbatches} x {layout.by_lane.device_share} rows"
        where = f"in each of {layout.lanes} exact lanes" if layout.lanes else "per device"
        return f"batches of {layout.batch_size} ({rows} {where}{padding})"

    def host_slots(self, rows: int, padded_rows: int) -> tuple[Layout, np.ndarray, np.ndarray]:
        """For a step of `rows` real rows: its layout, the row in each of this host's slots, and whether that counts."""
        return _slots_of(self._layout_for(padded_rows), rows, self.host_devices)

    def _layout_for(self, padded_rows: int) -> Layout:
        if padded_rows not in self._layouts:
            self._layouts[padded_rows] = dataclasses.replace(self.layout, batch_size=padded_rows)
        return self._layouts[padded_rows]

    def batch_shapes(self, examples: PyTree, padded_rows: int) -> Batch:
        """What `place_rows` would make of a step of such examples, without the values."""
        layout = self._layout_for(padded_rows)

        def of_all_slots(column: np.ndarray) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(column.dtype)
            return jax.ShapeDtypeStruct((layout.slots, *column.shape[1:]), dtype, sharding=self.by_rows)

        return jax.tree.map(of_all_slots, Batch(examples, np.zeros(1, np.int32), layout))

    def slicing(self, weights: Mapping[str, Any], axes: Mapping[str, Sequence[int]]) -> Slicing:
        """Where the arrays of a model with these weights lie. `axes` are those that the user wants split, by name."""
        return Slicing.of(weights, axes, self.mesh) if self.weight_parts > 1 else Slicing(self.mesh, math.inf)

    def over_batch(
        self, fn: Callable[[PyTree, Batch], PyTree], split: SplitShapes, *, per_row: bool = False
    ) -> Callable[..., PyTree]:
        """Runs `fn(shared, batch)`, whose result is the same on all devices or, if `per_row`, split like the batch."""
        if self.axis.name is None:
            return fn
        # Without check_vma, gradients stay per-device until we sum them, and users' loops need no `pcast`.
        return jax.shard_map(
            fn,
            mesh=self.mesh,
            in_specs=(self.replicated.spec, self.by_rows.spec),
            out_specs=self.by_rows.spec if per_row else self.replicated.spec,
            check_vma=False,
        )

    def over_state(self, fn: Callable[..., PyTree], split: SplitShapes, step: jax.Array, *inputs: PyTree) -> PyTree:
        """In traced code, runs `fn(*inputs)`, which computes on weights. `step` is the state's traced step number."""
        return fn(*inputs)

    def place_rows(self, batch: PyTree) -> PyTree:
        """Makes global arrays from this host's slots."""

        def place_one(slots: np.ndarray) -> jax.Array:
            def own(index: Any) -> np.ndarray:
                return slots[self._on_host(index[0], slots)]

            # Half the cost of `jax.device_put`, which matters when a step takes a millisecond.
            return jax.make_array_from_callback(self._global_shape(slots), self.by_rows, own)

        return jax.tree.map(place_one, batch)

    def place_stacked(self, batches: Sequence[Batch], length: int) -> Batch:
        """Like `place_rows`, for several batches along a new leading axis of `length`, whose rest is left unset."""
        sharding = NamedSharding(self.mesh, PartitionSpec(None, *self.by_rows.spec))

        def place_one(*steps: Any) -> jax.Array:
            def stacked(index: Any) -> np.ndarray:
                own = self._on_host(index[1], steps[0])
                buffer = _aligned((length, own.stop - own.start, *steps[0].shape[1:]), steps[0].dtype)
                Selection.stack_into(buffer[: len(steps)], steps, own)
                return buffer

            return jax.make_array_from_callback((length, *self._global_shape(steps[0])), sharding, stacked)

        return jax.tree.map(place_one, *batches)

    def _global_shape(self, host_slots: np.ndarray) -> tuple[int, ...]:
        return len(host_slots) // len(self.host_devices) * len(self.devices), *host_slots.shape[1:]

    def _on_host(self, device_slots: slice, host_slots: np.ndarray) -> slice:
        share = len(host_slots) // len(self.host_devices)
        start = (device_slots.start or 0) - self.host_devices.start * share
        return slice(start, start + share)

    def replicate(self, value: Any) -> jax.Array:
        return place(np.asarray(value), self.replicated)

    def to_host(self, array: jax.Array) -> np.ndarray:
        """Returns a NumPy copy. For an array split over hosts this is a collective, which every host must call."""
        if not (array.is_fully_addressable or array.is_fully_replicated):
            array = self._replicate(array)
        return np.array(array if array.is_fully_addressable else array.addressable_data(0))

    def to_this_host(self, array: jax.Array) -> jax.Array:
        """Like `to_host`, as an array for use outside the steps. A large, split one stays split."""
        return spread_over(self.to_host(array), self.own_devices[: 1 if array.is_fully_replicated else None])

    def rows_to_host(self, per_slot: PyTree, layout: Layout, rows: int) -> PyTree:
        """NumPy copies of a step's `rows` real rows, in the batch's order."""
        _, slots = layout.in_order(rows)
        return jax.tree.map(lambda array: self.to_host(array)[slots], per_slot)

    def own_rows_to_host(self, per_slot: PyTree, layout: Layout, rows: int) -> tuple[np.ndarray, PyTree]:
        """Returns which of a step's real rows this host holds, and copies of them. Nothing passes between hosts."""
        held, slots = layout.in_order(rows, layout.of_devices(self.host_devices))

        def own(array: jax.Array) -> np.ndarray:
            shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
            return np.concatenate([shard.data for shard in shards])[slots]

        return held, jax.tree.map(own, per_slot)


@functools.lru_cache(maxsize=16)  # Most steps are like the last.
def _slots_of(layout: Layout, rows: int, devices: range) -> tuple[Layout, np.ndarray, np.ndarray]:
    return layout, *layout.fill(rows, layout.of_devices(devices))


def _chosen(wanted: Devices) -> list[Any]:
    """The devices to use, grouped by process so that each host's slots are contiguous."""
    if not jax.sharding.get_abstract_mesh().empty:
        raise InputError(
            "jax.set_mesh is in effect, but jaxpar makes its own mesh. Pass a function that builds the model, which "
            "needs no mesh. Or build the model inside `with jax.set_mesh(mesh):`, and train after that block."
        )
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


def _mesh(devices: list[Any], strategy: str, group: int | None) -> Mesh:
    """Devices are ordered by process, so a group of up to a host's size stays on that host's fast links."""
    check_count("fsdp_group", group, optional=True)
    if group is not None and strategy != "fsdp":
        raise InputError(f'fsdp_group is for strategy="fsdp", not {strategy!r}. Leave it out, or change the strategy.')
    if group is None or group >= len(devices):
        return Mesh(np.array(devices), (_AXIS,))
    if len(devices) % group:
        raise InputError(
            f"{len(devices)} devices can't be cut into groups of {group}. Give an fsdp_group that divides."
        )
    return Mesh(np.array(devices).reshape(-1, group), (_GROUPS, _AXIS))


def place(value: Any, sharding: jax.sharding.Sharding, dtype: DTypeLike | None = None) -> jax.Array:
    """Puts a value that all hosts have onto the devices slice by slice, in new buffers that a step may donate."""
    if (
        isinstance(value, jax.Array)
        and len(sharding.device_set) > 1
        and value.sharding.device_set == sharding.device_set
    ):
        return jax.device_put(jnp.array(value, dtype), sharding)
    on_host = np.asarray(value)
    placed = jax.make_array_from_callback(on_host.shape, sharding, lambda index: _copy(on_host[index], dtype))
    release_pages(on_host)
    return placed


def _copy(part: np.ndarray, dtype: DTypeLike | None) -> np.ndarray:
    copy = _aligned(np.shape(part), np.dtype(dtype or part.dtype))
    copy[...] = part
    return copy


def spread_over(value: np.ndarray, devices: Sequence[Any]) -> jax.Array:
    """Splits a large value over these devices of one host. A small one becomes an ordinary array."""
    slicing = Slicing(Mesh(np.array(devices), (_AXIS,)), LARGE)
    return jnp.asarray(value) if slicing.axis(value.shape) is None else place(value, slicing.sharding(value.shape))


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    # JAX narrows 64-bit fields, unset parts and all, and stray bits there would make it warn of an overflow.
    spare = (np.zeros if dtype.itemsize >= 8 else np.empty)(size + _ALIGNMENT, np.uint8)
    start = -spare.__array_interface__["data"][0] % _ALIGNMENT
    return spare[start : start + size].view(dtype).reshape(shape)
