"""The images and masks of each split."""

import logging
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

import jaxpar
from experiments.semseg.settings import SemsegSettings
from experiments.shared.class_lists import find_class_list
from experiments.shared.folders import list_images, report_unused
from experiments.shared.images import SUFFIXES
from experiments.shared.lists import choose_base, find_lists, locate, read_list, relative_names, require_present
from experiments.shared.splits import Splits
from experiments.shared.tables import Row

log = logging.getLogger("jaxpar.experiments")

_COLUMNS = (
    ("image", "images", "img", "input", "path", "file", "filename"),
    ("mask", "masks", "label", "labels", "annotation", "segmentation", "seg", "gt", "target", "ground_truth"),
)


@dataclass(frozen=True)
class Pairs:
    """A source of `(image, mask)` paths. `names` are the images' paths within the data."""

    images: list[Path]
    masks: list[Path]
    names: list[str]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Path, Path]:
        return self.images[index], self.masks[index]

    def describe(self, index: int) -> str:
        return str(self.images[index])


class Layout:
    def __init__(self, data: Path, settings: SemsegSettings) -> None:
        self._data, self._settings = data, settings
        self._root, self._lists = find_lists(data, settings)
        self._lines = cache(partial(_read_lines, encoding=settings.encoding))

    def class_list(self) -> Path | None:
        folders = [self._root, *(file.parent for file in self._lists.values() if file.is_file())]
        return find_class_list(folders, ("labels.txt", "classes.txt"))

    def splits(self) -> Splits[Pairs]:
        return Splits(self._data, {split: partial(self._pairs, split) for split in self.scored}, lambda pairs: pairs)

    def report_unused(self, splits: Splits[Pairs]) -> None:
        """Names the files that no list has."""
        used = [*self._lists.values(), *filter(None, [self.class_list()])]
        for split, file in self._lists.items():
            used += self._located(self._lines(file), 0) + (splits[split].masks if split in self.scored else [])
        report_unused(self._data, used)

    @cached_property
    def scored(self) -> list[str]:
        """The splits that have masks. A test list without any serves `predict` alone."""
        lists = dict(self._lists)
        if not lists:
            raise jaxpar.InputError(
                f"{self._data} has no list like train_list.txt, val_list.txt or test_list.txt, with an image and its "
                "mask on each line. Write one, or name yours with --train-list or --test-list."
            )
        if "test" in lists and len(lists) > 1 and not any(map(_has_mask, self._lines(lists["test"]))):
            log.info("%s has no masks, so it is not scored.", lists.pop("test"))
        return list(lists)

    def _pairs(self, split: str) -> Pairs:
        lines = self._lines(self._lists[split])
        if split == "test" and 0 < len(scored := list(filter(_has_mask, lines))) < len(lines):
            log.warning("%d lines of %s have no mask, and are not scored.", len(lines) - len(scored), lines[0].file)
            lines = scored
        for line in lines:
            if not _has_mask(line):
                raise jaxpar.InputError(
                    f"Only {line.cells[0]!r} is in {line}. Give an image and then its mask, or start a title or a note "
                    "with '# '."
                )
        images, masks = self._located(lines, 0), self._located(lines, 1)
        require_present(zip(images + masks, lines * 2, strict=True), self._settings.skip_unreadable)
        for image, mask, line in zip(images, masks, lines, strict=True):
            if image == mask:
                raise jaxpar.InputError(f"In {line}, the image and the mask are the same file. Give their folders too.")
        return Pairs(images, masks, relative_names(images, self._root))

    def to_predict(self, output: Path) -> tuple[list[Path], list[str]]:
        """Images and their names: those of the last list, else all but earlier predictions."""
        if self._lists:
            lines = self._lines(list(self._lists.values())[-1])
            images = self._located(lines, 0)
            require_present(zip(images, lines, strict=True), self._settings.skip_unreadable)
            return images, relative_names(images, self._root)
        if self._data.is_file():
            return [self._data], [self._data.name]
        earlier = [output.resolve() / part for part in ("predicted", "overlays")]
        real = self._data.resolve()
        images = [image for image in list_images(real) if not any(map(image.is_relative_to, earlier))]
        if not images:
            raise jaxpar.InputError(f"{self._data} holds no images and no list.")
        return images, relative_names(images, real)

    def _located(self, lines: list[Row], column: int) -> list[Path]:
        beside = lines[0].file.absolute().parent
        base = choose_base(lines, (self._root, beside, beside.parent))
        return [locate(line.cells[column], base) for line in lines]


def _read_lines(file: Path, encoding: str | None) -> list[Row]:
    lines = read_list(file, _COLUMNS, SUFFIXES, encoding)
    for line in lines:
        if len(line.cells) > 2:
            raise jaxpar.InputError(
                f"There are {len(line.cells)} cells in {line}. Give an image and its mask, add a header that names "
                "the columns image and mask, or start a title or a note with '# '."
            )
    return lines


def _has_mask(line: Row) -> bool:
    return any(line.cells[1:])
