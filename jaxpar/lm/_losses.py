"""The cross-entropy of each token, computed for one part of the vocabulary at a time.

The gradient of a token's features is the mean of the table's rows under its softmax, less its target's row. The forward
pass adds that mean up as it goes, so a frozen table, as under LoRA, needs no logit to be computed twice.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar._errors import InputError
from jaxpar._jaxpr import vouching
from jaxpar.models import LanguageModel, Softmax, capped, masked, require_language_model, summed_outer, through_cap

_MOST_WORDS, _FEWEST_PARTS = 2048, 4
_SHARES_OF_A_ROW = (8, 2, 1)  # A row's first eighth is computed, or its first half, or all.


def token_losses(
    model: LanguageModel,
    tokens: jax.Array,
    segments: jax.Array | None = None,
    positions: jax.Array | None = None,
    *,
    where: jax.Array | None = None,
    temperature: float = 1.0,
) -> jax.Array:
    """`[rows, length]`: each token's negative log-likelihood, given those before it in its segment.

    It is 0 on a segment's first token, and on padding, whose segment is 0. The logits are never all in memory.

    Args:
        segments: With `positions`, as `jaxpar.data.pack` gives them. By default, each row is one document.
        where: The tokens whose loss is wanted, such as `trained`. The others get 0, and if they are at least half of
            each row, most of their logits are never computed.
        temperature: Divides the logits, as it does when tokens are drawn.
    """
    require_language_model(model, "token_losses")
    if not temperature > 0:
        raise InputError(f"temperature must be above 0, not {temperature}.")
    features = model.features(tokens := jnp.asarray(tokens), segments, positions)
    table = jnp.asarray(model.output.embedding[...], features.dtype)
    parts = max(math.ceil(len(table) / _MOST_WORDS), _FEWEST_PARTS)
    head = _Head(math.ceil(len(table) / parts), model.outline.logit_cap, temperature)
    counts = jnp.broadcast_to(jnp.arange(tokens.shape[1]) > 0, tokens.shape)
    if segments is not None:
        counts &= (segments > 0) & (segments == jnp.roll(segments, 1, 1))
    if where is None:
        following = _cross_entropy(head, features, table, jnp.roll(tokens, -1, 1), None)
        return jnp.where(counts, jnp.roll(following, 1, 1), 0)
    counts &= jnp.asarray(where, bool)
    wanted_first = jnp.argsort(~counts, axis=1, stable=True)
    features = _along(features, (wanted_first - 1) % tokens.shape[1])
    with vouching():  # How many places are computed changes no wanted loss.
        losses = _cross_entropy(head, features, table, _along(tokens, wanted_first), counts.sum(1).max())
    return jnp.where(counts, _along(losses, (counts.cumsum(1) - 1) % tokens.shape[1]), 0)


def _along(x: jax.Array, places: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, own: row.at[own].get(mode="promise_in_bounds"))(x, places.astype(jnp.int32))


class _Head(NamedTuple):
    """Scores `size` words at a time. The last part overlaps the one before it, so that all have one shape."""

    size: int
    cap: float | None
    temperature: float

    def starts(self, table: jax.Array) -> np.ndarray:
        return np.arange(0, len(table), self.size, dtype=np.int32)

    def part(self, features: jax.Array, table: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The ids of this part's words, their rows, and their logits. A word of the overlap gets the lowest logit."""
        words = jnp.minimum(start, len(table) - self.size) + jnp.arange(self.size)
        rows, wide = jax.lax.dynamic_slice_in_dim(table, words[0], self.size), jnp.promote_types(table.dtype, "float32")
        logits = jnp.einsum("...d,vd->...v", features, rows, preferred_element_type=wide)
        return words, rows, masked(capped(logits, self.cap) / self.temperature, words >= start)

    def to_products(self, of_logits: jax.Array, logits: jax.Array) -> jax.Array:
        """Takes a gradient from the logits back to the products that they were made from."""
        return through_cap(of_logits, logits * self.temperature, self.cap) / self.temperature


def _over_first(count: jax.Array | None, fn: Callable[..., Any], *arrays: jax.Array) -> Any:
    """`fn` of `[rows, length, ...]` arrays, which may be cut off anywhere after their first `count` places."""
    if count is None:
        return fn(*arrays)
    lengths = [math.ceil(arrays[0].shape[1] / share) for share in _SHARES_OF_A_ROW]
    ways = [lambda *arrays, length=length: fn(*(x[:, :length] for x in arrays)) for length in lengths]
    return jax.lax.switch((count > jnp.array(lengths[:-1])).sum(), ways, *arrays)


def _forward(
    head: _Head, features: jax.Array, table: jax.Array, targets: jax.Array, count: jax.Array | None
) -> tuple[jax.Array, Any]:
    def summed(some: jax.Array, wanted: jax.Array) -> list[jax.Array]:
        def add(carry: tuple[Softmax, jax.Array], start: Any) -> tuple[Any, None]:
            words, rows, logits = head.part(some, table, start)

            def mix(weights: jax.Array) -> jax.Array:
                narrow = head.to_products(weights, logits).astype(rows.dtype)
                return jnp.matmul(narrow, rows, preferred_element_type=weights.dtype)

            # Picked from the same products as the sum, so that rounding can't make a loss negative.
            own = jnp.take_along_axis(logits, (wanted - words[0])[..., None], -1, mode="clip")
            return (carry[0].add(logits, mix), jnp.where(wanted[..., None] >= start, own, carry[1])), None

        empty = Softmax.empty(some)
        sums, own = jax.lax.scan(add, (empty, empty.weight), head.starts(table))[0]
        slopes = sums.mean - head.to_products(jnp.take(table, wanted, 0).astype(own.dtype), own)
        rest = (0, 0), (0, features.shape[1] - some.shape[1]), (0, 0)
        return [jnp.pad(x, rest) for x in (sums.log_total, own, slopes)]

    log_total, own, slopes = _over_first(count, summed, features, targets)
    losses = jnp.where(targets < len(table), (log_total - own)[..., 0], jnp.nan)
    return losses, (features, table, targets, count, log_total, slopes)


def _backward(head: _Head, kept: Any, of_losses: jax.Array) -> tuple[jax.Array, jax.Array, None, None]:
    features, table, targets, count, log_total, slopes = kept

    def of_parts(some: jax.Array, wanted: jax.Array, log_total: jax.Array, of_losses: jax.Array) -> jax.Array:
        def of_part(start: jax.Array) -> jax.Array:
            words, _, logits = head.part(some, table, start)
            of_logits = (jnp.exp(logits - log_total) - (words == wanted[..., None])) * of_losses[..., None]
            return summed_outer(some, head.to_products(of_logits, logits).astype(table.dtype)).T

        return jax.lax.map(of_part, head.starts(table))

    # If the table is frozen, nothing reads this, and the compiler drops it.
    parts = _over_first(count, of_parts, features, targets, log_total, of_losses)
    of_table = jnp.concatenate([parts[:-1].reshape(-1, table.shape[1]), parts[-1, -len(table) % head.size :]])
    return (slopes * of_losses[..., None]).astype(features.dtype), of_table, None, None


_cross_entropy = jax.custom_vjp(lambda head, x, table, ids, count: _forward(head, x, table, ids, count)[0], (0,))
_cross_entropy.defvjp(_forward, _backward)
