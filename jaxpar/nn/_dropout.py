"""Dropout whose mask for a row depends on that row's key alone, not on where the row sits."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend import core

from jaxpar.parallel._rows import Rows, current_rows, fold_factor

_log = logging.getLogger("jaxpar")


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

        return drop_by_row(self, inputs, rows, self._salt(self.rngs if rngs is None else rngs, rows))

    def _salt(self, rngs: Any, rows: Rows) -> jax.Array | int:
        """Tells this call from all others. Only the layer's own stream can tell the turns of an `nnx.scan` apart."""
        if rngs is None:
            if core.get_opaque_trace_state() != rows.trace:
                _log.warning(
                    "A Dropout with no rngs is inside a scan, a remat or a jit, where each run of the block would "
                    "drop the same units. Build it with rngs, or call it with rngs=jax.random.fold_in(ctx.key, layer)."
                )
            return next(rows.draws)
        if isinstance(rngs, nnx.Rngs):
            rngs = rngs[self.rng_collection]
        return jax.random.bits(rngs() if isinstance(rngs, nnx.RngStream) else rngs, dtype=jnp.uint32)


def drop_by_row(layer: Any, inputs: jax.Array, rows: Rows, salt: jax.Array | int) -> jax.Array:
    """`layer` is an NNX or a Linen dropout. `salt` must be the same on every device."""
    assert rows.keys is not None
    shape = list(inputs.shape)
    shared = [axis % inputs.ndim for axis in layer.broadcast_dims]
    for axis in shared:
        shape[axis] = 1

    def draw(key: jax.Array, shape: list[int]) -> jax.Array:
        return jax.random.bernoulli(jax.random.fold_in(key, salt), jnp.float32(1 - layer.rate), shape)

    if 0 in shared:
        keep = draw(jax.random.key(0) if rows.key is None else rows.key, shape)
    else:
        per_row = [fold_factor(inputs.shape, len(rows.keys), "Dropout's input"), *shape[1:]]
        keep = jax.vmap(lambda key: draw(key, per_row))(rows.keys).reshape(shape)
    return jnp.where(keep, inputs / (1 - layer.rate), 0)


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

        count = len(rows.keys)
        factor = fold_factor(query.shape, count, "MultiHeadAttention's input")
        salt = jax.random.bits(options.pop("dropout_rng"), dtype=jnp.uint32)
        options.pop("module", None)  # Attention weights can't be sown from inside the map.
        arrays = {"query": query, "key": key, "value": value}
        for name, batched_ndim in (("mask", query.ndim), ("input_positions", query.ndim - 2)):
            if options.get(name) is not None and options[name].ndim == batched_ndim:
                arrays[name] = jnp.broadcast_to(options[name], (len(query), *options[name].shape[1:]))
                del options[name]

        def one_row(row_key: jax.Array, row: dict[str, jax.Array]) -> jax.Array:
            inputs = [row.pop(name) for name in ("query", "key", "value")]
            return self.attend(*inputs, dropout_rng=jax.random.fold_in(row_key, salt), **row, **options)

        by_row = {name: array.reshape(count, factor, *array.shape[1:]) for name, array in arrays.items()}
        out = jax.vmap(one_row)(rows.keys, by_row)
        return out.reshape(len(query), *out.shape[2:])
