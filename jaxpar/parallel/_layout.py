"""A padded batch as the steps take it, and where each of its rows sits once it is dealt to the devices.

A *row* is a place in the user's batch. A *slot* is a place in the padded array. Microbatches are cut by row, so they
are the same on every topology; each is padded at its end, and every device holds an equal share of each.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpar._trees import PyTree


@dataclass(frozen=True)
class Layout:
    """How a batch is cut and dealt to the devices. `lanes` is set only in an exact run."""

    batch_size: int
    microbatches: int
    devices: int
    lanes: int | None = None

    @property
    def by_lane(self) -> "Layout":
        """The layout with a device for each lane. The real devices take lanes in turns, and padding fills the last."""
        return Layout(self.batch_size, self.microbatches, self.lanes or self.devices)

    def cut(self, parts: int) -> "Layout":
        """The same slots as microbatches: the fewest that divide a device's rows, but at least `parts` if it has them.

        The rows are then no longer where `fill` says, so this is only for a function that takes each row alone.
        """
        share = self.device_share
        count = next(count for count in range(min(parts, share), share + 1) if share % count == 0)
        return replace(self, microbatches=count)

    def of_devices(self, devices: range) -> slice:
        """The slots that these devices hold."""
        return slice(devices.start * self.device_slots, devices.stop * self.device_slots)

    @property
    def microbatch_size(self) -> int:
        return -(-self.batch_size // self.microbatches)

    @property
    def device_share(self) -> int:
        """The slots that one device holds of one microbatch."""
        if self.lanes is not None:
            return -(-self.lanes // self.devices) * self.by_lane.device_share
        return -(-self.microbatch_size // self.devices)

    @property
    def device_slots(self) -> int:
        return self.microbatches * self.device_share

    @property
    def slots(self) -> int:
        return self.devices * self.device_slots

    @cached_property
    def _full(self) -> tuple[np.ndarray, np.ndarray]:
        share = self.by_lane.device_share
        shape = self.devices, self.device_share // share, self.microbatches, share
        device, turn, microbatch, place = np.indices(shape).reshape(4, -1)
        within = (turn * self.devices + device) * share + place
        return microbatch * self.microbatch_size + np.minimum(within, self.microbatch_size - 1), (
            within < self.microbatch_size
        )

    def fill(self, rows: int, slots: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """For a batch of `rows` real rows: the row that each slot holds, and whether it counts.

        Padding copies the last real row of its microbatch, so it can't cause a NaN that the real rows don't.
        """
        row, inside = (array[slots] for array in self._full)
        return np.minimum(row, rows - 1), inside & (row < rows)

    def in_order(self, rows: int, slots: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Which of a batch's `rows` real rows these slots hold, in order, and where each is among the slots."""
        held, real = self.fill(rows, slots)
        places = np.flatnonzero(real)[np.argsort(held[real])]
        return held[places], places

    def split(self, slots: jax.Array) -> jax.Array:
        """Reshapes `[slots, ...]` to `[microbatches, slots / microbatches, ...]`. Nothing moves between devices."""
        rest = slots.shape[1:]
        by_device = slots.reshape(len(slots) // self.device_slots, self.microbatches, self.device_share, *rest)
        return by_device.swapaxes(0, 1).reshape(self.microbatches, len(slots) // self.microbatches, *rest)

    def join(self, microbatches: jax.Array) -> jax.Array:
        """The inverse of `split`."""
        count, rows, *rest = microbatches.shape
        if count == 1:  # Its rows may have lost their padding.
            return microbatches[0]
        by_device = microbatches.reshape(count, rows // self.device_share, self.device_share, *rest)
        return by_device.swapaxes(0, 1).reshape(count * rows, *rest)


class Count(NamedTuple):
    """The rows that a step was `planned` to have, and how many of those are `real` since they could be read."""

    planned: int
    real: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """One step's examples on the devices, padded to a fixed number of slots. `batch[name]` reads a field.

    Attributes:
        data: The examples' fields, each `[slots, ...]`. Padding holds copies of real rows.
    """

    data: PyTree
    # Each slot's position, which keys its random draws, with the bits flipped on padding: one transfer, not two.
    _marks: Any
    _layout: Layout = field(metadata={"static": True})
    # It is set only for a function that needs the real rows alone, since a step is compiled anew for each count.
    _count: Count | None = field(default=None, metadata={"static": True})

    @property
    def valid(self) -> jax.Array:
        """`[slots]` booleans, False on padding."""
        return self._marks >= 0

    def __getitem__(self, name: Any) -> PyTree:
        return self.data[name]


class Selection:
    """Some rows of an array in memory, as a field of a host's batch. Placement copies them once, to where they go."""

    def __init__(self, column: np.ndarray, indices: np.ndarray) -> None:
        self._column, self._indices = column, indices
        self.shape, self.dtype = (len(indices), *column.shape[1:]), column.dtype

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, slots: slice) -> np.ndarray:
        return self._column[self._indices[slots]]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    @staticmethod
    def stack_into(target: np.ndarray, steps: Sequence[Any], slots: slice) -> None:
        """Fills `target` with these `slots` of each step's field, in one copy if all select from the same array."""
        column = getattr(steps[0], "_column", None)
        # `take` would first copy all of a column that isn't contiguous.
        if (
            column is not None
            and column.flags.c_contiguous
            and all(getattr(x, "_column", None) is column for x in steps)
        ):
            column.take(np.array([each._indices for each in steps])[:, slots], axis=0, out=target, mode="clip")
        else:
            np.stack([each[slots] for each in steps], out=target)


def mark(positions: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Packs each slot's position and whether it is real into the one integer that a `Batch` keeps."""
    positions = (positions & 0x7FFFFFFF).astype(np.int32)
    return np.invert(positions, out=positions, where=~valid)


def form_of(batch: Batch) -> tuple[Any, ...]:
    """All of a batch that a compiled step depends on."""
    leaves, structure = jax.tree.flatten(batch)
    return structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]


def layout_of(batch: Batch) -> Layout:
    return batch._layout


def with_count(batch: Batch, planned: int, real: int | None = None) -> Batch:
    return replace(batch, _count=Count(planned, planned if real is None else real))


def count_of(batch: Batch) -> Count | None:
    return batch._count


def real_slots(batch: Batch) -> Any:
    """In traced code, an index that picks the real rows in their order; or one row of padding, if none is real."""
    assert batch._count is not None
    (planned, real), layout = batch._count, layout_of(batch)
    slots = slice(planned) if layout.microbatches == 1 else layout.in_order(planned)[1]
    if real == planned:
        return slots
    unreadable_last = jax.numpy.argsort(~batch.valid[slots], stable=True)
    return jax.numpy.arange(layout.slots)[slots][unreadable_last[: max(real, 1)]]


def positions_of(batch: Batch) -> jax.Array:
    """Padding has the position of the row that it copies, so that it stays a copy through dropout."""
    return jax.numpy.where(batch.valid, batch._marks, ~batch._marks)
