"""From a file's path or content to the uint8 square that the network sees."""

from functools import partial
from typing import Any

import numpy as np

import jaxpar
from experiments.shared.images import center_crop, random_box, read_image
from experiments.shared.pixels import mirror, read_crop


def for_training(examples: Any, size: int, smallest_crop: float) -> Any:
    def view(example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        image = read_crop(example.pop("path"), partial(random_box, rng=rng, area=(smallest_crop, 1)), size)
        return example | {"image": mirror(image) if rng.random() < 0.5 else image}

    return jaxpar.data.map(examples, view)


def for_evaluation(examples: Any, size: int, crop_fraction: float) -> Any:
    """Pillow's bicubic filter, since published weights were scored with it."""

    def view(example: dict[str, Any], _: np.random.Generator) -> dict[str, Any]:
        image = center_crop(read_image(example.pop("path")), size, share=crop_fraction)
        return example | {"image": np.asarray(image)}

    return jaxpar.data.map(examples, view)
