"""Batch norm over the real rows of all devices."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpar._errors import InputError
from jaxpar.parallel._collectives import Axis, ratio, spread, sum_type
from jaxpar.parallel._rows import Rows, current_rows, fold_factor


class BatchNorm(nnx.BatchNorm):
    """`nnx.BatchNorm` whose statistics weigh every real element of the global batch equally.

    It takes the same arguments. With `axis_name` and a `mask` it adds sums and counts across devices, where the stock
    layer averages the devices' means. If nothing at all is counted, it uses its running statistics and keeps them.
    """

    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        if use_running_average is None or getattr(self, "pinned_eval", False):
            use_running_average = self.use_running_average
        scale, bias = (None if param is None else param[...] for param in (self.scale, self.bias))
        weights = NormWeights(self.mean[...], self.var[...], scale, bias)
        y, weights = normalise(self, x, weights, mask, training=not use_running_average)
        if not use_running_average:
            self.mean[...], self.var[...] = weights.mean, weights.var
        return y


class NormWeights(NamedTuple):
    mean: jax.Array
    var: jax.Array
    scale: jax.Array | None
    bias: jax.Array | None


def normalise(
    layer: Any, x: jax.Array, weights: NormWeights, mask: jax.Array | None, *, training: bool
) -> tuple[jax.Array, NormWeights]:
    """The output and the new running statistics. NNX and Linen name their settings alike, so `layer` may be either."""
    features = [axis % x.ndim for axis in (layer.axis if isinstance(layer.axis, tuple | list) else (layer.axis,))]
    shape = [size if axis in features else 1 for axis, size in enumerate(x.shape)]
    mean, var, scale, bias = jax.tree.map(lambda weight: weight.reshape(shape), weights)
    out_type = layer.dtype or jnp.result_type(x, *jax.tree.leaves(weights))
    x = jnp.asarray(x, sum_type(out_type))

    if training:
        rows = current_rows()
        batch_mean, batch_var, count = _statistics(layer, x, features, mask, rows)
        momentum = jnp.asarray(layer.momentum, x.dtype)
        if rows is not None and rows.momentum is not None:
            momentum = jnp.where(jnp.isnan(rows.momentum), momentum, rows.momentum)
        weights = weights._replace(
            mean=_tracked(weights.mean, batch_mean, count, momentum),
            var=_tracked(weights.var, batch_var, count, momentum),
        )
        mean, var = jnp.where(count > 0, batch_mean, mean), jnp.where(count > 0, batch_var, var)

    factor = jax.lax.rsqrt(var + layer.epsilon) * (1 if scale is None else scale)
    shift = 0 if bias is None else bias
    # One product and one sum spare the gradient a pass over `x`. Like the fast variance, they lose a few bits.
    y = x * factor + (shift - mean * factor) if layer.use_fast_variance else (x - mean) * factor + shift
    return jnp.asarray(y, out_type), weights


def _statistics(
    layer: Any, x: jax.Array, features: list[int], mask: jax.Array | None, rows: Rows | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean, the biased variance and the number of elements behind them, all broadcastable to `x`."""
    reduced = tuple(axis for axis in range(x.ndim) if axis not in features)
    axis = Axis(layer.axis_name) if rows is None else rows.axis
    if rows is not None and 0 in features:
        raise InputError(f"BatchNorm's feature axis is the batch axis of its {x.shape} input. Set its axis.")

    def total(values: jax.Array) -> jax.Array:
        if mask is not None:
            values = jnp.where(jnp.asarray(mask, bool), values, 0)
        if rows is None:
            return values.sum(reduced, keepdims=True)
        # Padding is dropped from each row's sum, which costs next to nothing.
        folded = values.reshape(
            len(rows.valid), fold_factor(x.shape, len(rows.valid), "BatchNorm's input"), *x.shape[1:]
        )
        by_row = folded.sum(tuple(1 + axis for axis in reduced), keepdims=True)
        return jnp.where(spread(rows.valid, by_row.ndim), by_row, 0).sum(0)

    # Stacked, so that each layer costs one all-reduce in each direction.
    sums = [total(x), total(x * x)] if layer.use_fast_variance else [total(x)]
    if rows is not None and mask is None:
        first, *second = axis.sum(jnp.stack(sums))
        count = rows.count.astype(x.dtype) * (math.prod(x.shape[a] for a in reduced) // len(rows.valid))
    else:
        first, *second, count = axis.sum(jnp.stack([*sums, total(jnp.ones_like(x))]))
    mean = ratio(first, count)
    if layer.use_fast_variance:
        return mean, jnp.maximum(ratio(second[0], count) - mean * mean, 0), count
    return mean, ratio(axis.sum(total(jnp.square(x - mean))), count), count


def _tracked(running: jax.Array, value: jax.Array, count: jax.Array, momentum: jax.Array) -> jax.Array:
    old = running.reshape(value.shape)
    new = jnp.where(count > 0, momentum * old + (1 - momentum) * value, old)
    return jax.lax.stop_gradient(new).reshape(running.shape).astype(running.dtype)
