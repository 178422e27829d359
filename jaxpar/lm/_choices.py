"""Choosing the next tokens from their logits: by a draw, or as the best continuations of beams."""

import jax
import jax.numpy as jnp

_GROUP = 128


def drawn(logits: jax.Array, keys: jax.Array, most: int | None, share: float) -> jax.Array:
    """Draws for each row among its `most` likeliest tokens, and of those the fewest whose probability is `share`."""
    if most or share < 1:
        best = top_k(logits, min(most, logits.shape[-1]))[0] if most else jnp.sort(logits, descending=True)
        chances = jax.nn.softmax(best)
        is_kept = (jnp.cumsum(chances, -1) - chances < share) | (share == 1)
        logits = jnp.where(logits >= jnp.where(is_kept, best, jnp.inf).min(-1, keepdims=True), logits, -jnp.inf)
    return jax.vmap(jax.random.categorical)(keys, logits)


def best_continuations(logits: jax.Array, scores: jax.Array, count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The summed log-probability, beam and token of each slot's `count` best candidates, from the best down."""
    top, tokens = top_k(logits, min(count, logits.shape[-1]))
    peak = top.max(-1, keepdims=True)  # Slicing `top` instead would make XLA sort where it could select.
    normaliser = peak + jnp.log(jnp.exp(logits - peak).sum(-1, keepdims=True))
    best, place = jax.lax.top_k((top - normaliser + scores[..., None]).reshape(len(scores), -1), count)
    return best, place // top.shape[-1], jnp.take_along_axis(tokens.reshape(len(scores), -1), place, 1)


def top_k(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """`jax.lax.top_k`, faster on a long axis: the k largest lie in the k groups with the largest maxima."""
    *leading, length = values.shape
    groups = length // _GROUP
    if groups <= 2 * k:
        top, place = jax.lax.top_k(values, k)
        return top, place
    grouped = values[..., : groups * _GROUP].reshape(*leading, groups, _GROUP)
    chosen = jnp.sort(jax.lax.top_k(grouped.max(-1), k)[1])  # In order, so that ties still go to the lower index.
    places = (chosen[..., None] * _GROUP + jnp.arange(_GROUP, dtype=jnp.int32)).reshape(*leading, -1)
    rest = jnp.arange(groups * _GROUP, length, dtype=jnp.int32)
    places = jnp.concatenate([places, jnp.broadcast_to(rest, (*leading, len(rest)))], -1)
    top, place = jax.lax.top_k(jnp.take_along_axis(values, places, -1), k)
    return top, jnp.take_along_axis(places, place, -1)
