"""Tells a layer which rows of the traced batch are real and where they are in an array, with no help from the model."""

import contextlib
import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxpar._errors import InputError, users_line
from jaxpar._trees import PyTree
from jaxpar.parallel._collectives import Axis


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


class Padding(enum.Enum):
    """What may lie among the rows besides real ones."""

    PRESENT = enum.auto()
    NONE = enum.auto()  # The rows are exactly the batch's real ones, so no entry needs a mask.
    MASKED = enum.auto()  # By `mask_rows`, whose user says that the mask is in the order of the layers' rows.


@dataclasses.dataclass(frozen=True)
class Rows:
    """The *local* rows, which traced code sees: all of them under `jax.jit`, and one device's under `shard_map`.

    Attributes:
        valid: `[local rows]` booleans, False on padding.
        count: The number of real rows on all devices together.
        keys: A key for each row, from which dropout draws. `key` is one that all rows share.
        momentum: It overrules that of each batch norm, unless it is negative.
        draws: Numbers the dropouts that have no key of their own.
        overflows: For each integer `ctx.sum` so far, whether it has passed 32 bits.
    """

    valid: jax.Array
    count: jax.Array
    axis: Axis
    keys: jax.Array | None = None
    key: jax.Array | None = None
    momentum: jax.Array | None = None
    sites: Sites = dataclasses.field(default_factory=Sites)
    padding: Padding = Padding.PRESENT
    draws: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    overflows: list[jax.Array] = dataclasses.field(default_factory=list)

    def find(self, x: jax.Array, what: str, role: Role, count: int | None = None) -> RowAxis | None:
        """Tells how `x` holds these rows, or None if that isn't known. `what` names the array, also in errors."""
        count = count or len(self.valid)
        where = self.sites.find(x, what, count, role)
        if where is None and (self.padding is not Padding.PRESENT or count == 1):  # Only here can a guess do no harm.
            return Sites().find(x, what, count) or (RowAxis(Holds.NONE) if self.padding is Padding.NONE else None)
        return where

    def locate(self, x: jax.Array, what: str, role: Role = Role.INPUT, count: int | None = None) -> RowAxis:
        """Like `find`, but refuses an array whose rows aren't known."""
        if (where := self.find(x, what, role, count)) is None:
            raise InputError(
                f"{what} has shape {x.shape} at {users_line()}, but its leading axis must be the batch's "
                f"{count or len(self.valid)} local rows, or a multiple with frames or regions folded in batch-major. "
                "Move the batch axis to the front."
            )
        return where

    def real(self, x: jax.Array, where: RowAxis) -> jax.Array:
        """Booleans with `x`'s number of axes, True where an entry counts on this device."""
        shape, count = [1] * x.ndim, len(self.valid)
        if where.holds is Holds.UNKNOWN:
            return jnp.ones(x.shape, bool)
        if where.holds is Holds.LOCAL:
            shape[where.axis] = size = x.shape[where.axis]
            valid = jnp.broadcast_to(self.valid[:, None], (where.repeats, count, size // (where.repeats * count)))
        elif where.holds is Holds.MAPPED:
            valid = self.valid[where.mapped_row(x, count)[0]]
        elif where.holds is Holds.GATHERED:  # All devices have the same, so one of them counts it.
            shape[where.axis] = size = x.shape[where.axis]
            row = jnp.arange(size) % (size // where.repeats) // where.entries
            valid = (row < self.count) & self.axis.is_first
        else:
            valid = jnp.asarray(self.axis.is_first)
        return valid.reshape(shape)

    def real_in_front(self, x: jax.Array, what: str, role: Role = Role.INPUT) -> jax.Array:
        """Like `real`, for what is summed along its leading axis."""
        where = self.locate(x, what, role)
        if not x.ndim or where.axis or where.holds in (Holds.LOST, Holds.MAPPED):
            raise InputError(
                f"{what} has shape {x.shape}, but its leading axis isn't the batch's rows. Give one value or one array "
                "for each example, with the batch axis in front; jaxpar sums over the real rows itself."
            )
        return self.real(x, where)

    def require_leading(self, x: jax.Array, what: str, fix: str, role: Role = Role.INPUT) -> jax.Array:
        """Returns `x` if it has exactly one entry for each row, on its leading axis."""
        where = self.find(x, what, role) if x.ndim else None
        if where is not None and where.holds is Holds.UNKNOWN:
            return where.marked
        if where is None or where.axis or where.holds in (Holds.MAPPED, Holds.LOST) or len(x) != len(self.valid):
            raise InputError(
                f"{what} has shape {x.shape}, but its leading axis must be the batch's {len(self.valid)} local rows. "
                + fix
            )
        return x


_current: ContextVar[Rows | None] = ContextVar("jaxpar_rows", default=None)

# Layers close over the current rows, which JAX's trace caches can't see. Without this key, a block under `jax.jit` or
# `jax.checkpoint` would be traced once and reuse the rows of an earlier step function.
_cache_key = jax.make_user_context(default_value=None)
_scopes = itertools.count()


def current_rows() -> Rows | None:
    return _current.get()


@contextlib.contextmanager
def using(rows: Rows) -> Iterator[None]:
    token = _current.set(rows)
    try:
        with _cache_key(next(_scopes)):
            yield
    finally:
        _current.reset(token)


def batch_rows(
    valid: ArrayLike, *, keys: jax.Array | None = None, axis_name: Hashable | None = None
) -> AbstractContextManager[None]:
    """Tells `jaxpar.nn` layers about the batch inside your own `jax.pmap` or `jax.jit`. A `Trainer` does this itself.

    Args:
        valid: `[rows]` booleans on this device, False on padding.
        keys: `[rows]` PRNG keys for dropout, made from each row's place in the global batch.
        axis_name: The mapped axis, if there is one.
    """
    valid, axis = jnp.asarray(valid, bool), Axis(axis_name)
    return using(Rows(valid, axis.sum(valid.sum()), axis, keys))


def mask_rows(present: ArrayLike) -> AbstractContextManager[None]:
    """Keeps further rows, such as absent regions, out of the batch statistics inside a `with` block.

    Args:
        present: Booleans of shape `[rows]`, `[rows, regions]` or `[rows * regions]`, in the order of the layers' rows.
    """
    present = jnp.asarray(present, bool).reshape(-1)
    rows = current_rows()
    if rows is None:
        return batch_rows(present)
    valid = present & rows.real_in_front(present, "The mask given to mask_rows")
    count = rows.axis.sum(valid.sum())
    return using(dataclasses.replace(rows, valid=valid, count=count, padding=Padding.MASKED))


def per_device(fn: Callable[..., Any], *shared: Any) -> Callable[..., Any]:
    """A function of arrays of rows that runs `fn(*shared, *rows)` on each device's own rows. Use it inside a loss.

    Left to itself, XLA would gather the batch for sorts and scatters, and make all devices take every turn of every
    data-dependent loop. A row's result must not depend on which other rows come with it.

    Args:
        fn: Its arguments and results have the rows on their leading axis.
        shared: What all devices need whole, such as a part of the model. Changes to its variables aren't kept.
    """

    def mapped(*arrays: Any) -> Any:
        rows = current_rows()
        if rows is None:
            return fn(*shared, *arrays)
        # Under "pmap", the rows are split already. Without their padding, they may not divide.
        if (split := rows.axis.split) is None or split.mesh.size == 1 or len(rows.valid) % split.mesh.size:
            with rows.sites.vouching():
                return fn(*shared, *arrays)

        def on_one_device(whole: PyTree, own: PyTree) -> Any:
            (shared, count, key, momentum), (arrays, valid, keys) = whole, own
            scope = {"valid": valid, "count": count, "keys": keys, "key": key, "momentum": momentum}
            padding = Padding.PRESENT if rows.padding is Padding.NONE else rows.padding
            with using(dataclasses.replace(rows, axis=Axis(split.spec[0]), overflows=[], padding=padding, **scope)):
                return fn(*shared, *arrays)

        return jax.shard_map(
            on_one_device,
            mesh=split.mesh,
            in_specs=(PartitionSpec(), split.spec),
            out_specs=split.spec,
            check_vma=False,
        )((shared, rows.count, rows.key, rows.momentum), (arrays, rows.valid, rows.keys))

    return mapped
