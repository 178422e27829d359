"""Reading what a loss function returns: terms to minimise, and metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpar._errors import InputError
from jaxpar._trees import PyTree
from jaxpar.metrics import Mean, Metric, Tally, Totals, divide, pack, with_fault
from jaxpar.parallel import Axis, Holds, Role, Rows, sum_type

OVERFLOW = "integer sum(s) beyond 32 bits. Give it floats instead."
_RESERVED = ("loss", "examples", "skipped", "unreadable", "step", "epoch", "learning_rate", "loss_scale")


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
