"""Geometry of boxes `[..., 4]`, as x1, y1, x2, y2 in pixels. Every result has a fixed shape."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

_MOST_GROWTH = math.log(1000 / 16)
_SAMPLES = 2  # Per side of a bin of RoIAlign.


def area(boxes: jax.Array) -> jax.Array:
    sides = (boxes[..., 2:] - boxes[..., :2]).clip(0)
    return sides[..., 0] * sides[..., 1]


def intersection(a: jax.Array, b: jax.Array) -> jax.Array:
    """The shared area. Like `area`, it works on NumPy arrays too, and then stays in NumPy."""
    width, height = ((a[..., i + 2].clip(max=b[..., i + 2]) - a[..., i].clip(b[..., i])).clip(0) for i in (0, 1))
    return width * height


def pairwise_iou(a: jax.Array, b: jax.Array) -> jax.Array:
    """`[m, 4]` and `[n, 4]` to `[m, n]`; 0 between empty boxes."""
    shared = intersection(a[:, None], b[None])
    return shared / jnp.maximum(area(a)[:, None] + area(b)[None] - shared, 1e-6)


def encode(boxes: jax.Array, references: jax.Array) -> jax.Array:
    """The offsets from `references` to `boxes`: the shift of the centre in sides, and the log of the growth."""
    (centre, sides), (origin, unit) = _centre_and_sides(boxes), _centre_and_sides(references)
    return jnp.concatenate([(centre - origin) / unit, jnp.log(sides / unit)], -1)


def decode(offsets: jax.Array, references: jax.Array) -> jax.Array:
    origin, unit = _centre_and_sides(references)
    centre, half = origin + offsets[..., :2] * unit, unit * jnp.exp(jnp.minimum(offsets[..., 2:], _MOST_GROWTH)) / 2
    return jnp.concatenate([centre - half, centre + half], -1)


def _centre_and_sides(boxes: jax.Array) -> tuple[jax.Array, jax.Array]:
    # The floor keeps the empty boxes that fill unused places from making a NaN.
    return (boxes[..., :2] + boxes[..., 2:]) / 2, jnp.maximum(boxes[..., 2:] - boxes[..., :2], 1e-3)


def anchors(
    cells: int, stride: int, sizes: Sequence[float], ratios: Sequence[float], rounded: bool = False
) -> np.ndarray:
    """For a square map, row by row, every ratio of height to width at every size: `[cells² · ratios · sizes, 4]`."""
    half = np.array([(size / ratio**0.5 / 2, size * ratio**0.5 / 2) for ratio in ratios for size in sizes])
    half = half.round() if rounded else half
    centres = stride * np.indices((cells, cells))[::-1].reshape(2, -1).T[:, None]
    return np.concatenate([centres - half, centres + half], -1).reshape(-1, 4).astype(np.float32)


def survivors(boxes: jax.Array, valid: jax.Array, threshold: float) -> jax.Array:
    """Which of `boxes`, `[n, 4]` from the best down, greedy non-maximum suppression keeps.

    All boxes are judged at once by the last round's survivors. That settles on the greedy result, in as many rounds as
    the longest chain of overlaps has links, instead of one round for each box.
    """
    hidden_by = (pairwise_iou(boxes, boxes) > threshold) & jnp.tri(len(boxes), k=-1, dtype=bool)

    def judge(rounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return valid & ~(hidden_by & rounds[0]).any(-1), rounds[0]

    return jax.lax.while_loop(lambda rounds: (rounds[0] != rounds[1]).any(), judge, (valid, ~valid))[0]


def roi_align(features: jax.Array, boxes: jax.Array, size: int, *, averaged: bool = False) -> jax.Array:
    """RoIAlign with two samples per bin side, as one matrix product, whose gradient needs no scatter.

    Args:
        features: `[batch, cells, cells, channels]`.
        boxes: `[batch, n, 4]`, in cells.

    Returns:
        `[batch, n, size², channels]`; if `averaged`, `[batch, n, 1, channels]`, the mean of those bins.
    """
    batch, cells, _, channels = features.shape

    def weights(start: jax.Array, end: jax.Array) -> jax.Array:
        shares = (jnp.arange(size * _SAMPLES, dtype=boxes.dtype) + 0.5) / (size * _SAMPLES)
        points = (start[..., None] + jnp.maximum(end - start, 1)[..., None] * shares)[..., None]
        nearness = jax.nn.relu(1 - jnp.abs(points.clip(0, cells - 1) - jnp.arange(cells)))
        nearness = jnp.where((points >= -1) & (points <= cells), nearness, 0)
        return nearness.reshape(*start.shape, 1 if averaged else size, -1, cells).mean(-2)

    across, down = weights(boxes[..., 0], boxes[..., 2]), weights(boxes[..., 1], boxes[..., 3])
    mixing = (down[..., :, None, :, None] * across[..., None, :, None, :]).astype(features.dtype)
    pooled = mixing.reshape(batch, -1, cells * cells) @ features.reshape(batch, -1, channels)
    return pooled.reshape(*boxes.shape[:2], -1, channels)
