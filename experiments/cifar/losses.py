"""Cross-entropies against soft targets, `[rows, classes]`, per row and in at least float32."""

import jax
import jax.numpy as jnp

TREE_EPSILON = 1e-7


def soft_cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return -(targets * _log_softmax(logits)).sum(-1)


def tree_cross_entropy(log_scores: jax.Array, targets: jax.Array) -> jax.Array:
    """`-sum(targets * log(p + 1e-7))`, where p is a tree's scores divided by their sum."""
    return -(targets * jnp.logaddexp(_log_softmax(log_scores), jnp.log(TREE_EPSILON))).sum(-1)


def _log_softmax(logits: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)))
