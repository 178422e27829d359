"""Batch norm over the real rows of all devices."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpar._errors import InputError
from jaxpar.nn._rows import Rows, current_rows, valid_for
from jaxpar.parallel._collectives import Axis, ratio, spread, sum_type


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
        features = [axis % x.ndim for axis in (self.axis if isinstance(self.axis, tuple | list) else (self.axis,))]
        shape = [size if axis in features else 1 for axis, size in enumerate(x.shape)]
        scale, bias = (None if p is None else p[...].reshape(shape) for p in (self.scale, self.bias))
        out_type = self.dtype or jnp.result_type(x, self.mean[...], *(p for p in (scale, bias) if p is not None))
        x = jnp.asarray(x, sum_type(out_type))

        if use_running_average:
            mean, var = self.mean[...].reshape(shape), self.var[...].reshape(shape)
        else:
            rows = current_rows()
            mean, var, count = self._statistics(x, features, mask, rows)
            momentum = jnp.asarray(self.momentum, x.dtype)
            if rows is not None and rows.momentum is not None:
                momentum = jnp.where(jnp.isnan(rows.momentum), momentum, rows.momentum)
            mean = _track(self.mean, mean, count, momentum)
            var = _track(self.var, var, count, momentum)

        factor = jax.lax.rsqrt(var + self.epsilon)
        y = (x - mean) * (factor if scale is None else factor * scale)
        return jnp.asarray(y if bias is None else y + bias, out_type)

    def _statistics(
        self, x: jax.Array, features: list[int], mask: jax.Array | None, rows: Rows | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The mean, the biased variance and the number of elements behind them, all broadcastable to `x`."""
        reduced = tuple(axis for axis in range(x.ndim) if axis not in features)
        axis = Axis(self.axis_name) if rows is None else rows.axis
        counted = None if mask is None else jnp.asarray(mask, bool)
        if rows is not None:
            if 0 in features:
                raise InputError(f"BatchNorm's feature axis is the batch axis of its {x.shape} input. Set its axis.")
            valid = spread(valid_for(rows.valid, x.shape, "BatchNorm's input"), x.ndim)
            counted = valid if counted is None else valid & counted

        def total(values: jax.Array) -> jax.Array:
            return (values if counted is None else jnp.where(counted, values, 0)).sum(reduced, keepdims=True)

        # Stacked, so that each layer costs one all-reduce in each direction.
        sums = [total(x), total(x * x)] if self.use_fast_variance else [total(x)]
        if rows is not None and mask is None:
            first, *second = axis.sum(jnp.stack(sums))
            count = rows.count.astype(x.dtype) * (math.prod(x.shape[a] for a in reduced) // len(rows.valid))
        else:
            first, *second, count = axis.sum(jnp.stack([*sums, total(jnp.ones_like(x))]))
        mean = ratio(first, count)
        if self.use_fast_variance:
            return mean, jnp.maximum(ratio(second[0], count) - mean * mean, 0), count
        return mean, ratio(axis.sum(total(jnp.square(x - mean))), count), count


def _track(running: nnx.Variable, value: jax.Array, count: jax.Array, momentum: jax.Array) -> jax.Array:
    """Moves a running statistic towards `value`, and returns the statistic to normalise with."""
    stored = running[...]
    old = stored.reshape(value.shape)
    new = jnp.where(count > 0, momentum * old + (1 - momentum) * value, old)
    running[...] = jax.lax.stop_gradient(new).reshape(stored.shape).astype(stored.dtype)
    return jnp.where(count > 0, value, old)
