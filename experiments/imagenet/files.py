"""Lists of image files that stay small at ImageNet's size, where a `Path` for each file would take half a gigabyte."""

import bisect
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar
from experiments.shared.folders import (
    below_top_folders,
    class_numbers,
    image_names,
    images_by_class,
    subfolders,
)
from experiments.shared.splits import class_splits, report_splits, split_folders


class ImageFiles:
    """Files below `folder`, class by class, with all names in one string of bytes.

    Args:
        groups: Each class's folder name ("" for `folder` itself) and the files below it, at least one.
    """

    def __init__(self, folder: Path, groups: Iterable[tuple[str, list[str]]]) -> None:
        self.folder = folder
        self.classes: list[str] = []
        self._packed = bytearray()
        bounds, counts = [np.zeros(1, np.int64)], []
        for name, files in groups:
            block = os.fsencode("\0".join(files) + "\0")
            bounds.append(len(self._packed) + 1 + np.flatnonzero(np.frombuffer(block, np.uint8) == 0))
            self._packed += block
            self.classes.append(name)
            counts.append(len(files))
        self._bounds, self._class_ends = np.concatenate(bounds), list(itertools.accumulate(counts))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def class_of(self, index: int) -> int:
        return bisect.bisect_right(self._class_ends, index)

    def name(self, index: int) -> str:
        file = os.fsdecode(bytes(self._packed[self._bounds[index] : self._bounds[index + 1] - 1]))
        return f"{self.classes[self.class_of(index)]}/{file}".lstrip("/")

    @property
    def names(self) -> Iterator[str]:
        return map(self.name, range(len(self)))


class Examples:
    """`{"path", "label"}` for each file, numbered as in the run's `classes`; None leaves the labels out."""

    def __init__(self, files: ImageFiles, classes: Sequence[str] | None) -> None:
        self._files = files
        self._numbers = None if classes is None else class_numbers(files.classes, classes, files.folder)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        example: dict[str, Any] = {"path": self._files.folder / self._files.name(index)}
        if self._numbers is not None:
            example["label"] = np.int32(self._numbers[self._files.class_of(index)])
        return example

    def describe(self, index: int) -> str:
        return str(self._files.folder / self._files.name(index))


def labelled_folders(root: Path) -> dict[str, Path]:
    """The folder of each split, but not a test folder of loose images, as ImageNet's: that is for `predict`."""
    if not root.is_dir():
        raise jaxpar.InputError(f"{root} is a file. Give a folder or an archive with a folder for each class.")
    folders = _splits_below(root)
    if "test" in folders and len(folders) > 1 and not subfolders(folders["test"]):
        del folders["test"]
    report_splits(root, folders)
    return folders


def labelled(folder: Path) -> ImageFiles:
    return ImageFiles(folder, images_by_class(folder))


def unlabelled(root: Path) -> ImageFiles:
    """One image; or those of the test split, else of the validation split, else all below `root`."""
    if not root.is_dir():
        return ImageFiles(root.parent, [("", [root.name])])
    folders = _splits_below(root)
    folder = folders.get("test") or folders.get("val") or root
    report_splits(root, {"predict": folder})
    if not (names := image_names(folder)):
        raise jaxpar.InputError(f"{folder} holds no images.")
    return ImageFiles(folder, [("", names)])


def _splits_below(root: Path) -> dict[str, Path]:
    return class_splits(below_top_folders(root, lambda folder: split_folders(folder) or len(subfolders(folder)) > 1))
