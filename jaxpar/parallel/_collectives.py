"""Means over a padded, split batch.

Sums and counts are added across devices first and divided once, so a device
with fewer real rows weighs less, and one with none weighs nothing.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxpar._trees import PyTree

LANE_AXIS = "jaxpar_lanes"
"""The mapped axis under `exact=`, where traced code is the program of one lane and not of one device."""


@dataclass(frozen=True)
class Axis:
    """The batch axis as traced code sees it.

    Attributes:
        name: The mapped axis, when the code is one device's program. None when it sees global arrays.
        split: For global arrays, how their rows are split over the devices.
    """

    name: Hashable | None = None
    split: NamedSharding | None = None

    @property
    def programs(self) -> int:
        """How many copies of the traced code run side by side."""
        return 1 if self.name is None else jax.lax.axis_size(self.name)

    @property
    def is_first(self) -> jax.Array | bool:
        """True in exactly one of the copies of the traced code."""
        return True if self.name is None else jax.lax.axis_index(self.name) == 0

    def sum(self, partial_sums: PyTree) -> PyTree:
        return partial_sums if self.name is None else jax.lax.psum(partial_sums, self.name)

    def max(self, partial_maxima: PyTree) -> PyTree:
        return partial_maxima if self.name is None else jax.lax.pmax(partial_maxima, self.name)

    def gather(self, rows: jax.Array) -> jax.Array:
        """Joins every device's rows, in the order of the devices."""
        if self.name is not None:
            return jax.lax.all_gather(rows, self.name, tiled=True)
        if self.split is None:
            return rows
        # Unless the input is pinned too, XLA takes it to be whole, and every device then computes the whole batch.
        return jax.lax.with_sharding_constraint(self.own(rows), NamedSharding(self.split.mesh, PartitionSpec()))

    def own(self, gathered: jax.Array) -> jax.Array:
        """Takes this device's own rows out of gathered ones."""
        if self.name is None:
            return gathered if self.split is None else jax.lax.with_sharding_constraint(gathered, self.split)
        rows = len(gathered) // self.programs
        return jax.lax.dynamic_slice_in_dim(gathered, jax.lax.axis_index(self.name) * rows, rows)


def sum_type(dtype: DTypeLike) -> jnp.dtype:
    """The type that values of this type are added in, which is at least float32."""
    return jnp.promote_types(dtype, jnp.float32)


def spread(leading: ArrayLike, ndim: int) -> jax.Array:
    """Appends axes of size 1, so that a per-row array broadcasts against one with `ndim` axes."""
    leading = jnp.asarray(leading)
    return leading.reshape(leading.shape + (1,) * (ndim - leading.ndim))


def weighted_sums(values: ArrayLike, weights: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Σ values·weights and Σ weights on this device. Booleans and counts are added as int32, which may wrap."""
    values = jnp.asarray(values)
    weights = jax.lax.stop_gradient(spread(weights, values.ndim))
    counted = not jnp.issubdtype(weights.dtype, jnp.floating)
    dtype = jnp.int32 if counted and values.dtype == jnp.bool_ else sum_type(values.dtype)
    # Select, don't only multiply: 0 * NaN is NaN.
    kept = jnp.where(weights != 0, values.astype(dtype), 0)
    products = kept * weights.astype(dtype if counted else sum_type(weights.dtype))
    weights = weights.astype(jnp.int32 if counted else sum_type(weights.dtype))
    weight = jnp.sum(weights, dtype=weights.dtype) * (kept.size // max(weights.size, 1))
    return jnp.sum(products, dtype=products.dtype), weight


def may_wrap(counts: jax.Array, entries: int) -> bool:
    """Whether a step's int32 sum of these could pass 32 bits, if each device has so many `entries`."""
    if jnp.issubdtype(counts.dtype, jnp.inexact):
        return False
    try:
        copies = jax.lax.axis_size(LANE_AXIS)
    except NameError:
        copies = jax.device_count()
    return counts.dtype != jnp.bool_ or entries * copies >= 2**24  # With room for microbatches.


def ratio(total: jax.Array, weight: jax.Array) -> jax.Array:
    """Divides the total by its weight, and gives 0 where nothing was counted."""
    return total / jnp.where(weight != 0, weight, 1)


def global_mean(values: ArrayLike, weights: ArrayLike, axis_name: Hashable | None = None) -> jax.Array:
    """Σ values·weights / Σ weights over all devices; 0 if no weight is anywhere.

    Under `jax.pmap`, `pmean` of this mean's per-device gradients is the true gradient.

    Args:
        values: `[rows, ...]` on this device; arbitrary where the weight is 0.
        weights: `[rows]` (False on padded rows), or one weight per value.
        axis_name: The mapped axis. Calling this outside that axis is an error.
    """
    weights = jnp.asarray(weights)
    if may_wrap(weights, jnp.size(values)):
        weights = weights.astype(float)
    return ratio(*Axis(axis_name).sum(weighted_sums(values, weights)))
