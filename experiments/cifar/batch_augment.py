"""Augmentation on the device: random erasing, mixup and cutmix.

Every draw comes from `ctx`'s keys and every partner from the global batch, so the device count changes nothing.
"""

import math

import jax
import jax.numpy as jnp

import jaxpar

ERASE_PROBABILITY = 0.25
ERASE_AREA = (0.02, 1 / 3)
ERASE_RATIO = 0.3


def erase(key: jax.Array, image: jax.Array) -> jax.Array:
    """One time in four, fills a random box of one normalised image with noise."""
    box_key, noise_key = jax.random.split(key)
    chance, area, ratio, *corner = jax.random.uniform(box_key, (5,), jnp.float32)
    shape = jnp.array(image.shape[:2], jnp.float32)
    pixels = shape.prod() * (ERASE_AREA[0] + area * (ERASE_AREA[1] - ERASE_AREA[0]))
    ratio = jnp.exp((2 * ratio - 1) * math.log(ERASE_RATIO))
    sides = jnp.minimum(jnp.round(jnp.sqrt(pixels * jnp.stack([ratio, 1 / ratio]))), shape - 1)
    start = jnp.floor(jnp.stack(corner) * (shape - sides + 1))
    erased = _box(image.shape[:2], start, start + sides) & (chance < ERASE_PROBABILITY)
    return jnp.where(erased, jax.random.normal(noise_key, image.shape, image.dtype), image)


def mix(images: jax.Array, targets: jax.Array, ctx: jaxpar.Context, alpha: float) -> tuple[jax.Array, jax.Array]:
    """Mixup or cutmix, at even odds and with one share for the whole batch.

    A row's partner is its mirror among the real rows of the global batch, so padding is never mixed in.

    Args:
        images: `[rows, height, width, channels]`, normalised.
        targets: `[rows, classes]`.
    """
    choice_key, share_key, centre_key = jax.random.split(ctx.key, 3)
    share = jax.random.beta(share_key, alpha, alpha, dtype=jnp.float32)

    shape = jnp.array(images.shape[1:3])
    half_sides = jnp.floor(shape * jnp.sqrt(1 - share)) // 2
    centre = jax.random.randint(centre_key, (2,), 0, shape, jnp.int32)
    outside_box = ~_box(images.shape[1:3], centre - half_sides, centre + half_sides)

    # Both are a blend by a weight per pixel, and a target's weight is its image's mean weight.
    kept = jnp.where(jax.random.uniform(choice_key, (), jnp.float32) < 0.5, outside_box.astype(jnp.float32), share)
    partner = jnp.maximum(ctx.gather(ctx.valid).sum() - 1 - ctx.index, 0)
    return (
        kept * images + (1 - kept) * ctx.gather(images)[partner],
        kept.mean() * targets + (1 - kept.mean()) * ctx.gather(targets)[partner],
    )


def _box(shape: tuple[int, ...], start: jax.Array, stop: jax.Array) -> jax.Array:
    """`[height, width, 1]`, true from the corner `start` up to `stop`."""
    position = jnp.stack(jnp.indices(shape), axis=-1)
    return ((position >= start) & (position < stop)).all(-1, keepdims=True)
