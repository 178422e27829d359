"""The kinds of metric that a loss function can return.

Those for classes refuse a label that is no class, where they would otherwise miscount it.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxpar._errors import InputError, check_count, shorten
from jaxpar._trees import PyTree
from jaxpar.parallel import may_wrap, spread, sum_type, weighted_sums


class RealRows(Protocol):
    def __call__(self, values: jax.Array, *, leading: bool = False) -> jax.Array:
        """Booleans that broadcast to `values`, True on real rows. `leading` insists that those are on axis 0."""


@dataclass(frozen=True)
class Tally:
    """What one step adds to one metric.

    Attributes:
        sums: Arrays that add up over devices and steps.
        finish: Turns the added-up NumPy sums into a number, a vector or a dict of them.
        faults: Counts of bad inputs, by the message to raise when one isn't zero.
        estimates: The same sums in floats, where an integer one may wrap. They tell the host how often it did.
    """

    sums: PyTree
    finish: Callable[[Any], Any]
    faults: dict[str, jax.Array] | None = None
    estimates: PyTree = None


class Metric(abc.ABC):
    @abc.abstractmethod
    def _tally(self, real_rows: RealRows) -> Tally: ...


def divide(sums: tuple[Any, Any]) -> float:
    total, weight = sums
    return float(total / weight) if weight else float("nan")


@dataclass(frozen=True)
class Mean(Metric):
    """Σ values·weights / Σ weights over the real rows of the global batch, as a loss term or a metric.

    Attributes:
        values: `[rows, ...]`. Where the weight is 0, even a NaN is left out of the mean. It still reaches the
            gradient of what computed it, so replace a missing target before the error is taken.
        weights: The shape of `values` or of its leading axes: a token or pixel mask, or one weight per row.
            No gradient flows into them. With no weight at all, a term is 0 and a metric is NaN.
    """

    values: ArrayLike
    weights: ArrayLike = True

    def _tally(self, real_rows: RealRows) -> Tally:
        values, weights = jnp.asarray(self.values), jnp.asarray(self.weights)
        if weights.ndim > values.ndim or any(
            w not in (1, v) for w, v in zip(weights.shape, values.shape, strict=False)
        ):
            raise InputError(
                f"Mean got values of shape {values.shape} and weights of shape {weights.shape}. "
                "The weights need the shape of the values, or of their leading axes."
            )
        weights = spread(weights, values.ndim)
        real = real_rows(jnp.where(weights != 0, values, values))  # The weights may be what holds the rows.
        return _mean_tally(values, jnp.where(real, weights, jnp.zeros_like(weights)))


def _mean_tally(values: jax.Array, weights: jax.Array) -> Tally:
    estimates = weighted_sums(values, weights.astype(float)) if may_wrap(weights, values.size) else None
    return Tally(weighted_sums(values, weights), divide, estimates=estimates)


@dataclass(frozen=True)
class Sum(Metric):
    """Adds per-row values over all real rows, then finishes them on the host.

    Attributes:
        values: An array `[rows, ...]`, or a pytree of them. Only the leading axis is summed. Booleans and integers
            are exact.
        finish: Gets the sums as int64 or float64 NumPy arrays. It returns a number, a vector (reported as `name/0`,
            `name/1`, ...) or a dict (`name/key`; the key "" stands for `name` itself). By default, the sums.
    """

    values: PyTree
    finish: Callable[[Any], Any] | None = None

    def _tally(self, real_rows: RealRows) -> Tally:
        def real(leaf: ArrayLike) -> jax.Array:
            values = jnp.asarray(leaf)
            return jnp.where(real_rows(values, leading=True), values, jnp.zeros_like(values))

        def total(values: jax.Array) -> jax.Array:
            dtype = sum_type(values.dtype) if jnp.issubdtype(values.dtype, jnp.floating) else jnp.int32
            return values.astype(dtype).sum(0, dtype=dtype)

        values = jax.tree.map(real, self.values)
        wraps = any(may_wrap(leaf, len(leaf)) for leaf in jax.tree.leaves(values))
        estimates = jax.tree.map(lambda leaf: leaf.astype(float).sum(0), values) if wraps else None
        return Tally(jax.tree.map(total, values), self.finish or (lambda sums: sums), estimates=estimates)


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
    names: Sequence[str] | None = None,
    ignore: int | None = None,
    finish: Callable[[np.ndarray], Any] | None = None,
) -> Metric:
    """Counts each pair of true and predicted class, reported as `name/true/predicted`. The report draws it.

    Args:
        predictions: `[rows, ...]` class numbers.
        labels: Integers of the same shape.
        names: The classes' names, which stand in place of their numbers.
        ignore: A label that is left out.
        finish: Turns the int64 matrix (row = truth) into what is reported instead, as for `Sum`.
    """
    check_count("classes", classes)
    if names is not None:
        shown = [str(name) for name in names]
        if isinstance(names, str) or not len(shown) == len(set(shown) - {""}) == classes:
            raise InputError(f"names must be {classes} different names, one for each class, not {shorten(shown)}.")
        if finish is not None:
            raise InputError("finish replaces the matrix that names are for. For both, return two metrics.")
        finish = functools.partial(_named_cells, shown)
    predictions = jnp.asarray(predictions)
    if jnp.issubdtype(predictions.dtype, jnp.floating):  # A probability is no class, so it is counted as a fault.
        predictions = jnp.where(predictions == jnp.round(predictions), predictions, -1)
    labels = _checked_labels(labels, predictions.shape)
    return _Confusion(predictions.astype(jnp.int32), labels, classes, ignore, finish)


def _named_cells(names: list[str], matrix: np.ndarray) -> dict[str, dict[str, int]]:
    return {name: dict(zip(names, row, strict=True)) for name, row in zip(names, matrix.tolist(), strict=True)}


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
        return replace(_mean_tally(hit, counted), faults=_outside("label", self.labels, len(classes), counted))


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
        ones = counted.ravel() * jnp.int32(1)
        matrix = jnp.zeros(self.classes**2, jnp.int32).at[cells.ravel()].add(ones, mode="drop")
        matrix = matrix.reshape(self.classes, self.classes)
        faults = _outside("label", self.labels, self.classes, counted)
        faults |= _outside("prediction", self.predictions, self.classes, counted)
        estimates = matrix.astype(float) if may_wrap(counted, counted.size) else None
        return Tally(matrix, self.finish or (lambda counts: counts), faults, estimates)
