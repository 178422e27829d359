"""Records as arrays of one shape, whatever boxes and sentences an image has or lacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

import jaxpar
from experiments.regions.data.records import Region
from experiments.regions.data.splits import Split
from experiments.regions.language.vocabulary import Vocabulary
from experiments.shared.pixels import read_pixels

MOST_SHIFT, MOST_DEGREES = 0.02, 2.0


@dataclass(frozen=True)
class Frame:
    """Where an image of `width` and `height` lies in the model's square: long side to `size`, centred."""

    width: int
    height: int
    size: int

    @property
    def sides(self) -> np.ndarray:
        own = np.array([self.width, self.height])
        return np.maximum(np.rint(own * self.size / own.max()), 1).astype(int)

    @property
    def margins(self) -> np.ndarray:
        return (self.size - self.sides) // 2

    def to_square(self, boxes: np.ndarray) -> np.ndarray:
        own = np.tile([self.width, self.height], 2)
        return boxes.clip(0, own) * np.tile(self.sides, 2) / own + np.tile(self.margins, 2)

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        own = np.tile([self.width, self.height], 2)
        return ((boxes - np.tile(self.margins, 2)) * own / np.tile(self.sides, 2)).clip(0, own)


def true_regions(regions: Sequence[Region], frame: Frame) -> dict[str, np.ndarray]:
    """A box that is absent, empty or outside the image isn't `present`."""
    boxes = frame.to_square(np.array([region.box or (0, 0, 0, 0) for region in regions], float))
    return {
        "boxes": boxes.astype(np.float32),
        "present": _has_area(boxes),
        "has_sentence": np.array([bool(region.sentence) for region in regions]),
        "abnormal": np.array([region.abnormal for region in regions]),
    }


class Images:
    """All that `eval` and `predict` give the model: each image, and its size before scaling."""

    def __init__(self, split: Split, size: int, channels: int) -> None:
        self.split, self.size, self.channels = split, size, channels

    def __len__(self) -> int:
        return len(self.split)

    def describe(self, index: int) -> str:
        return str(self.split.path(index))

    def __getitem__(self, index: int) -> dict[str, Any]:
        pixels = read_pixels(self.split.path(index))
        if self.channels == 1:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        frame = Frame(pixels.shape[1], pixels.shape[0], self.size)
        (width, height), (left, top) = frame.sides.tolist(), frame.margins.tolist()
        square = np.zeros((self.size, self.size, self.channels), np.uint8)
        scaled = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
        square[top : top + height, left : left + width] = scaled.reshape(height, width, -1)
        return {"image": square, "size": np.array([frame.width, frame.height], np.int32)}


class Examples(Images):
    """Images with their labels, for the loss."""

    def __init__(self, images: Images, names: Sequence[str], vocabulary: Vocabulary, longest: int) -> None:
        super().__init__(images.split, images.size, images.channels)
        require_labels(self.split, names)
        self._names, self._vocabulary, self._longest = names, vocabulary, longest

    def __getitem__(self, index: int) -> dict[str, Any]:
        example, regions = super().__getitem__(index), self.split.records[index].in_order(self._names)
        tokens, lengths = self._vocabulary.padded([region.sentence for region in regions], self._longest)
        width, height = example["size"].tolist()
        truth = true_regions(regions, Frame(width, height, self.size))
        return {"image": example["image"], "tokens": tokens, "lengths": lengths, **truth}


def require_labels(split: Split, names: Sequence[str]) -> None:
    for record in split.records:
        if record.regions is None:
            raise jaxpar.InputError(
                f"There are no regions in {record.origin}. Only predict works without labels; "
                "for an image that has no region, give an empty list."
            )
        record.in_order(names)


def nudged(example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """Shifts and turns the image a little. Each box becomes the upright one around its moved corners."""
    image, size = example["image"], len(example["image"])
    turn = cv2.getRotationMatrix2D((size / 2, size / 2), rng.uniform(-MOST_DEGREES, MOST_DEGREES), 1)
    matrix = turn + np.outer(size * rng.uniform(-MOST_SHIFT, MOST_SHIFT, 2), [0, 0, 1])
    corners = example["boxes"][:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ matrix[:, :2].T + matrix[:, 2]
    boxes = np.concatenate([corners.min(1), corners.max(1)], 1).clip(0, size)
    return example | {
        "image": cv2.warpAffine(image, matrix, (size, size)).reshape(image.shape),
        "boxes": boxes.astype(np.float32),
        "present": example["present"] & _has_area(boxes),
    }


def _has_area(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((boxes[:, 2:] > boxes[:, :2]).all(1))
