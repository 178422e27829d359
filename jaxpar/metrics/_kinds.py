"""The kinds of metric that a loss function can return."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpar._errors import InputError
from jaxpar._trees import PyTree
from jaxpar.parallel._collectives import spread, sum_type, weighted_sums

RealRows = Callable[[tuple[int, ...]], jax.Array]
"""Given an array's shape, which entries of its leading axis are real."""


@dataclass(frozen=True)
class Tally:
    """What one step adds to one metric.

    Attributes:
        sums: Arrays that add up over devices and steps.
        finish: Turns the added-up NumPy sums into a number, a vector or a dict of them.
        faults: Counts of bad inputs, by the message to raise when one isn't zero.
    """

    sums: PyTree
    finish: Callable[[Any], Any]
    faults: dict[str, jax.Array] | None = None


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
        values: `[rows, ...]`. Where the weight is 0, even a NaN is left out.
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
        valid, weights = spread(real_rows(values.shape), values.ndim), spread(weights, values.ndim)
        return Tally(weighted_sums(values, jnp.where(valid, weights, jnp.zeros_like(weights))), divide)


@dataclass(frozen=True)
class Sum(Metric):
    """Adds per-row values over all real rows, then finishes them on the host.

    Attributes:
        values: An array `[rows, ...]`, or a pytree of them. Only the leading axis is summed. Booleans and integers
            are exact, provided that one step's sum fits in 32 bits.
        finish: Gets the sums as int64 or float64 NumPy arrays. It returns a number, a vector (reported as `name/0`,
            `name/1`, ...) or a dict (`name/key`; the key "" stands for `name` itself). By default, the sums.
    """

    values: PyTree
    finish: Callable[[Any], Any] | None = None

    def _tally(self, real_rows: RealRows) -> Tally:
        def total(leaf: ArrayLike) -> jax.Array:
            values = jnp.asarray(leaf)
            dtype = sum_type(values.dtype) if jnp.issubdtype(values.dtype, jnp.floating) else jnp.int32
            return jnp.where(spread(real_rows(values.shape), values.ndim), values.astype(dtype), 0).sum(0, dtype=dtype)

        return Tally(jax.tree.map(total, self.values), self.finish or (lambda sums: sums))
