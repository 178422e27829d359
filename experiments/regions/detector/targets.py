"""Which anchors and proposals of one image a step learns from, and what they should predict."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from experiments.regions.detector.boxes import pairwise_iou

_BETA = 1 / 9


class Truth(NamedTuple):
    """`boxes` is `[..., regions, 4]`, arbitrary where `present`, `[..., regions]`, is False."""

    boxes: jax.Array
    present: jax.Array


class Sample(NamedTuple):
    """A fixed number of candidates: their `places`, and the `region` and true `box` that each overlaps most.

    `used` is False where there were too few to draw.
    """

    places: jax.Array
    used: jax.Array
    positive: jax.Array
    region: jax.Array
    box: jax.Array


def sample_anchors(key: jax.Array, anchors: jax.Array, truth: Truth, count: int) -> Sample:
    """Positive from an IoU of 0.7, or as a region's best anchor; negative below 0.3. Up to half are positive."""
    overlaps = _overlaps(truth, anchors)
    is_best = ((overlaps == overlaps.max(1, keepdims=True)) & (overlaps > 0)).any(0)
    positive = is_best | (overlaps.max(0) >= 0.7)
    return _draw(key, positive, ~positive & (overlaps.max(0) < 0.3), overlaps, truth, count, count // 2)


def sample_proposals(key: jax.Array, proposals: jax.Array, valid: jax.Array, truth: Truth, count: int) -> Sample:
    """Positive from an IoU of 0.5, else negative. Up to a quarter are positive."""
    overlaps = _overlaps(truth, proposals)
    near = overlaps.max(0) >= 0.5
    return _draw(key, valid & near, valid & ~near, overlaps, truth, count, count // 4)


def box_error(predicted: jax.Array, target: jax.Array, positive: jax.Array) -> jax.Array:
    """Smooth L1, summed over the four offsets; 0 unless `positive`."""
    return jnp.where(positive, optax.huber_loss(predicted, target, delta=_BETA).sum(-1) / _BETA, 0)


def _overlaps(truth: Truth, candidates: jax.Array) -> jax.Array:
    return jnp.where(truth.present[:, None], pairwise_iou(truth.boxes, candidates), 0)


def _draw(
    key: jax.Array,
    positive: jax.Array,
    negative: jax.Array,
    overlaps: jax.Array,
    truth: Truth,
    count: int,
    most_positive: int,
) -> Sample:
    luck = jax.random.uniform(key, positive.shape, jnp.float32)
    _, luckiest = jax.lax.top_k(jnp.where(positive, luck, -1), min(most_positive, len(luck)))
    drawn = positive & jnp.zeros_like(positive).at[luckiest].set(True)
    priority, places = jax.lax.top_k(jnp.where(drawn, 2, jnp.where(negative, luck, -1)), min(count, len(luck)))
    region = overlaps[:, places].argmax(0)
    return Sample(places, priority >= 0, drawn[places], region, truth.boxes[region])
