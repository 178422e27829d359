"""From a file to the uint8 image that the network sees."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar
from experiments.shared.layers import IMAGENET_MEAN
from experiments.shared.pixels import mirror, read_pixels, resize

PADDING = 10 / 256  # Of the height.
ERASED_AREA = (0.02, 0.4)
ERASED_RATIO = (0.3, 1 / 0.3)
MEAN_COLOUR = np.rint(255 * np.array(IMAGENET_MEAN)).astype(np.uint8)


class Images:
    """Each file at `size`, with its label if there are any."""

    def __init__(self, paths: Sequence[Path], size: tuple[int, int], labels: np.ndarray | None = None) -> None:
        self._paths, self._size, self._labels = paths, size, labels

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        image = resize(read_pixels(self._paths[index]), *self._size)
        return {"image": image} if self._labels is None else {"image": image, "label": np.int32(self._labels[index])}

    def describe(self, index: int) -> str:
        return str(self._paths[index])


def augmented(images: Images, erasing: float) -> Any:
    def view(example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        image = shifted(mirror(example["image"]) if rng.random() < 0.5 else example["image"], rng)
        if rng.random() < erasing:
            erase(image, rng)
        return example | {"image": image}

    return jaxpar.data.map(images, view)


def shifted(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Pads with black on all sides, and cuts the original size at a random place."""
    height, width = image.shape[:2]
    padding = round(PADDING * height)
    top, left = rng.integers(2 * padding + 1, size=2)
    return np.pad(image, ((padding, padding), (padding, padding), (0, 0)))[top : top + height, left : left + width]


def erase(image: np.ndarray, rng: np.random.Generator) -> None:
    """Fills a random box, in place, with the colour that normalises to zero."""
    for _ in range(100):
        area, ratio = rng.uniform(*ERASED_AREA) * image.shape[0] * image.shape[1], rng.uniform(*ERASED_RATIO)
        height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if height < image.shape[0] and width < image.shape[1]:
            top, left = rng.integers(image.shape[0] - height + 1), rng.integers(image.shape[1] - width + 1)
            image[top : top + height, left : left + width] = MEAN_COLOUR
            return
