"""Image files in one folder per class, with or without train, val and test folders above those."""

import logging
from functools import partial
from pathlib import Path

from experiments.cifar.readers.split import Split, Splits
from experiments.shared.class_folders import list_classes, list_images, split_folders, subfolders, visible_entries
from experiments.shared.images import SUFFIXES, read_image

log = logging.getLogger("jaxpar.experiments")


def find(root: Path, *, labelled: bool = True) -> Splits:
    """With no split folders, all of `root` is training data. Unless `labelled`, images may lie anywhere."""
    read = _read_classes if labelled else _read_unlabelled
    return {split: partial(read, folder, root) for split, folder in _splits(root).items()}


def has_images(folder: Path) -> bool:
    """True if images lie in `folder` itself."""
    return any(entry.suffix.lower() in SUFFIXES for entry in visible_entries(folder))


def _splits(root: Path) -> dict[str, Path]:
    splits = split_folders(root)
    others = [folder for folder in subfolders(root) if folder not in splits.values()]
    # Among other folders of images, "train" is the vehicle, as in CIFAR-100.
    if not splits or (not any(map(subfolders, splits.values())) and any(map(has_images, others))):
        return {"train": root}
    return splits


def _read_classes(folder: Path, root: Path) -> Split:
    classes = list_classes(folder)
    if has_images(folder):
        log.warning("The images directly in %s belong to no class folder, and are left out.", folder)
    examples = [(path, label) for label, paths in enumerate(classes.values()) for path in paths]
    return file_split(folder, root, examples, list(classes))


def _read_unlabelled(folder: Path, root: Path) -> Split:
    return file_split(folder, root, [(path, -1) for path in list_images(folder)], [])


def file_split(origin: Path, root: Path, examples: list[tuple[Path, int]], classes: list[str]) -> Split:
    return Split(
        origin=str(origin),
        names=[path.relative_to(root).as_posix() for path, _ in examples],
        classes=classes,
        read=lambda row: (read_image(examples[row][0]), examples[row][1]),
    )
