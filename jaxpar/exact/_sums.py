"""How lanes meet. The order of each sum depends on the lanes' numbers alone.

Lane `turn * devices + device` is the one that this device runs in that turn. Where the devices don't divide the lanes,
the last turn has spare ones, which count for nothing.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar.exact._sealing import pinned
from jaxpar.parallel import sum_type

_UNROLLED = 16


@dataclass(frozen=True)
class Lanes:
    """The lanes as one device's program sees them, inside a `shard_map` over the mesh axes named `axes`."""

    count: int
    devices: int
    axes: tuple[str, ...]
    zero: jax.Array

    @property
    def turns(self) -> int:
        return -(-self.count // self.devices)

    def lane_numbers(self) -> jax.Array:
        return jnp.arange(self.turns, dtype=jnp.int32) * self.devices + jax.lax.axis_index(self.axes)

    def of_all_lanes(self, own: jax.Array) -> jax.Array:
        """Gathers this device's `[turns, ...]` into `[lanes, ...]`."""
        by_turn = jax.lax.all_gather(own, self.axes, axis=1) if self.devices > 1 else own
        return by_turn.reshape(self.turns * self.devices, *own.shape[1:])[: self.count]

    def small_sums(self, owns: Sequence[jax.Array]) -> list[jax.Array]:
        """Adds up arrays `[turns, ...]` of one type. Each device gathers all parts at once, and adds them in a tree."""
        parts = self.of_all_lanes(jnp.concatenate([own.reshape(self.turns, -1) for own in owns], 1))
        parts = parts.astype(_wide(parts.dtype))
        while (half := len(parts) // 2) > 0:
            parts = jnp.concatenate([parts[:half] + parts[half : 2 * half], parts[2 * half :]])
        return _taken_apart(self.rounded(parts[0], owns[0].dtype), [own.shape[1:] for own in owns])

    def rounded(self, total: jax.Array, dtype: Any) -> jax.Array:
        return total if total.dtype == dtype else pinned(total.astype(dtype), self.zero)


@dataclass(frozen=True)
class Fold:
    """Large sums of arrays of one type, lane after lane, so that a device holds the parts of one lane at a time.

    Each device adds up one slice of everything. With one turn, that moves the bytes of a ring all-reduce.
    """

    lanes: Lanes
    shapes: Sequence[tuple[int, ...]]
    dtype: Any

    def start(self) -> list[jax.Array]:
        size = -(-sum(int(np.prod(shape)) for shape in self.shapes) // self.lanes.devices)
        return [self._nothing(shape) for shape in (self.shapes if self.lanes.devices == 1 else [(size,)])]

    def add(self, totals: list[jax.Array], parts: Sequence[jax.Array], turn: jax.Array) -> list[jax.Array]:
        lanes, devices = self.lanes.count, self.lanes.devices
        if devices == 1:
            return [total + part.astype(total.dtype) for total, part in zip(totals, parts, strict=True)]
        spare = jnp.zeros(totals[0].size * devices - sum(part.size for part in parts), self.dtype)
        joined = jnp.concatenate([*(part.ravel() for part in parts), spare]).reshape(devices, -1)
        slices = jax.lax.all_to_all(joined, self.lanes.axes, 0, 0, tiled=True)

        def add_one(device: jax.Array | int, total: jax.Array) -> jax.Array:
            part = jax.lax.dynamic_index_in_dim(slices, device, keepdims=False).astype(total.dtype)
            return total + (
                jnp.where(turn * devices + device < lanes, part, self._nothing(())) if lanes % devices else part
            )

        if devices <= _UNROLLED:
            return [functools.reduce(lambda total, device: add_one(device, total), range(devices), totals[0])]
        return [jax.lax.fori_loop(0, devices, add_one, totals[0], unroll=_UNROLLED)]

    def finish(self, totals: list[jax.Array]) -> list[jax.Array]:
        totals = [self.lanes.rounded(total, self.dtype) for total in totals]
        if self.lanes.devices == 1:
            return totals
        return _taken_apart(jax.lax.all_gather(totals[0], self.lanes.axes, tiled=True), self.shapes)

    def _nothing(self, shape: tuple[int, ...]) -> jax.Array:
        """A sum starts at minus zero, which changes no number. Plus zero would, unless XLA happened to drop it."""
        return jnp.full(shape, -np.zeros((), _wide(self.dtype)))


def _wide(dtype: Any) -> Any:
    return sum_type(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _taken_apart(joined: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    pieces = jnp.split(joined, np.cumsum([int(np.prod(shape)) for shape in shapes]))
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=False)]
