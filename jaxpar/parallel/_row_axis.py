"""How an array holds the batch's rows: on which axis, folded with what, or hidden by a `vmap`."""

import contextlib
import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp


class Role(enum.Enum):
    """Why jaxpar needs to find an array's rows."""

    INPUT = enum.auto()  # Of a batch norm, or of a function of `ctx`.
    KEYED = enum.auto()  # The input of a dropout, which stands for its key too.
    RESULT = enum.auto()  # A term, a metric or an output.


class Holds(enum.Enum):
    """Which rows an array holds."""

    LOCAL = enum.auto()  # This device's rows, on one of its axes.
    MAPPED = enum.auto()  # One of them, under a `vmap` over the rows.
    GATHERED = enum.auto()  # The rows of `ctx.gather`, the same on every device.
    NONE = enum.auto()  # Nothing of a device's own, like a weight.
    LOST = enum.auto()  # Something of this device's rows, but no axis of them: their sum, or one inside a loop.
    UNKNOWN = enum.auto()  # This is the abstract trace that finds out.


@dataclass(frozen=True)
class RowAxis:
    """Where the rows are in one array.

    Attributes:
        axis: The array's axis; for MAPPED, which of the `vmap`s, from the outermost.
        repeats: How often that axis runs through the rows: twice for two views joined end to end. Each time, a row
            may have several entries side by side, such as its frames.
        maps: How many `vmap`s the array goes through.
        entries: For GATHERED, how many entries each row has side by side.
        repeated: Whether the array is in a block that is traced once and runs several times.
        noisy: Whether it depends on keys that were dealt out by local row.
        marked: For UNKNOWN, the array, which the caller goes on with.
    """

    holds: Holds
    axis: int = 0
    repeats: int = 1
    maps: int = 0
    entries: int = 1
    repeated: bool = False
    noisy: bool = False
    marked: Any = None

    def unfolded(self, x: jax.Array, count: int) -> jax.Array:
        """`x` with three axes in place of this one: the repeats, the `count` rows, and a row's entries."""
        entries = x.shape[self.axis] // (self.repeats * count)
        return x.reshape(*x.shape[: self.axis], self.repeats, count, entries, *x.shape[self.axis + 1 :])

    def by_row(self, x: jax.Array, count: int) -> jax.Array:
        """Rearranges `x` to `[count, all entries of a row, the other axes...]`."""
        moved = jnp.moveaxis(self.unfolded(x, count), (self.axis + 1, self.axis, self.axis + 2), (0, 1, 2))
        return moved.reshape(count, x.shape[self.axis] // count, *moved.shape[3:])

    def from_rows(self, by_row: jax.Array) -> jax.Array:
        """The inverse of `by_row`."""
        count, entries, *rest = by_row.shape
        in_order = by_row.reshape(count, self.repeats, entries // self.repeats, *rest).swapaxes(0, 1)
        return jnp.moveaxis(in_order.reshape(count * entries, *rest), 0, self.axis)

    def mapped_row(self, x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """For MAPPED: the number of the row that `x` belongs to, and of `x` among that row's entries."""

        def places(maps: tuple[int, ...]) -> jax.Array | None:
            if len(maps) != self.maps:
                return None
            grid = jnp.arange(maps[self.axis], dtype=jnp.int32).reshape(self.repeats, count, -1)
            rows = jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32)[:, None], grid.shape)
            entries = grid // (count * grid.shape[2]) * grid.shape[2] + grid % grid.shape[2]
            others = [1 if level == self.axis else size for level, size in enumerate(maps)]
            along = [size if level == self.axis else 1 for level, size in enumerate(maps)]
            instances = jnp.arange(math.prod(others), dtype=jnp.int32).reshape(others)
            return instances * maps[self.axis] + (entries * count + rows).reshape(along)

        entry, row = jnp.divmod(through_vmaps(x, places), count)
        return row, entry


def through_vmaps(x: jax.Array, fn: Callable[[tuple[int, ...]], jax.Array | None]) -> jax.Array:
    """An integer for each instance of `x` under the `vmap`s around it, which may be applied only after this call.

    `fn` gets their sizes, from the outermost, again for each further one. It gives integers of that shape, or None.
    """

    def lifted(witness: jax.Array) -> jax.Array:
        @jax.custom_batching.custom_vmap
        def numbers(witness: jax.Array) -> jax.Array:
            found = fn(witness.shape)
            return witness if found is None else found

        numbers.def_vmap(lambda size, batched, witness: (lifted(witness), batched[0]))
        return numbers(witness)

    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    nothing = jax.lax.stop_gradient(x).reshape(-1)[:0]
    return lifted(jnp.sum(nothing != nothing, dtype=jnp.int32))


class Sites:
    """Tells how arrays hold the rows. This class assumes that they are in front; a trainer's subclass finds out."""

    is_survey = False

    def find(self, x: jax.Array, what: str, count: int, role: Role = Role.INPUT) -> RowAxis | None:
        """None if `x` doesn't fit the `count` rows that are in scope."""
        return RowAxis(Holds.LOCAL) if x.ndim and len(x) and len(x) % count == 0 else None

    def statistics(self, mean: jax.Array, var: jax.Array) -> tuple[jax.Array, jax.Array]:
        """In an abstract trace, stands for a batch norm's update of its running statistics."""
        return mean, var

    def vouching(self) -> contextlib.AbstractContextManager[Any]:
        """In an abstract trace, marks code that keeps the rows apart by the user's word."""
        return contextlib.nullcontext()
