"""Batch norm over the real rows of all devices."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import errors, nnx

from jaxpar._errors import InputError
from jaxpar._internals import overwrite_variable
from jaxpar._jaxpr import with_gradient_of
from jaxpar.parallel import Axis, Holds, Padding, RowAxis, Rows, current_rows, ratio, spread, sum_type

_PIECE_BITS = 8
_MOST_ROWS = 2**15  # The sum of so many pieces of about one size still fits float32's 24 bits.


class BatchNorm(nnx.BatchNorm):
    """`nnx.BatchNorm` whose statistics weigh every real element of the global batch equally.

    It takes the same arguments. With `axis_name` and a `mask` it adds sums and counts across devices, where the stock
    layer averages the devices' means. If nothing at all is counted, it uses its running statistics and keeps them.
    Its variance is precise even where the mean is 10,000 deviations from 0, with or without `use_fast_variance`.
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
            self._keep(weights)
        return y

    def _keep(self, weights: "NormWeights") -> None:
        for variable, value in ((self.mean, weights.mean), (self.var, weights.var)):
            try:
                variable[...] = value
            except errors.TraceContextError:
                if (rows := current_rows()) is None or not (self.axis_name or rows.sites.is_survey):
                    raise
                # NNX allows no write inside a plain `jax.vmap`, but a sum over its axis isn't mapped any more.
                overwrite_variable(variable, value)


class Variance(enum.Enum):
    """How a batch's variance is computed."""

    CENTRED = enum.auto()  # Around the mean, which takes a second all-reduce.
    PIECEWISE = enum.auto()  # By `_moments_of_rows`, where whole rows count. Otherwise it is centred.
    PLAIN = enum.auto()  # As mean(x²) - mean(x)². In float32, that loses less than bfloat16 has rounded away.


class NormWeights(NamedTuple):
    mean: jax.Array
    var: jax.Array
    scale: jax.Array | None
    bias: jax.Array | None


def normalise(
    layer: Any, x: jax.Array, weights: NormWeights, mask: jax.Array | None, *, training: bool
) -> tuple[jax.Array, NormWeights]:
    """Returns the output and the new running statistics of an NNX or a Linen batch norm, whose settings are alike."""
    features = [axis % x.ndim for axis in (layer.axis if isinstance(layer.axis, tuple | list) else (layer.axis,))]
    shape = [size if axis in features else 1 for axis, size in enumerate(x.shape)]
    mean, var, scale, bias = jax.tree.map(lambda weight: weight.reshape(shape), weights)
    out_type = layer.dtype or jnp.result_type(x, *jax.tree.leaves(weights))
    fast = Variance.PLAIN if x.dtype == jnp.bfloat16 else Variance.PIECEWISE
    x, variance = jnp.asarray(x, sum_type(out_type)), fast if layer.use_fast_variance else Variance.CENTRED

    rows = current_rows()
    where = rows.locate(x, "BatchNorm's input") if training and rows is not None else None
    if rows is not None and where is not None and where.holds is Holds.UNKNOWN:
        running = rows.sites.statistics(weights.mean, weights.var)
        x = where.marked if mask is None else jnp.where(mask, where.marked, where.marked)
        weights = weights._replace(mean=running[0], var=running[1])
    elif training:
        batch_mean, batch_var, count = batch_statistics(x, features, mask, rows, where, layer.axis_name, variance)
        momentum = momentum_of(layer.momentum, rows, x.dtype)
        is_unbiased = getattr(layer, "is_unbiased", False)  # PyTorch keeps that variance, and Flax the biased one.
        kept_var = batch_var * (count / jnp.maximum(count - 1, 1)) if is_unbiased else batch_var
        weights = weights._replace(
            mean=_tracked(weights.mean, batch_mean, count, momentum),
            var=_tracked(weights.var, kept_var, count, momentum),
        )
        mean, var = jnp.where(count > 0, batch_mean, mean), jnp.where(count > 0, batch_var, var)

    factor = jax.lax.rsqrt(var + layer.epsilon) * (1 if scale is None else scale)
    shift = 0 if bias is None else bias
    y = (x - mean) * factor + shift
    if variance is not Variance.CENTRED:
        # One product and one sum spare the gradient a pass over `x`. They lose about what rounding `x` has lost.
        spared = x * factor + (shift - mean * factor)
        y = spared if variance is Variance.PLAIN else with_gradient_of(spared, y)
    return jnp.asarray(y, out_type), weights


def momentum_of(own: Any, rows: Rows | None, dtype: Any) -> jax.Array:
    own = jnp.asarray(own, dtype)
    return own if rows is None or rows.momentum is None else jnp.where(rows.momentum >= 0, rows.momentum, own)


