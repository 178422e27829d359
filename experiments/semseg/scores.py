"""The loss, and the metrics of one confusion matrix over the whole data set.

Targets are counts, `[batch, height, width, classes]`: how many labelled pixels of each class a prediction answers
for. A one-hot mask is the simplest case, and an ignored pixel counts for no class.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpar

_LOW_BITS = 14


def pixel_loss(logits: jax.Array, counts: jax.Array) -> jaxpar.Mean:
    """Cross-entropy, averaged over the counted pixels of the global batch."""
    counts = counts.astype(logits.dtype)
    pixels = counts.sum((1, 2, 3))
    return jaxpar.Mean(-(counts * jax.nn.log_softmax(logits)).sum((1, 2, 3)) / jnp.maximum(pixels, 1), pixels)


def pixel_metrics(logits: jax.Array, counts: jax.Array, names: Sequence[str]) -> dict[str, jaxpar.metrics.Sum]:
    classes = len(names)

    def confusion(predicted: jax.Array, counted: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(counted.reshape(-1, classes), predicted.ravel(), classes).T

    matrices = jax.vmap(confusion)(logits.argmax(-1), counts)
    # One image's counts fit in 32 bits, but a batch's may not, so their high and low parts are summed apart.
    parts = matrices >> _LOW_BITS, matrices & (2**_LOW_BITS - 1)

    def metric(name: str) -> jaxpar.metrics.Sum:
        return jaxpar.metrics.Sum(parts, lambda sums: summarise((sums[0] << _LOW_BITS) + sums[1], names)[name])

    return {name: metric(name) for name in ("miou", "accuracy", "kappa", "iou", "recall", "precision")}


def summarise(matrix: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """Rows of `matrix` are the truth. What is undefined is NaN, and a class with no IoU is left out of the mean."""
    matrix = matrix.astype(np.float64)
    hits, true, predicted, pixels = matrix.diagonal(), matrix.sum(1), matrix.sum(0), matrix.sum()
    with np.errstate(invalid="ignore"):
        by_class = {"iou": hits / (true + predicted - hits), "recall": hits / true, "precision": hits / predicted}
        accuracy, chance = hits.sum() / pixels, (true / pixels) @ (predicted / pixels)
        overall = {
            "miou": np.nansum(by_class["iou"]) / np.count_nonzero(true + predicted),
            "accuracy": accuracy,
            "kappa": (accuracy - chance) / (1 - chance),
        }
    return overall | {name: dict(zip(names, values, strict=True)) for name, values in by_class.items()}
