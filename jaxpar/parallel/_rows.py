"""What a layer knows about the rows of the batch that is being traced, without the model passing it down."""

import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpar._errors import InputError
from jaxpar.parallel._collectives import Axis
from jaxpar.parallel._row_axis import Holds, RowAxis, Sites


@dataclasses.dataclass(frozen=True)
class Rows:
    """The local rows: all of them under `jax.jit`, one device's under `shard_map`."""

    valid: jax.Array
    count: jax.Array  # Of valid rows, on all devices together.
    axis: Axis
    keys: jax.Array | None = None
    key: jax.Array | None = None
    momentum: jax.Array | None = None  # A negative one leaves each batch norm its own.
    sites: Sites = dataclasses.field(default_factory=Sites)
    draws: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    overflows: list[jax.Array] = dataclasses.field(default_factory=list)  # Whether each `ctx.sum` has wrapped.

    def locate(self, x: jax.Array, what: str, *, count: int | None = None, is_result: bool = False) -> RowAxis:
        """How `x` holds these rows. `what` names it in messages, and tells it from other sites."""
        count = count or len(self.valid)
        if (where := self.sites.find(x, what, count, is_result=is_result)) is None:
            raise InputError(
                f"{what} has shape {x.shape}, but its leading axis must be the batch's {count} local rows, or a "
                "multiple with frames or regions folded in batch-major. Move the batch axis to the front."
            )
        return where

    def real(self, x: jax.Array, where: RowAxis) -> jax.Array:
        """Booleans with `x`'s number of axes, True where an entry counts on this device."""
        shape, count = [1] * x.ndim, len(self.valid)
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

    def real_in_result(self, x: jax.Array, what: str, *, leading: bool = False, is_result: bool = True) -> jax.Array:
        """Like `real`, for what is summed over the rows: along its `leading` axis only, or along all."""
        where = self.locate(x, what, is_result=is_result)
        if where.holds is Holds.LOST or (leading and (where.axis or where.holds is Holds.MAPPED)):
            raise InputError(
                f"{what} has shape {x.shape}, but its leading axis isn't the batch's rows. Give one value or one array "
                "for each example, with the batch axis in front; jaxpar sums over the real rows itself."
            )
        return self.real(x, where)

    def require_leading(self, x: jax.Array, what: str, fix: str, *, is_result: bool = True) -> jax.Array:
        """Returns `x` if it has exactly one entry for each row, on its leading axis."""
        where = self.sites.find(x, what, len(self.valid), is_result=is_result) if x.ndim else None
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
    valid = present & rows.real_in_result(present, "The mask given to mask_rows", leading=True, is_result=False)
    return using(dataclasses.replace(rows, valid=valid, count=rows.axis.sum(valid.sum())))
