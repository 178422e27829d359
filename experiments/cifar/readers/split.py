"""What every reader returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

import jaxpar


@dataclass(frozen=True, kw_only=True)
class Split:
    """Images with labels.

    Attributes:
        origin: Where the split is, for messages.
        names: What each example is called in predictions: a relative path, or a position.
        classes: The name of each label.
        read: An example's RGB image and its label, which is -1 if it has none.
        superclasses: Finds each class's coarse label, where the data has those.
    """

    origin: str
    names: Sequence[str]
    classes: Sequence[str]
    read: Callable[[int], tuple[Image.Image, int]]
    superclasses: Callable[[], list[int] | None] = lambda: None


# By "train", "val" and "test". A split is read only when it's called for, so `eval` needs no training files.
Splits = dict[str, Callable[[], Split]]


def numbered_classes(count: int) -> list[str]:
    return [str(label) for label in range(count)]


def check_labels(labels: np.ndarray, classes: int, origin: object) -> None:
    outside = np.flatnonzero((labels < 0) | (labels >= classes))
    if len(outside):
        raise jaxpar.InputError(
            f"Image {outside[0]} of {origin} has the label {labels[outside[0]]}, outside the {classes} classes "
            f"(0 to {classes - 1})."
        )


def array_split(
    origin: object,
    images: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    superclasses: Callable[[], list[int] | None] = lambda: None,
) -> Split:
    """A split of uint8 `images`, `[count, height, width]` or `[count, height, width, 3]`."""
    return Split(
        origin=str(origin),
        names=[str(row) for row in range(len(images))],
        classes=classes,
        read=lambda row: (Image.fromarray(images[row]).convert("RGB"), int(labels[row])),
        superclasses=superclasses,
    )
