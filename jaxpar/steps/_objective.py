"""Reading what a loss function returns: terms to minimise, and metrics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpar._errors import InputError
from jaxpar.metrics._kinds import Mean, Metric, Tally
from jaxpar.parallel._collectives import sum_type
from jaxpar.parallel._rows import valid_for

_RESERVED = ("loss", "examples", "skipped", "unreadable", "step", "epoch", "learning_rate", "loss_scale")


@dataclass(frozen=True)
class Penalty:
    """A scalar loss term that depends on the parameters alone, such as an L2 norm. It counts once per step."""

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
        raise InputError("The loss returned no term. Return one value per example, or a dict of such terms.")
    for name in [*([] if list(terms) == ["loss"] else terms), *metrics]:
        if not isinstance(name, str) or name in _RESERVED or (name in terms and name in metrics):
            raise InputError(f"Rename {name!r}: terms and metrics need distinct names, and none of {_RESERVED}.")
    return terms, metrics


def tally(result: Any, valid: jax.Array) -> tuple[dict[str, Tally], dict[str, Tally]]:
    """This device's sums for each term, as (total, weight), and for each metric."""
    terms, metrics = terms_and_metrics(result)
    return (
        {name: _term(name, term, valid) for name, term in terms.items()},
        {name: _metric(f"The metric {name!r}", metric, valid) for name, metric in metrics.items()},
    )


def _term(name: str, term: Any, valid: jax.Array) -> Tally:
    what = f"The loss term {name!r}"
    if isinstance(term, Penalty):
        value = jnp.asarray(term.value)
        if value.ndim:
            raise InputError(f"{what} is a Penalty of shape {value.shape}. Sum it to a scalar.")
        # Weighed by real rows, the shares of all devices and microbatches add up to one penalty.
        rows = valid.sum(dtype=jnp.int32)
        sums = (value.astype(sum_type(value.dtype)) * rows, rows)
    elif isinstance(term, Metric) and not isinstance(term, Mean):
        raise InputError(f"{what} is a metric. Return it in the second place: `terms, {{{name!r}: ...}}`.")
    else:
        sums = _metric(what, term, valid).sums
    return Tally(sums, lambda sums: float(sums[0] / sums[1]) if sums[1] else 0.0)


def _metric(what: str, metric: Any, valid: jax.Array) -> Tally:
    def real_rows(shape: tuple[int, ...]) -> jax.Array:
        if not shape:
            raise InputError(
                f"{what} is a scalar, so it has averaged the padding in. Return one value per example (drop the "
                ".mean()), or jaxpar.Mean(values, weights). For a term of the parameters alone, use jaxpar.Penalty."
            )
        return valid_for(valid, shape, what)

    if not (isinstance(metric, (Metric, int, float)) or hasattr(metric, "shape")):
        raise InputError(f"{what} is a {type(metric).__name__}. Return an array with one value per example.")
    return (metric if isinstance(metric, Metric) else Mean(metric))._tally(real_rows)
