"""What a user's function is given as `ctx`, and how the terms and metrics that it returns are read."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.typing import ArrayLike

from jaxpar._errors import InputError
from jaxpar._jaxpr import trace_state
from jaxpar._trees import PyTree
from jaxpar.metrics import Mean, Metric, Tally, Totals, divide, pack, with_fault
from jaxpar.parallel import Axis, Holds, Role, Rows, ratio, sum_type

OVERFLOW = "integer sum(s) beyond 32 bits. Give it floats instead."
_RESERVED = ("loss", "examples", "skipped", "unreadable", "step", "epoch", "learning_rate", "loss_scale")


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


@dataclass(frozen=True)
class Penalty:
    """A loss term that is one number, such as one of the parameters. It means the same as the bare number."""

    value: ArrayLike


def terms_and_metrics(result: Any) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    terms, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(metrics, Mapping):
        raise InputError(
            f"The loss returned a {type(metrics).__name__} beside its terms. Return `terms` or `(terms, metrics)`, "
            "with the metrics in a dict, such as {'accuracy': predicted == label}."
        )
    terms = terms if isinstance(terms, Mapping) else {"loss": terms}
    if not terms:
        raise InputError("The loss returned no term. Return a number, one value per example, or a dict of those.")
    for name in [*([] if list(terms) == ["loss"] else terms), *metrics]:
        if not isinstance(name, str) or name in _RESERVED or (name in terms and name in metrics):
            raise InputError(f"Rename {name!r}: terms and metrics need distinct names, and none of {_RESERVED}.")
    return terms, metrics


def read_for_training(result: Any, rows: Rows) -> tuple[dict[str, tuple[jax.Array, jax.Array]], Totals]:
    """This device's total and weight for each term, and all its sums."""
    terms, metrics = _tallies(result, rows)
    # An integer weight may have wrapped; its estimate can't.
    sums = {name: (term.sums[0], (term.estimates or term.sums)[1]) for name, term in terms.items()}
    return sums, pack(terms, metrics, rows.valid.sum(), training=True)


def read_for_evaluation(result: Any, rows: Rows) -> Totals:
    return pack(*_tallies(result, rows), rows.valid.sum(), training=False)


def with_overflows(result: PyTree, count: jax.Array, axis: Axis) -> PyTree:
    """Lets the totals in `result` tell the host how many integer sums of `ctx.sum` have wrapped."""

    def told(part: Any) -> Any:
        return with_fault(part, "ctx.sum", OVERFLOW, count * axis.is_first) if isinstance(part, Totals) else part

    return jax.tree.map(told, result, is_leaf=lambda part: isinstance(part, Totals))


def _tallies(result: Any, rows: Rows) -> tuple[dict[str, Tally], dict[str, Tally]]:
    terms, metrics = terms_and_metrics(result)
    of_terms = {name: _term(name, term, rows) for name, term in terms.items()}
    tallies = {name: _metric(f"The metric {name!r}", metric, rows) for name, metric in metrics.items()}
    return of_terms, tallies


def _term(name: str, term: Any, rows: Rows) -> Tally:
    what = f"The loss term {name!r}"
    if isinstance(term, Penalty) and (term := jnp.asarray(term.value)).ndim:
        raise InputError(f"{what} is a Penalty of shape {term.shape}. Sum it to a scalar.")
    if isinstance(term, Metric) and not isinstance(term, Mean):
        raise InputError(f"{what} is a metric. Return it in the second place: `terms, {{{name!r}: ...}}`.")
    return replace(_metric(what, term, rows), finish=_term_value)


def _term_value(sums: tuple[Any, Any]) -> float:
    return float(sums[0] / sums[1]) if sums[1] else 0.0


def _metric(what: str, metric: Any, rows: Rows) -> Tally:
    if not (isinstance(metric, (Metric, int, float)) or hasattr(metric, "shape")):
        raise InputError(f"{what} is a {type(metric).__name__}. Return a number, or one value per example.")
    if not isinstance(metric, Metric):
        value = _real_number(what, jnp.asarray(metric))
        where = rows.find(value, what, Role.RESULT)
        if not value.ndim or (where and where.holds is Holds.LOST):
            # Weighed by real rows, the shares of all devices and microbatches add up to the number itself.
            count, value = rows.valid.sum(dtype=jnp.int32), value.astype(sum_type(value.dtype))
            return Tally(((value.mean() if value.ndim else value) * count, count), divide)

    def real_rows(values: jax.Array, *, leading: bool = False) -> jax.Array:
        if leading:
            return rows.real_in_front(_real_number(what, values), what, Role.RESULT)
        return rows.real(values, rows.locate(_real_number(what, values), what, Role.RESULT))

    return (metric if isinstance(metric, Metric) else Mean(metric))._tally(real_rows)


def _real_number(what: str, values: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(values):
        raise InputError(f"{what} is complex. Return its real part or its absolute value.")
    return values
