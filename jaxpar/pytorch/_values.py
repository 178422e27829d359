"""Two stand-ins for arrays, which operations that know them pass along."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp


@dataclass(frozen=True, eq=False)
class ChannelsLast:
    """A feature map whose channels have been moved to the end, where convolutions are fast, and stay there."""

    array: jax.Array

    @cached_property
    def plain(self) -> jax.Array:
        return jnp.moveaxis(self.array, -1, 1)


def channels_last(x: Any, rank: int | None = None) -> Any:
    """The array of `x` with its channels at the end. One of a lower `rank` is broadcast first."""
    if isinstance(x, ChannelsLast):
        return x.array
    return jnp.moveaxis(jax.lax.broadcast_to_rank(x, rank or x.ndim), 1, -1) if jnp.ndim(x) else x


@dataclass(frozen=True, eq=False)
class Selected:
    """`array[mask]`, whose size would depend on the data. All of `array` is kept, with the mask of its first axes."""

    array: jax.Array
    mask: jax.Array

    def or_else(self, other: Any) -> jax.Array:
        return jnp.where(
            self.mask.reshape(self.mask.shape + (1,) * (self.array.ndim - self.mask.ndim)), self.array, other
        )


class Untranslatable(Exception):
    """An operation can't run with these arguments. The text says why, and what to write instead."""
