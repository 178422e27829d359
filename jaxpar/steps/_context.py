"""The optional third argument of a loss or predict function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxpar._errors import InputError
from jaxpar._trees import PyTree
from jaxpar.parallel._collectives import Axis


class Context:
    """What a function may know about its step. *Local* rows are those of the `batch` that it was given.

    Attributes:
        valid: `[local rows]` booleans, False on padding.
        keys: `[local rows]` PRNG keys, the same for a row wherever it sits. Draw with `jax.vmap`.
        key: One key per step, the same on every device. Use it for draws that the whole batch shares.
        step: The steps taken before this one.
        training: A Python bool: False in `evaluate` and `predict`, where the keys don't depend on the step.
        index: `[local rows]`, each row's place in what `gather` returns. Padding points at a real row.
        scalars: The values last given to `Trainer.set_scalar`.
    """

    def __init__(
        self,
        *,
        valid: jax.Array,
        keys: jax.Array,
        key: jax.Array,
        step: jax.Array,
        training: bool,
        scalars: Mapping[str, jax.Array],
        axis: Axis,
        rows: int,
    ) -> None:
        self.valid, self.keys, self.key = valid, keys, key
        self.step, self.training, self.scalars = step, training, scalars
        self._axis = axis
        # XLA drops all of this unless `gather` or `index` is used.
        all_valid = axis.gather(valid)
        self._real_first = jnp.argsort(~all_valid, stable=True)[:rows]
        self.index = axis.own(jnp.maximum(jnp.cumsum(all_valid, dtype=jnp.int32) - 1, 0))

    def gather(self, x: PyTree) -> PyTree:
        """From `[local rows, ...]` to exactly `batch_size` rows of all devices, real ones first. Differentiable.

        `gather(valid)` tells which are real. With `accumulate=k`, it gives one microbatch: ⌈batch_size / k⌉ rows.
        If the sampler has `padded_rows`, that count stands for `batch_size`.
        """

        def gathered(rows: jax.Array) -> jax.Array:
            if rows.shape[:1] != self.valid.shape:
                raise InputError(
                    f"ctx.gather needs the {len(self.valid)} local rows first, but got shape {rows.shape}."
                )
            return self._axis.gather(rows)[self._real_first]

        return jax.tree.map(gathered, x)


def with_context(fn: Callable[..., Any], role: str) -> Callable[[Any, PyTree, Context], Any]:
    """`fn` as a function of (model, batch, ctx). It gets ctx if it names it, or needs a third argument."""
    if not callable(fn):
        raise InputError(f"The {role} must be a function of (model, batch), not {fn!r}.")
    signature = inspect.signature(fn)
    if "ctx" in signature.parameters and signature.parameters["ctx"].kind != inspect.Parameter.POSITIONAL_ONLY:
        return lambda model, batch, ctx: fn(model, batch, ctx=ctx)
    for count in (2, 3):
        try:
            signature.bind(*range(count))
        except TypeError:
            continue
        return fn if count == 3 else lambda model, batch, ctx: fn(model, batch)
    raise InputError(f"The {role} must take (model, batch) or (model, batch, ctx), but it takes {signature}.")
