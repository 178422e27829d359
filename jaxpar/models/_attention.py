"""Causal attention over packed rows, in memory that grows in proportion to their length.

A row is cut into tiles. A loop goes through the pairs of tiles that causality and the window leave, and keeps a running
softmax. The backward pass computes each pair's scores again. It is plain JAX, so it compiles for any device.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar._jaxpr import kept_by_light_remat
from jaxpar.backend import unless_mapped
from jaxpar.models import _blocks

_SCORES_PER_TOKEN = 256  # A pair of tiles has about this many scores for each token of the row, in each head.
_LARGEST_TILE = 3072


class Look(NamedTuple):
    """How one layer attends.

    Attributes:
        scale: The factor on the product of a query and a key.
        cap: If given, a score becomes `cap * tanh(score / cap)`.
        window: If given, a token sees only this many tokens, itself included.
    """

    scale: float
    cap: float | None = None
    window: int | None = None

    def scores(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        """`[rows, key heads, group, queries, depth]` and `[rows, key heads, keys, depth]` to at least float32."""
        wide = jnp.promote_types(queries.dtype, jnp.float32)
        return capped(
            jnp.einsum("rhgqd,rhkd->rhgqk", queries * self.scale, keys, preferred_element_type=wide), self.cap
        )

    def reaches(self, distance: jax.Array) -> jax.Array:
        """Whether a token sees one that is so many places before it."""
        return (distance >= 0) & (distance < self.window) if self.window else distance >= 0


class Softmax(NamedTuple):
    """A softmax that takes its scores part by part. It holds the sums of exp(score - peak), alone and times values."""

    peak: jax.Array
    weight: jax.Array
    mixed: jax.Array

    @classmethod
    def empty(cls, like: jax.Array) -> "Softmax":
        mixed = jnp.zeros(like.shape, jnp.promote_types(like.dtype, jnp.float32))
        zero = jnp.zeros((*like.shape[:-1], 1), mixed.dtype)
        return cls(zero + jnp.finfo(zero.dtype).min, zero, mixed)

    def add(self, scores: jax.Array, mix: Callable[[jax.Array], jax.Array]) -> "Softmax":
        """`mix` multiplies the weights of these scores with their values."""
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        weights, kept = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        return Softmax(peak, kept * self.weight + weights.sum(-1, keepdims=True), kept * self.mixed + mix(weights))

    @property
    def mean(self) -> jax.Array:
        return self.mixed / self.weight

    @property
    def log_total(self) -> jax.Array:
        return self.peak + jnp.log(self.weight)


def capped(scores: jax.Array, cap: float | None) -> jax.Array:
    return cap * jnp.tanh(scores / cap) if cap else scores


def through_cap(change: jax.Array, scores: jax.Array, cap: float | None) -> jax.Array:
    """Multiplies by the slope of `capped` where it gave these `scores`."""
    return change * (1 - jnp.square(jnp.maximum(scores, -cap) / cap)) if cap else change


def masked(scores: jax.Array, sees: jax.Array) -> jax.Array:
    # A plain constant would be broadcast once before a loop over tiles, and take as much memory as the scores.
    return jnp.where(sees, scores, jnp.where(sees, 0, jnp.finfo(scores.dtype).min).astype(scores.dtype))


def mixed(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Weights that are shaped like `Look.scores`, times `[rows, key heads, keys, depth]`."""
    return jnp.einsum("rhgqk,rhkd->rhgqd", weights.astype(values.dtype), values, preferred_element_type=weights.dtype)


def grouped(queries: jax.Array, keys: jax.Array) -> jax.Array:
    """Splits the heads of `queries` into a group for each head of `keys`."""
    return queries.reshape(len(queries), keys.shape[1], -1, *queries.shape[2:])


def causal_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, segments: jax.Array | None, look: Look
) -> jax.Array:
    """Each token attends to itself and to those before it in its segment.

    Args:
        queries: `[rows, heads, length, depth]`, as is the result.
        keys: `[rows, key heads, length, depth]`, as are `values`. Neighbouring heads share one.
        segments: `[rows, length]`, or None if each row is one document.
    """
    tiled = functools.partial(_attention, segments=segments, look=look)
    # cuDNN has no cap, and would need the segments as a length-by-length mask.
    is_plain = segments is None and not look.cap and (look.window or math.inf) >= queries.shape[2]
    if not (is_plain and _blocks.fits_fused_kernel(queries, keys, values) and _blocks.has_fused_kernel()):
        return tiled(queries, keys, values)
    fused = functools.partial(_blocks.cudnn_attention, mask=None, causal=True, scale=look.scale)
    return jax.lax.platform_dependent(queries, keys, values, cuda=unless_mapped(fused, tiled), default=tiled)


