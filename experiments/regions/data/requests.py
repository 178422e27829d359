"""What the user asks to have described, in place of the model's own choice: named regions, or boxes of their own."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxpar
from experiments.regions.data.examples import Frame, Images, true_regions
from experiments.regions.data.records import Record, Region
from experiments.regions.data.splits import Split
from experiments.shared.config import suggestion
from experiments.shared.folders import canonical

MOST_BOXES = 256  # Every image gets as many places as the one with the most boxes.


def picked_places(picked: Sequence[str], names: Sequence[str]) -> tuple[int, ...]:
    places = {name: place for place, name in enumerate(names)}
    for name in picked:
        if canonical(name) not in places:
            hint = suggestion(name, names) or f" It has: {', '.join(names)}."
            raise jaxpar.InputError(f"The model has no region {name!r}. Quote a name that has spaces.{hint}")
    return tuple(sorted({places[canonical(name)] for name in picked}))


def with_boxes(split: Split, corners: Sequence[float]) -> Split:
    """Every image has these boxes, four numbers each, as its only regions."""
    boxes = np.reshape(corners, (-1, 4)).tolist()
    regions = {f"box {number}": Region(tuple(box)) for number, box in enumerate(boxes, 1)}
    records = [dataclasses.replace(record, regions=regions, report=None) for record in split.records]
    return dataclasses.replace(split, records=records)


class DrawnBoxes(Images):
    """Images with the boxes of their records, under any names.

    Attributes:
        drawn: For each image, its regions that have a box, by name.
    """

    def __init__(self, images: Images, names: Sequence[str]) -> None:
        super().__init__(images.split, images.size, images.channels)
        self.drawn = [_boxed_regions(record, names) for record in self.split.records]
        self._places = max(map(len, self.drawn))
        if not self._places:
            raise jaxpar.InputError(
                "--boxes-from-data needs a table whose images have regions with boxes, and --data has none. "
                "--boxes X1 Y1 X2 Y2 gives a box directly."
            )
        if self._places > MOST_BOXES:
            raise jaxpar.InputError(f"An image has {self._places} boxes. Give it several rows of up to {MOST_BOXES}.")

    def __getitem__(self, index: int) -> dict[str, Any]:
        example, regions = super().__getitem__(index), list(self.drawn[index].values())
        width, height = example["size"].tolist()
        placed = true_regions(regions + [Region()] * (self._places - len(regions)), Frame(width, height, self.size))
        return example | {"boxes": placed["boxes"], "present": placed["present"]}


def _boxed_regions(record: Record, names: Sequence[str]) -> dict[str, Region]:
    regions = record.regions or {}
    if 0 in regions:  # The original's layout numbers the model's own regions.
        regions = dict(zip(names, record.in_order(names), strict=True))
    return {name: region for name, region in regions.items() if region.box}
