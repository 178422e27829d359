"""What a layer knows about the rows of the batch that is being traced, without the model passing it down."""

import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.typing import ArrayLike

from jaxpar._errors import InputError
from jaxpar.parallel._collectives import Axis


@dataclasses.dataclass(frozen=True)
class Rows:
    """The local rows: all of them under `jax.jit`, one device's under `shard_map`."""

    valid: jax.Array
    count: jax.Array  # Of valid rows, on all devices together.
    axis: Axis
    keys: jax.Array | None = None
    key: jax.Array | None = None
    momentum: jax.Array | None = None  # NaN leaves each batch norm its own.
    draws: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    trace: object = dataclasses.field(default_factory=core.get_opaque_trace_state)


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


def fold_factor(shape: tuple[int, ...], rows: int, what: str) -> int:
    """How many entries of the leading axis belong to each row: 1, or the frames or regions folded into it."""
    if not shape or not shape[0] or shape[0] % rows:
        raise InputError(
            f"{what} has shape {shape}, but its leading axis must be the batch's {rows} local rows, or a multiple with "
            "frames or regions folded in batch-major. Move the batch axis to the front."
        )
    return shape[0] // rows


def valid_for(valid: jax.Array, shape: tuple[int, ...], what: str) -> jax.Array:
    """`valid` repeated to match the leading axis of `shape`."""
    factor = fold_factor(shape, len(valid), what)
    return jnp.broadcast_to(valid[:, None], (len(valid), factor)).reshape(-1)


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
        present: Booleans of shape `[rows]`, `[rows, regions]` or `[rows * regions]`.
    """
    present = jnp.asarray(present, bool).reshape(-1)
    rows = current_rows()
    if rows is None:
        return batch_rows(present)
    valid = present & valid_for(rows.valid, present.shape, "The mask given to mask_rows")
    return using(dataclasses.replace(rows, valid=valid, count=rows.axis.sum(valid.sum())))
