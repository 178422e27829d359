"""The optional last argument of a loss, a predict function or `after_step`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from jaxpar._errors import InputError
from jaxpar._jaxpr import trace_state
from jaxpar._trees import PyTree
from jaxpar.parallel import Rows, ratio, sum_type


class StepContext:
    """What `after_step` may know about its step. A loss gets a `Context`, which has the rows as well.

    Attributes:
        key: One key per step, the same on every device. Use it for draws that the whole batch shares.
        step: The steps taken before this one.
        training: A Python bool: False in `evaluate` and `predict`, where the keys don't depend on the step.
        scalars: The values last given to `Trainer.set_scalar`.
    """

    def __init__(
        self, key: jax.Array, step: jax.Array, training: bool, scalars: Mapping[str, jax.Array], ema: Callable[[], Any]
    ) -> None:
        self.key, self.step, self.training, self.scalars, self._ema = key, step, training, scalars, ema

    @property
    def ema(self) -> Any:
        """The averaged model as the previous step left it, in eval mode. No gradient reaches its weights."""
        return self._ema()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in ("valid", "keys", "index", "gather", "sum", "mean"):
                raise InputError(f"after_step has no rows, so no ctx.{name}. Let the loss keep them in a variable.")
            raise AttributeError(f"ctx has no attribute {name!r}")


class Context(StepContext):
    """What a function may know about its step. *Local* rows are those of the `batch` that it was given.

    It has `key`, `step`, `training`, `scalars` and `ema`, and:

    Attributes:
        valid: `[local rows]` booleans, False on padding.
        keys: `[local rows]` PRNG keys, the same for a row wherever it sits. Draw with `jax.vmap`.
        index: `[local rows]`, each row's place in what `gather` returns. Padding points at a real row.
    """

    def __init__(self, step: StepContext, rows: Rows, keys: jax.Array, gathered_rows: int) -> None:
        vars(self).update(vars(step))
        self.valid, self.keys, self._rows, self._trace = rows.valid, keys, rows, trace_state()
        # XLA drops all of this unless `gather` or `index` is used.
        all_valid = rows.axis.gather(rows.valid)
        self._real_first = jnp.argsort(~all_valid, stable=True)[:gathered_rows]
        self._index = rows.axis.own(jnp.maximum(jnp.cumsum(all_valid, dtype=jnp.int32) - 1, 0))

    @property
    def index(self) -> jax.Array:
        return self._index

    def sum(self, x: PyTree) -> PyTree:
        """From `[local rows, ...]` to `[...]`: the sum over the real rows of all devices. Differentiable.

        Floats are added in at least float32, and booleans are counted. An integer sum that passes 32 bits is an error.
        """
        leaves, structure = jax.tree.flatten(x)
        leaves = [jnp.asarray(leaf) for leaf in leaves]
        counts = {n: leaf.astype(float) for n, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.integer)}
        sums, estimates = self._rows.axis.sum(
            jax.tree.map(lambda leaf: self._own_sum(leaf, "sum")[0], (leaves, counts))
        )
        is_inside = trace_state() != self._trace
        for n in (n for n in counts if sums[n].dtype.itemsize == 4):
            has_wrapped = (jnp.abs(estimates[n] - sums[n]) > 2.0**30).any()
            (self._check_inside if is_inside else self._rows.overflows.append)(has_wrapped)
        return jax.tree.unflatten(structure, sums)

    def _check_inside(self, has_wrapped: jax.Array) -> None:
        """Only `checkify` can bring a value out of a scan or a `vmap`."""
        checkify.debug_check(~has_wrapped, "ctx.sum")

    def mean(self, x: PyTree) -> PyTree:
        """Like `sum`, divided by the number of real rows."""
        leaves, structure = jax.tree.flatten(x)
        sums = self._rows.axis.sum([self._own_sum(jnp.asarray(leaf) * 1.0, "mean") for leaf in leaves])
        return jax.tree.unflatten(structure, [ratio(total, count) for total, count in sums])

    def _own_sum(self, x: jax.Array, what: str) -> tuple[jax.Array, jax.Array]:
        real = self._rows.real_in_front(x, f"The input of ctx.{what}")
        return self._sum_rows(x, real), jnp.broadcast_to(real.ravel(), len(x)).sum()

    @staticmethod
    def _sum_rows(x: jax.Array, real: Any) -> jax.Array:
        return jnp.where(real, x, 0).sum(0, dtype=sum_type(x.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else None)

    def gather(self, x: PyTree) -> PyTree:
        """From `[local rows, ...]` to exactly `batch_size` rows of all devices, real ones first. Differentiable.

        `gather(valid)` tells which are real. If the sampler has `padded_rows`, that count stands for `batch_size`.
        A function that is given the real rows alone, since it crosses rows by itself, gets only those here too.
        """
        return jax.tree.map(lambda leaf: self._gathered(jnp.asarray(leaf)), x)

    def _gathered(self, x: jax.Array) -> jax.Array:
        self._rows.require_leading(x, "The input of ctx.gather", "Move the batch axis to the front.")
        return self._rows.axis.gather(x)[self._real_first]


UserFunction = Callable[[Any, PyTree, Context], Any]


def with_context(fn: Callable[..., Any], role: str, takes: tuple[str, ...] = ("model", "batch")) -> Callable[..., Any]:
    """`fn` as a function of what it `takes` and ctx. It gets ctx if it names it, or needs one more argument."""
    listed = ", ".join(takes)
    if not callable(fn):
        raise InputError(f"The {role} must be a function of ({listed}), not {fn!r}.")
    signature, standing_in = inspect.signature(fn), functools.wraps(fn, assigned=(), updated=())
    if "ctx" in signature.parameters and signature.parameters["ctx"].kind != inspect.Parameter.POSITIONAL_ONLY:
        return standing_in(lambda *arguments: fn(*arguments[:-1], ctx=arguments[-1]))
    for count in (len(takes), len(takes) + 1):
        try:
            signature.bind(*range(count))
        except TypeError:
            continue
        return standing_in(lambda *arguments: fn(*arguments[:count]))  # noqa: B023
    raise InputError(f"The {role} must take ({listed}) or ({listed}, ctx), but it takes {signature}.")
