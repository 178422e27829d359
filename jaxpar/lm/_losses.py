"""The cross-entropy of each token, computed for one part of the vocabulary at a time.

The gradient of a token's features is the mean of the table's rows under its softmax, less its target's row. The forward
pass adds that mean up as it goes, so a frozen table, as under LoRA, needs no logit to be computed twice.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar._errors import InputError
from jaxpar.models import LanguageModel, Softmax, capped, masked, require_language_model, through_cap

_MOST_WORDS, _FEWEST_PARTS = 2048, 4


def token_losses(
    model: LanguageModel,
    tokens: jax.Array,
    segments: jax.Array | None = None,
    positions: jax.Array | None = None,
    *,
    temperature: float = 1.0,
) -> jax.Array:
    """`[rows, length]`: each token's negative log-likelihood, given those before it in its segment.

    It is 0 on a segment's first token, and on padding, whose segment is 0. The logits are never all in memory.

    Args:
        segments: With `positions`, as `jaxpar.data.pack` gives them. By default, each row is one document.
        temperature: Divides the logits, as it does when tokens are drawn.
    """
    require_language_model(model, "token_losses")
    if not temperature > 0:
        raise InputError(f"temperature must be above 0, not {temperature}.")
    features = model.features(tokens := jnp.asarray(tokens), segments, positions)
    table = jnp.asarray(model.output.embedding[...], features.dtype)
    parts = max(math.ceil(len(table) / _MOST_WORDS), _FEWEST_PARTS)
    head = _Head(math.ceil(len(table) / parts), model.outline.logit_cap, temperature)
    following = _cross_entropy(head, features, table, jnp.roll(tokens, -1, 1))
    counts = jnp.arange(tokens.shape[1]) > 0
    if segments is not None:
        counts &= (segments > 0) & (segments == jnp.roll(segments, 1, 1))
    return jnp.where(counts, jnp.roll(following, 1, 1), 0)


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


def _forward(head: _Head, features: jax.Array, table: jax.Array, targets: jax.Array) -> tuple[jax.Array, Any]:
    def add(carry: tuple[Softmax, jax.Array], start: jax.Array) -> tuple[Any, None]:
        words, rows, logits = head.part(features, table, start)

        def mix(weights: jax.Array) -> jax.Array:
            narrow = head.to_products(weights, logits).astype(rows.dtype)
            return jnp.matmul(narrow, rows, preferred_element_type=weights.dtype)

        # Picked from the same products as the sum, so that rounding can't make a loss negative.
        place = jnp.clip(targets - words[0], 0, head.size - 1)[..., None]
        own = jnp.where(targets[..., None] >= start, jnp.take_along_axis(logits, place, -1, mode="clip"), carry[1])
        return (carry[0].add(logits, mix), own), None

    empty = Softmax.empty(features)
    sums, own = jax.lax.scan(add, (empty, empty.weight), head.starts(table))[0]
    slopes = sums.mean - head.to_products(jnp.take(table, targets, 0).astype(own.dtype), own)
    losses = jnp.where(targets < len(table), (sums.log_total - own)[..., 0], jnp.nan)
    return losses, (features, table, targets, sums.log_total, slopes)


def _backward(head: _Head, kept: Any, of_losses: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    features, table, targets, log_total, slopes = kept

    def of_part(_: None, start: jax.Array) -> tuple[None, jax.Array]:
        words, _, logits = head.part(features, table, start)
        of_logits = (jnp.exp(logits - log_total) - (words == targets[..., None])) * of_losses[..., None]
        narrow = head.to_products(of_logits, logits).astype(table.dtype)
        return None, jnp.einsum("rlv,rld->vd", narrow, features)

    # If the table is frozen, nothing reads this, and the compiler drops it.
    parts = jax.lax.scan(of_part, None, head.starts(table))[1]
    of_table = jnp.concatenate([parts[:-1].reshape(-1, table.shape[1]), parts[-1, -len(table) % head.size :]])
    return (slopes * of_losses[..., None]).astype(features.dtype), of_table, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cross_entropy(head: _Head, features: jax.Array, table: jax.Array, targets: jax.Array) -> jax.Array:
    return _forward(head, features, table, targets)[0]


_cross_entropy.defvjp(_forward, _backward)
