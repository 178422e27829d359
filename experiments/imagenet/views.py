"""From a file's path or content to the uint8 square that the network sees."""

from functools import partial
from typing import Any

import numpy as np
from PIL import Image

import jaxpar
from experiments.shared.images import center_crop, random_box, read_image
from experiments.shared.pixels import mirror, read_crop


def for_training(examples: Any, size: int, smallest_crop: float) -> Any:
    def view(example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        image = read_crop(example.pop("path"), partial(random_box, rng=rng, area=(smallest_crop, 1)), size)
        return example | {"image": mirror(image) if rng.random() < 0.5 else image}

    return jaxpar.data.map(examples, view)


def for_evaluation(examples: Any, size: int, crop_fraction: float, how: dict[str, Any]) -> Any:
    """Scales with Pillow, as published weights were scored. `how` may name another filter, or ask for squashing."""
    resample = Image.Resampling[how.get("interpolation", "bicubic").upper()]

    def view(example: dict[str, Any], _: np.random.Generator) -> dict[str, Any]:
        image = read_image(example.pop("path"))
        if how.get("squash"):
            image = image.resize((int(size / crop_fraction),) * 2, resample)
        return example | {"image": np.asarray(center_crop(image, size, share=crop_fraction, resample=resample))}

    return jaxpar.data.map(examples, view)
