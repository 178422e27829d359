"""Shapes as examples: a fixed number of points, drawn with replacement, and in training scaled and shifted."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxpar
from experiments.partseg.cache import Shape
from experiments.partseg.parts import Parts


def examples(
    shapes: Sequence[Shape], parts: Parts, points: int, *, scale: tuple[float, float] = (1, 1), shift: float = 0
) -> Any:
    """A data source of `{"points": [points, 3 or 6], "labels": [points], "category": []}`."""
    for shape in shapes:
        if unknown := parts.unknown_in(shape):
            raise jaxpar.InputError(f"{unknown} Mend the data, or train a new run on it.")

    def draw(shape: Shape, rng: np.random.Generator) -> dict[str, np.ndarray]:
        category = parts.names.index(shape.file.category)
        chosen = rng.integers(len(shape.labels), size=points)
        drawn = shape.points[chosen]
        drawn[:, :3] = drawn[:, :3] * rng.uniform(*scale) + rng.uniform(-shift, shift, 3)
        return {
            "points": drawn,
            "labels": parts.numbers(category, shape.labels[chosen]),
            "category": np.array(category, np.int32),
        }

    return jaxpar.data.map(shapes, draw)
