"""Turns a reader's splits into the training, validation and test data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxpar
from experiments.cifar.readers import Split
from experiments.cifar.readers.split import numbered_classes
from experiments.shared.folders import class_numbers


class Examples:
    """Some rows of a split, as `{"image": PIL image, "label": number}`.

    Args:
        classes: The run's classes, which labels are renumbered to; None leaves the labels out.
    """

    def __init__(self, split: Split, classes: Sequence[str] | None, rows: Sequence[int] | None = None) -> None:
        self.split = split
        self.rows = range(len(split.names)) if rows is None else rows
        if not len(self.rows):
            raise jaxpar.InputError(f"{split.origin} holds no images.")
        self.numbers = None if classes is None else _numbers(split, classes)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        image, label = self.split.read(self.rows[index])
        if self.numbers is None:
            return {"image": image}
        if not 0 <= label < len(self.numbers):
            raise jaxpar.InputError(
                f"{self.describe(index)} has the label {label}, outside the {len(self.numbers)} classes."
            )
        return {"image": image, "label": np.int32(self.numbers[label])}

    def describe(self, index: int) -> str:
        return f"{self.split.names[self.rows[index]]} in {self.split.origin}"

    @property
    def names(self) -> list[str]:
        return [self.split.names[row] for row in self.rows]


def _numbers(split: Split, classes: Sequence[str]) -> list[int]:
    unnamed = list(split.classes) == numbered_classes(len(split.classes))
    if unnamed and not set(split.classes) <= set(classes):
        if len(split.classes) > len(classes):
            raise jaxpar.InputError(
                f"{split.origin} has the label {split.classes[-1]}, outside the {len(classes)} classes of the "
                f"training data (0 to {len(classes) - 1})."
            )
        if not any(name.isdecimal() for name in classes):
            return list(range(len(split.classes)))
    return class_numbers(split.classes, classes, split.origin)
