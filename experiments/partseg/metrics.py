"""ShapeNet-part's metrics. Each shape gives counts, which are summed over all devices and steps and divided once."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpar


def choose_parts(scores: jax.Array, allowed: jax.Array) -> jax.Array:
    """The best of each shape's own parts: `[batch, points, parts]` and `[batch, parts]` give `[batch, points]`."""
    return jnp.where(allowed[:, None], scores, -jnp.inf).argmax(-1).astype(jnp.int32)


def part_metrics(
    predictions: jax.Array, labels: jax.Array, category: jax.Array, allowed: jax.Array, names: Sequence[str]
) -> dict[str, Any]:
    """Accuracy, class-average accuracy, IoU per category, class mIoU and instance mIoU.

    A part in neither a shape's truth nor its prediction has IoU 1. Parts and categories that the data lacks are left
    out of the averages.

    Args:
        predictions: `[batch, points]` part numbers.
        labels: The same, true.
        category: `[batch]`.
        allowed: `[batch, parts]`, True for the parts of the shape's category.
        names: The categories' names.
    """
    parts = jnp.arange(allowed.shape[1])
    predicted, true = predictions[..., None] == parts, labels[..., None] == parts
    hits, union = (predicted & true).sum(1), (predicted | true).sum(1)
    part_iou = jnp.where(union == 0, 1, hits / jnp.maximum(union, 1))
    shape_iou = part_iou.mean(1, where=allowed)
    in_category = (category[:, None] == jnp.arange(len(names))).astype(jnp.int32)
    by_category = (in_category * shape_iou[:, None], in_category)

    def category_ious(sums: tuple[np.ndarray, np.ndarray]) -> dict[str, float]:
        return {name: total / shapes for name, total, shapes in zip(names, *sums, strict=True) if shapes}

    return {
        "accuracy": predictions == labels,
        "class_accuracy": jaxpar.metrics.Sum((hits, true.sum(1)), _mean_ratio),
        "instance_miou": shape_iou,
        "class_miou": jaxpar.metrics.Sum(by_category, _mean_ratio),
        "iou": jaxpar.metrics.Sum(by_category, category_ious),
    }


def _mean_ratio(sums: tuple[np.ndarray, np.ndarray]) -> float:
    totals, counts = sums
    return float(np.mean(totals[counts > 0] / counts[counts > 0]))
