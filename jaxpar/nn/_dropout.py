"""Dropout whose mask for a row depends on that row's key alone, not on where the row sits."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, nnx

from jaxpar._errors import InputError, users_line
from jaxpar._jaxpr import run_edited, with_masks
from jaxpar.backend import drawn_once
from jaxpar.parallel import Holds, Role, RowAxis, Rows, current_rows


class Dropout(nnx.Dropout):
    """`nnx.Dropout` that draws row by row. It takes the same arguments.

    Under a `Trainer` it needs no `rngs`, except in a block that is traced once and run often, as under a scan or remat.
    """

    def __call__(self, inputs: jax.Array, *, deterministic: bool | None = None, rngs: Any = None) -> jax.Array:
        if deterministic is None or getattr(self, "pinned_eval", False):
            deterministic = self.deterministic
        rows = current_rows()
        if rows is None or rows.keys is None or deterministic or self.rate in (0, 1):
            return super().__call__(inputs, deterministic=deterministic, rngs=rngs)
        return drop_by_row(self, inputs, rows, self._key(self.rngs if rngs is None else rngs))

    def _key(self, rngs: Any) -> jax.Array | None:
        if isinstance(rngs, nnx.Rngs):
            rngs = rngs[self.rng_collection]
        try:
            return rngs() if isinstance(rngs, nnx.RngStream) else rngs
        except errors.TraceContextError:  # Under JAX's own transforms, a stream can't count its draws.
            return None


def drop_by_row(layer: Any, inputs: jax.Array, rows: Rows, key: jax.Array | None) -> jax.Array:
    """Applies an NNX or a Linen dropout. `key` tells this call from others, such as the other turns of a scan."""
    assert rows.keys is not None
    inputs, count = jnp.asarray(inputs), len(rows.keys)
    salt = next(rows.draws) if key is None else jax.random.bits(key, dtype=jnp.uint32)
    shared = [axis % inputs.ndim for axis in layer.broadcast_dims]
    shape = [1 if axis in shared else size for axis, size in enumerate(inputs.shape)]
    site = _depending_on(salt, inputs)
    where = rows.find(site, "Dropout's input", Role.KEYED, count)
    if where is None:
        where = RowAxis(Holds.NONE) if 0 in shared else rows.locate(site, "Dropout's input", Role.KEYED, count)
    if where.holds is Holds.UNKNOWN:
        return inputs / (1 - layer.rate)
    salt = _same_on_all_devices(salt, rows, where, is_counted=key is None)

    def draw(key: jax.Array, shape: list[int]) -> jax.Array:
        return jax.random.bernoulli(jax.random.fold_in(key, salt), jnp.float32(1 - layer.rate), shape)

    if where.holds is Holds.LOCAL and where.axis not in shared:
        per_row = [shape.pop(where.axis) // count, *shape]
        keep = where.from_rows(jax.vmap(lambda key: draw(key, per_row))(rows.keys))
    else:
        keep = draw(_one_key(site, rows, where), shape)
    return jnp.where(drawn_once(keep), inputs / (1 - layer.rate), 0)


def _depending_on(salt: jax.Array | int, x: jax.Array) -> jax.Array:
    """Returns `x` in a way that makes an abstract trace see it depend on the key too. XLA drops this."""
    return jnp.where(salt == 0, x, x)


def _same_on_all_devices(salt: jax.Array | int, rows: Rows, where: RowAxis, *, is_counted: bool) -> jax.Array | int:
    """Returns the number that tells this call from others. One that a `vmap` has drawn by local row is replaced."""
    if where.repeated and is_counted:
        raise InputError(
            f"The Dropout that is called at {users_line()} has no key of its own for each run of the scan, remat or "
            "jit around it, so all would drop the same units. Build it with rngs and use Flax's transforms, or call it "
            "with rngs=jax.random.fold_in(ctx.key, number)."
        )
    # In a block that runs several times, only those keys tell the runs apart. The survey then asks for the whole batch.
    return next(rows.draws) if where.holds is Holds.MAPPED and where.noisy and not where.repeated else salt


def _one_key(x: jax.Array, rows: Rows, where: RowAxis) -> jax.Array:
    """For an array with no axis of rows: its row's key under a `vmap`, else one that all devices share."""
    assert rows.keys is not None
    if where.holds is Holds.MAPPED:
        row, entry = where.mapped_row(x, len(rows.keys))
        return jax.random.fold_in(rows.keys[row], entry)
    return jax.random.key(0) if rows.key is None else rows.key


@dataclass(frozen=True)
class AttentionByRow:
    """Wraps the `attention_fn` of Flax's attention layers, which draw their dropout themselves, to run row by row."""

    attend: Callable[..., jax.Array]

    @property
    def __signature__(self) -> inspect.Signature:
        """Linen passes only the options that the function names."""
        return inspect.signature(self.attend)

    def __call__(self, query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
        rows = current_rows()
        draws = options.get("dropout_rng") is not None and not options.get("deterministic")
        # A mask that the whole batch shares is already the same everywhere.
        if rows is None or rows.keys is None or not draws or options.get("broadcast_dropout"):
            return self.attend(query, key, value, **options)

        count, salt = len(rows.keys), jax.random.bits(options.pop("dropout_rng"), dtype=jnp.uint32)
        site = _depending_on(salt, query)
        where = rows.locate(site, "MultiHeadAttention's input", Role.KEYED, count)
        if where.holds is Holds.UNKNOWN:
            return self.attend(query, key, value, **options | {"deterministic": True})
        if where.holds is not Holds.LOCAL or where.axis >= query.ndim - 3:
            own_salt = _same_on_all_devices(salt, rows, where, is_counted=False)
            own_key = jax.random.fold_in(_one_key(site, rows, where), own_salt)
            return self.attend(query, key, value, dropout_rng=own_key, **options)

        options.pop("module", None)  # Attention weights can't be sown from inside the map.
        arrays = {"query": query, "key": key, "value": value}
        for name, batched_ndim in (("mask", query.ndim), ("input_positions", query.ndim - 2)):
            if options.get(name) is not None and options[name].ndim == batched_ndim:
                shape = list(options[name].shape)
                shape[where.axis] = query.shape[where.axis]
                arrays[name] = jnp.broadcast_to(options.pop(name), shape)

        def one_row(row_key: jax.Array, row: dict[str, jax.Array]) -> jax.Array:
            inputs = [row.pop(name) for name in ("query", "key", "value")]
            return self.attend(*inputs, dropout_rng=jax.random.fold_in(row_key, salt), **row, **options)

        by_row = rows.keys, {name: where.by_row(x, count) for name, x in arrays.items()}
        edit = functools.partial(with_masks, drawn_once)
        return where.from_rows(run_edited(lambda inputs: jax.vmap(one_row)(*inputs), by_row, [edit]))
