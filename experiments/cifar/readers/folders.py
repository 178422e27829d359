"""Image files in one folder per class, with or without train, val and test folders above those."""

from functools import partial
from pathlib import Path

from experiments.cifar.readers.split import Split, Splits
from experiments.shared.folders import images_by_class, list_images
from experiments.shared.images import read_image
from experiments.shared.splits import class_splits, report_splits


def find(root: Path, *, labelled: bool = True) -> Splits:
    """With no split folders, all of `root` is training data. Unless `labelled`, images may lie anywhere."""
    read = _read_classes if labelled else _read_unlabelled
    folders = class_splits(root)
    report_splits(root, folders)
    return {split: partial(read, folder, root) for split, folder in folders.items()}


def _read_classes(folder: Path, root: Path) -> Split:
    classes = dict(images_by_class(folder))
    examples = [(folder / name / image, label) for label, name in enumerate(classes) for image in classes[name]]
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
