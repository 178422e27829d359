"""Top-k accuracy and the confusion matrix. Both refuse labels outside the classes instead of miscounting them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxpar._errors import InputError, check_count
from jaxpar.metrics._kinds import Metric, RealRows, Tally, mean_tally
from jaxpar.parallel import may_wrap


def top_k(logits: ArrayLike, labels: ArrayLike, k: int = 1, *, ignore: int | None = None) -> Metric:
    """The share of labels among the `k` largest logits. Ties go to the lower class, as in `argmax`; NaN is a miss.

    Args:
        logits: `[rows, ..., classes]`.
        labels: `[rows, ...]` integers.
        ignore: A label that is left out.
    """
    check_count("k", k)
    logits = jnp.asarray(logits)
    return _TopK(logits, _checked_labels(labels, logits.shape[:-1]), k, ignore)


def confusion_matrix(
    predictions: ArrayLike,
    labels: ArrayLike,
    classes: int,
    *,
    ignore: int | None = None,
    finish: Callable[[np.ndarray], Any] | None = None,
) -> Metric:
    """Counts each pair of true and predicted class, reported as `name/true/predicted`.

    Args:
        predictions: `[rows, ...]` class numbers.
        labels: Integers of the same shape.
        ignore: A label that is left out.
        finish: Turns the int64 matrix (row = truth) into what is reported instead, as for `Sum`.
    """
    check_count("classes", classes)
    predictions = jnp.asarray(predictions)
    if jnp.issubdtype(predictions.dtype, jnp.floating):  # A probability is no class, so it is counted as a fault.
        predictions = jnp.where(predictions == jnp.round(predictions), predictions, -1)
    labels = _checked_labels(labels, predictions.shape)
    return _Confusion(predictions.astype(jnp.int32), labels, classes, ignore, finish)


def _checked_labels(labels: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    labels = jnp.asarray(labels)
    if labels.shape != shape or jnp.issubdtype(labels.dtype, jnp.floating):
        raise InputError(f"The labels must be integers of shape {shape}, not {labels.dtype} of shape {labels.shape}.")
    return labels.astype(jnp.int32)


def _counted(labels: jax.Array, ignore: int | None, real: jax.Array) -> jax.Array:
    valid = jnp.broadcast_to(real, labels.shape)
    return valid if ignore is None else valid & (labels != ignore)


def _outside(what: str, values: jax.Array, classes: int, counted: jax.Array) -> dict[str, jax.Array]:
    message = (
        f"{what}(s) outside the {classes} classes, 0 to {classes - 1}. "
        "Renumber them, give the model more classes, or pass ignore= for a label that marks unlabelled data."
    )
    return {message: jnp.sum(counted & ((values < 0) | (values >= classes)), dtype=jnp.int32)}


@dataclass(frozen=True)
class _TopK(Metric):
    logits: jax.Array
    labels: jax.Array
    k: int
    ignore: int | None

    def _tally(self, real_rows: RealRows) -> Tally:
        # Counting the classes ahead of the label needs neither a sort nor a gather.
        classes, label = jnp.arange(self.logits.shape[-1]), self.labels[..., None]
        own = jnp.where(classes == label, self.logits, 0).sum(-1, keepdims=True, dtype=self.logits.dtype)
        ahead = (self.logits > own) | ((self.logits == own) & (classes < label))
        hit = (ahead.sum(-1) < self.k) & ~jnp.isnan(self.logits).any(-1)
        counted = _counted(self.labels, self.ignore, real_rows(hit))
        return replace(mean_tally(hit, counted), faults=_outside("label", self.labels, len(classes), counted))


@dataclass(frozen=True)
class _Confusion(Metric):
    predictions: jax.Array
    labels: jax.Array
    classes: int
    ignore: int | None
    finish: Callable[[np.ndarray], Any] | None

    def _tally(self, real_rows: RealRows) -> Tally:
        cells = self.labels * self.classes + self.predictions
        counted = _counted(self.labels, self.ignore, real_rows(cells))
        matrix = (
            jnp.zeros(self.classes**2, jnp.int32).at[cells.ravel()].add(counted.ravel() * jnp.int32(1), mode="drop")
        )
        matrix = matrix.reshape(self.classes, self.classes)
        faults = _outside("label", self.labels, self.classes, counted)
        faults |= _outside("prediction", self.predictions, self.classes, counted)
        estimates = matrix.astype(float) if may_wrap(counted, counted.size) else None
        return Tally(matrix, self.finish or (lambda counts: counts), faults, estimates)