@functools.partial(jax.jit, static_argnames="look")
def _attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, segments: jax.Array | None, look: Look
) -> jax.Array:
    length, by_group = queries.shape[2], grouped(queries, keys)
    tiles = math.ceil(max(math.sqrt(length / _SCORES_PER_TOKEN), length / _LARGEST_TILE))
    if tiles == 1:
        weights = jax.nn.softmax(_scores(look, length, (0, 0), by_group, keys, segments))
        return mixed(values, weights).astype(values.dtype).reshape(queries.shape)
    size = 8 * math.ceil(length / (8 * tiles))

    def padded(x: jax.Array, axis: int) -> jax.Array:  # At the end, where no real token looks.
        return jnp.pad(x, [(0, -length % size if at == axis else 0) for at in range(x.ndim)])

    segments = None if segments is None else padded(segments, 1)
    result = _tiled(look, size, padded(by_group, 3), padded(keys, 2), padded(values, 2), segments)
    return result[..., :length, :].reshape(queries.shape)


def _scores(
    look: Look, size: int, pair: Any, queries: jax.Array, keys: jax.Array, segments: jax.Array | None
) -> jax.Array:
    """The masked scores of the tiles of queries and keys that start at the two places of `pair`."""
    sees = look.reaches((pair[0] + jnp.arange(size))[:, None] - (pair[1] + jnp.arange(size)))
    if segments is not None:
        own, other = (jax.lax.dynamic_slice_in_dim(segments, start, size, 1) for start in pair)
        sees &= own[:, None, None, :, None] == other[:, None, None, None, :]
    return masked(look.scores(_tile(queries, pair[0], size), _tile(keys, pair[1], size)), sees)


def _tile(x: jax.Array, start: jax.Array, size: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, start, size, x.ndim - 2)


def _with_tile(x: jax.Array, tile: jax.Array, start: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(x, tile, start, x.ndim - 2)


def _pairs(look: Look, size: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Where the tile of queries and the tile of keys start, for each pair in which any token sees another."""
    own, other = (size * each.astype(np.int32) for each in np.tril_indices(length // size))
    near = own - other - size + 1 < (look.window or length)
    return own[near], other[near]


def _forward(
    look: Look, size: int, queries: jax.Array, keys: jax.Array, values: jax.Array, segments: jax.Array | None
) -> tuple[jax.Array, Any]:
    def add(sums: Softmax, pair: Any) -> tuple[Softmax, None]:
        scores = _scores(look, size, pair, queries, keys, segments)
        own = Softmax(*(_tile(x, pair[0], size) for x in sums))
        own = own.add(scores, functools.partial(mixed, _tile(values, pair[1], size)))
        return Softmax(*(_with_tile(x, new, pair[0]) for x, new in zip(sums, own, strict=True))), None

    sums = jax.lax.scan(add, Softmax.empty(queries), _pairs(look, size, keys.shape[2]))[0]
    result, log_total = map(kept_by_light_remat, (sums.mean.astype(values.dtype), sums.log_total))
    return result, (queries, keys, values, segments, result, log_total)


def _backward(look: Look, size: int, kept: Any, of_result: jax.Array) -> tuple[Any, ...]:
    queries, keys, values, segments, result, log_total = kept
    wide = log_total.dtype
    average = (of_result.astype(wide) * result).sum(-1, keepdims=True)

    def onto_keys(weights: jax.Array, x: jax.Array) -> jax.Array:
        return _blocks.summed_outer(x, weights.astype(x.dtype), 2, preferred_element_type=wide).mT

    def add(sums: list[jax.Array], pair: Any) -> tuple[list[jax.Array], None]:
        own, other = (functools.partial(_tile, start=start, size=size) for start in pair)
        scores = _scores(look, size, pair, queries, keys, segments)
        weights = jnp.exp(scores - own(log_total))
        of_weights = Look(1).scores(own(of_result), other(values))
        of_scores = through_cap(weights * (of_weights - own(average)), scores, look.cap) * look.scale
        parts = (
            mixed(other(keys), of_scores),
            onto_keys(of_scores, own(queries)),
            onto_keys(weights, own(of_result)),
        )
        places = zip(sums, parts, (*pair, pair[1]), strict=True)
        return [_with_tile(x, _tile(x, start, size) + part, start) for x, part, start in places], None

    zeros = [jnp.zeros(x.shape, wide) for x in kept[:3]]
    sums = jax.lax.scan(add, zeros, _pairs(look, size, keys.shape[2]))[0]
    return *(total.astype(x.dtype) for total, x in zip(sums, kept, strict=False)), None


_tiled = jax.custom_vjp(lambda look, size, q, k, v, s: _forward(look, size, q, k, v, s)[0], nondiff_argnums=(0, 1))
_tiled.defvjp(_forward, _backward)
