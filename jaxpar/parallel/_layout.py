"""Where each row of a batch sits once it is padded and dealt to the devices.

A *row* is a place in the user's batch. A *slot* is a place in the padded array. Microbatches are cut by row, so they
are the same on every topology; each is padded at its end, and every device holds an equal share of each.
"""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np


@dataclass(frozen=True)
class Layout:
    batch_size: int
    microbatches: int
    devices: int
    lanes: int | None = None

    @property
    def by_lane(self) -> "Layout":
        """With a device for each lane. Lanes are dealt to the real ones in turn; padding fills the last turn."""
        return Layout(self.batch_size, self.microbatches, self.lanes or self.devices)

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
        """`[slots, ...]` to `[microbatches, slots / microbatches, ...]`; nothing moves between devices."""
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


@dataclass(frozen=True)
class Shares:
    """How the rows that traced code sees are dealt to `count` devices, for work that should stay on each."""

    count: int

    def divide(self, rows: int) -> bool:
        return rows % self.count == 0

    def split(self, rows: jax.Array) -> jax.Array:
        """`[rows, ...]` to `[devices, rows of one, ...]`; nothing moves between devices."""
        return rows.reshape(self.count, len(rows) // self.count, *rows.shape[1:])

    def join(self, by_device: jax.Array) -> jax.Array:
        return by_device.reshape(self.count * by_device.shape[1], *by_device.shape[2:])
