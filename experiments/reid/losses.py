"""The three terms of the strong baseline, each per row."""

import jax
import jax.numpy as jnp
import optax

import jaxpar


def identity_loss(logits: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
    targets = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    return optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, smoothing))


def triplet_loss(features: jax.Array, labels: jax.Array, ctx: jaxpar.Context, margin: float) -> jaxpar.Mean:
    """Each local anchor against its farthest positive and nearest negative among the real rows of all devices.

    An anchor that lacks either is left out of the mean.
    """
    others, other_labels, real = ctx.gather((features, labels, ctx.valid))
    # An accelerator's default precision would drown small distances in this difference of large numbers.
    products = jnp.matmul(features, others.T, precision="highest")
    squares = jnp.square(features).sum(-1)[:, None] + jnp.square(others).sum(-1) - 2 * products
    distances = jnp.sqrt(jnp.maximum(squares, 1e-12))

    same = labels[:, None] == other_labels
    positive = real & same & (ctx.index[:, None] != jnp.arange(len(others)))
    negative = real & ~same
    farthest = jnp.where(positive, distances, 0).max(-1)
    nearest = jnp.where(negative, distances, jnp.inf).min(-1)
    return jaxpar.Mean(jax.nn.relu(farthest - nearest + margin), positive.any(-1) & negative.any(-1))


def center_loss(features: jax.Array, labels: jax.Array, centers: jax.Array) -> jax.Array:
    return jnp.square(features - centers[labels]).sum(-1)
