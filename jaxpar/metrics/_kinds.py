"""The kinds of metric that a loss function can return."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpar._errors import InputError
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
        real = real_rows(jnp.where(weights != 0, values, values))  # So that the survey sees the weights too.
        return mean_tally(values, jnp.where(real, weights, jnp.zeros_like(weights)))


def mean_tally(values: jax.Array, weights: jax.Array) -> Tally:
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
