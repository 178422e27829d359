"""The categories and their parts, and the numbers that the model knows them by.

A part is a category and a label as the files write it, so labels may be global or start anew in each category, and
may have gaps. Parts are numbered by category and then by label, which gives ShapeNet-part its usual 0 to 49.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

import numpy as np

from experiments.partseg.cache import Shape


class Category(TypedDict):
    name: str
    folder: str
    labels: list[int]


def find_categories(folders: Mapping[str, str], shapes: Iterable[Shape]) -> list[Category]:
    """The table's categories, each with the labels that its shapes hold."""
    labels: dict[str, set[int]] = {name: set() for name in folders}
    for shape in shapes:
        labels[shape.file.category].update(shape.distinct_labels)
    return [Category(name=name, folder=folder, labels=sorted(labels[name])) for name, folder in folders.items()]


class Parts:
    """The model's outputs.

    Attributes:
        names: The categories' names.
        labels: `[parts]`, each part's label in the files.
        of_category: `[categories, parts]`, True where the part is the category's.
    """

    def __init__(self, categories: Sequence[Category]) -> None:
        self.categories = categories
        self.names = [category["name"] for category in categories]
        self.labels = np.array([label for category in categories for label in category["labels"]], np.int32)
        owner = np.repeat(np.arange(len(categories)), [len(category["labels"]) for category in categories])
        self.of_category = owner == np.arange(len(categories))[:, None]

    def __len__(self) -> int:
        return len(self.labels)

    def numbers(self, category: int, labels: np.ndarray) -> np.ndarray:
        """The part numbers of a category's labels."""
        own = np.flatnonzero(self.of_category[category])
        return own[np.searchsorted(self.labels[own], labels)].astype(np.int32)

    def unknown_in(self, shape: Shape) -> str | None:
        """A sentence that says where the shape has a category or label that is not among these, if it has one."""
        name = shape.file.category
        if name not in self.names:
            return f"{shape.file.points} is of the category {name}, but training had only {', '.join(self.names)}."
        known = self.categories[self.names.index(name)]["labels"]
        if set(shape.distinct_labels) <= set(known):
            return None
        row = int(np.argmin(np.isin(shape.labels, known)))
        place = shape.file.read()[1].place(row)
        return f"{place} has the label {shape.labels[row]}, but the parts of {name} in training are {known}."
