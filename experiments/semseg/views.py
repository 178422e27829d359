"""From files to what the network sees, and from its grid back to an image's own size."""

from pathlib import Path
from typing import Any

import numpy as np

import jaxpar
from experiments.semseg.masks import IGNORED, Numbering, read_mask
from experiments.shared.pixels import mirror, read_pixels, resize

Size = tuple[int, int]


def for_training(pairs: Any, numbering: Numbering, size: Size, *, flip: bool) -> Any:
    def view(pair: tuple[Path, Path], rng: np.random.Generator) -> dict[str, np.ndarray]:
        image, mask = _read_pair(*pair, numbering)
        example = {"image": resize(image, *size), "mask": resize_labels(mask, size)}
        return {name: mirror(x) for name, x in example.items()} if flip and rng.random() < 0.5 else example

    return jaxpar.data.map(pairs, view)


def for_scoring(pairs: Any, numbering: Numbering, size: Size, classes: int) -> Any:
    def view(pair: tuple[Path, Path], _: np.random.Generator) -> dict[str, np.ndarray]:
        image, mask = _read_pair(*pair, numbering)
        return {"image": resize(image, *size), "counts": count_labels(mask, size, classes)}

    return jaxpar.data.map(pairs, view)


def for_prediction(images: list[Path], size: Size) -> Any:
    return jaxpar.data.map(images, lambda path, _: {"image": resize(read_pixels(path), *size)})


def resize_labels(labels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """By the nearest pixel centre, since a blend of two labels would be a third."""
    rows, columns = map(_nearest, labels.shape, size)
    return labels[rows][:, columns]


def count_labels(mask: np.ndarray, size: Size, classes: int) -> np.ndarray:
    """`[*size, classes]`: how many of the mask's pixels, by class, take their prediction from each cell of the grid.

    Scoring against these counts equals scoring `resize_labels(prediction, mask.shape)` against the untouched mask.
    But they have one shape, so images of any mix of sizes share a batch and one compiled step.
    """
    rows, columns = map(_nearest, size, mask.shape)
    places = (rows[:, None] * size[1] + columns) * classes + mask
    counts = np.bincount(places[mask != IGNORED], minlength=size[0] * size[1] * classes)
    return counts.astype(np.int32).reshape(*size, classes)


def _nearest(old: int, new: int) -> np.ndarray:
    return (2 * np.arange(new) + 1) * old // (2 * new)


def _read_pair(image_path: Path, mask_path: Path, numbering: Numbering) -> tuple[np.ndarray, np.ndarray]:
    image, values = read_pixels(image_path), read_mask(mask_path)
    if image.shape[:2] != values.shape:
        height, width = image.shape[:2]
        turned = " Images are turned as their EXIF data says." * (values.shape == (width, height))
        raise jaxpar.InputError(
            f"The mask {mask_path} is {values.shape[1]} x {values.shape[0]}, but its image {image_path} is "
            f"{width} x {height}. They must have one size.{turned}"
        )
    return image, numbering(values, mask_path)
