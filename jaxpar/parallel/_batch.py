"""A padded batch, as the steps take it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpar._trees import PyTree
from jaxpar.parallel._layout import Layout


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
    # Only for a function that needs its real rows alone, since each count is compiled for.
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
    positions = (positions & 0x7FFFFFFF).astype(np.int32)
    return np.invert(positions, out=positions, where=~valid)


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