def batch_statistics(
    x: jax.Array,
    features: list[int],
    mask: jax.Array | None,
    rows: Rows | None,
    where: RowAxis | None,
    axis_name: Any,
    variance: Variance,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean, the biased variance and the number of elements behind them, all broadcastable to `x`."""
    reduced = tuple(axis for axis in range(x.ndim) if axis not in features)
    own_total, across = _summing(axis_name, x, reduced, rows, where)

    def total(values: jax.Array) -> jax.Array:
        return own_total(values if mask is None else jnp.where(jnp.asarray(mask, bool), values, 0))

    def means(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the arrays' means and the count. Stacked, they share one all-reduce in each direction."""
        if rows is None or not is_whole_rows:
            sums = across(jnp.stack([total(each) for each in (*arrays, jnp.ones_like(x))]))
            return ratio(sums[:-1], sums[-1]), sums[-1]
        count = rows.count.astype(x.dtype) * (math.prod(x.shape[a] for a in reduced) // len(rows.valid))
        return ratio(across(jnp.stack([total(each) for each in arrays])), count), count

    is_whole_rows = where is not None and where.holds is Holds.LOCAL and mask is None
    if variance is Variance.PLAIN:
        (mean, squares), count = means(x, x * x)
        return mean, jnp.maximum(squares - mean * mean, 0), count
    if variance is Variance.PIECEWISE and is_whole_rows:
        assert rows is not None and where is not None
        if len(rows.valid) * rows.axis.programs <= _MOST_ROWS:
            (mean, squares), count = means(x, x * x)
            precise_mean, precise_var = _moments_by_row(x, reduced, rows, where)
            mean = with_gradient_of(mean, precise_mean)
            return mean, with_gradient_of(squares - mean * mean, precise_var), count
    (mean,), count = means(x)
    offset, squares = means(x - mean, jnp.square(x - mean))[0]  # The offset is what the first sum has rounded away.
    return mean + offset, jnp.maximum(squares - offset * offset, 0), count


def _moments_by_row(x: jax.Array, reduced: tuple[int, ...], rows: Rows, where: RowAxis) -> list[jax.Array]:
    def add_rows(values: jax.Array) -> jax.Array:
        real = spread(rows.valid, values.ndim - where.axis - 2)
        return rows.axis.sum(jnp.where(real, values, 0).sum(where.axis + 2))

    unfolded, count = where.unfolded(x, len(rows.valid)), rows.count.astype(x.dtype)
    return [each.squeeze(where.axis) for each in _moments_of_rows(unfolded, _within(reduced, where), add_rows, count)]


def _within(reduced: tuple[int, ...], where: RowAxis) -> tuple[int, ...]:
    """The axes of the unfolded array that are reduced within each row."""
    at = where.axis
    return *(axis + 2 * (axis > at) for axis in reduced if axis != at), at, at + 2


def _summing(
    axis_name: Any, x: jax.Array, reduced: tuple[int, ...], rows: Rows | None, where: RowAxis | None
) -> tuple[Callable[[jax.Array], jax.Array], Callable[[jax.Array], jax.Array]]:
    """Returns two functions: one adds up the real elements of an array like `x`, and one adds across devices."""
    if rows is None or where is None:
        return lambda values: values.sum(reduced, keepdims=True), Axis(axis_name).sum
    if (where.holds is Holds.LOST and rows.padding is not Padding.NONE) or (
        where.holds is Holds.MAPPED and axis_name is None
    ):
        raise InputError(
            f"BatchNorm's {x.shape} input has no axis of rows, so it can't see the batch. Under a vmap over the "
            "examples, give the vmap and the layer the same axis_name."
        )
    if where.holds in (Holds.LOCAL, Holds.GATHERED) and where.axis not in reduced:
        raise InputError(f"BatchNorm's feature axis is the batch axis of its {x.shape} input. Set its axis.")

    def by_row(values: jax.Array) -> jax.Array:
        # Padding is dropped from each row's sum, which costs next to nothing.
        unfolded, at = where.unfolded(values, len(rows.valid)), where.axis
        sums = unfolded.sum(_within(reduced, where), keepdims=True)
        return jnp.where(spread(rows.valid, sums.ndim - at - 1), sums, 0).sum((at, at + 1))

    if where.holds is Holds.LOCAL:
        return by_row, rows.axis.sum
    real, maps = rows.real(x, where), Axis(axis_name if where.maps else None)
    return lambda values: jnp.where(real, values, 0).sum(reduced, keepdims=True), lambda s: rows.axis.sum(maps.sum(s))


def _tracked(running: jax.Array, value: jax.Array, count: jax.Array, momentum: jax.Array) -> jax.Array:
    old = running.reshape(value.shape)
    new = jnp.where(count > 0, momentum * old + (1 - momentum) * value, old)
    return jax.lax.stop_gradient(new).reshape(running.shape).astype(running.dtype)


def _moments_of_rows(
    x: jax.Array, within: tuple[int, ...], add_rows: Callable[[jax.Array], jax.Array], rows: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The mean and the biased variance of `x`, with no gradient, from one sum across devices.

    mean(x²) - mean(x)² is mostly rounding once the mean is a few thousand deviations from 0, and subtracting the mean
    first would take a second all-reduce. So each row measures its own mean and variance, and the rows' means and their
    squares are added up in *pieces* of so few bits that those sums are exact.

    Args:
        within: The axes that hold one row's elements.
        add_rows: For arrays of one value for each row, stacked on a new leading axis: their sums over the real rows.
        rows: How many those are.
    """
    x = jax.lax.stop_gradient(x)
    own = x.mean(within, keepdims=True)
    *leading, last = _pieces(own)
    sums = add_rows(jnp.stack([*leading, last + jnp.square(x - own).mean(within, keepdims=True)]))

    centre = ratio(sums[0] + sums[1] + sums[2], rows)
    # Piece by piece and from the largest down, so that all which cancels does so before anything is rounded.
    excess = sums - rows * jnp.stack(_pieces(centre))
    offset, squares = (ratio(excess[at] + excess[at + 1] + excess[at + 2], rows) for at in (0, 3))
    return centre + offset, jnp.maximum(squares - (2 * centre + offset) * offset, 0)


def _pieces(x: jax.Array) -> list[jax.Array]:
    """Three arrays that add up to `x`, then three that add up to 40 bits of its square. Only each third is long."""
    head, near, square_head, square_near = (
        jax.lax.reduce_precision(value, jnp.finfo(x.dtype).nexp, bits - 1)
        for value in (x, x * x)
        for bits in (_PIECE_BITS, 2 * _PIECE_BITS)
    )
    tail = x - head
    square_rest = (head * head - square_near) + 2 * head * tail + tail * tail  # Only the last product is rounded.
    return [head, near - head, x - near, square_head, square_near - square_head, square_rest]
