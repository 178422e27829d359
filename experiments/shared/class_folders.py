"""Lists images in folders: `ROOT/[SPLIT/]CLASS/**/IMAGE`. The order never depends on the file system."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import jaxpar
from experiments.shared.images import SUFFIXES

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_CLUTTER = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"})


def visible_entries(folder: Path) -> list[Path]:
    """A folder's files and folders by name, without those that operating systems and notebooks leave behind."""
    try:
        names = os.listdir(folder)  # noqa: PTH208 - sorting names is much quicker than sorting paths
    except OSError as error:
        raise jaxpar.InputError(f"Can't list {folder}: {error.strerror}.") from None
    names.sort(key=canonical)
    return [folder / name for name in names if not name.startswith(".") and name.lower() not in _CLUTTER]


def subfolders(folder: Path) -> list[Path]:
    return [entry for entry in visible_entries(folder) if not _is_image(entry) and entry.is_dir()]


def canonical(name: str) -> str:
    """One spelling for comparing names: macOS stores an accent apart from its letter, other systems don't."""
    return unicodedata.normalize("NFC", name)


def list_images(folder: Path, _parents: frozenset[Path] = frozenset()) -> list[Path]:
    """Every image file below `folder`. Links are followed, except those that lead back up."""
    real = folder.resolve()
    if real in _parents:
        return []
    images = []
    for entry in visible_entries(folder):
        if _is_image(entry):
            images.append(entry)
        elif entry.is_dir():
            images += list_images(entry, _parents | {real})
    return images


def split_folders(root: Path) -> dict[str, Path]:
    """Those of "train", "val" and "test" that have a folder in `root`, under any usual name and letter case."""
    found: dict[str, Path] = {}
    for folder in subfolders(root):
        for split, names in SPLIT_NAMES.items():
            if folder.name.lower() in names and found.setdefault(split, folder) != folder:
                raise jaxpar.InputError(f"{found[split]} and {folder} both look like the {split} split. Keep one.")
    return found


def list_classes(folder: Path) -> dict[str, list[Path]]:
    """The images of each class folder, by class name in sorted order. A folder with no image is not a class."""
    found = {entry.name: images for entry in subfolders(folder) if (images := list_images(entry))}
    if not found:
        held = "images but no class folders" if list_images(folder) else "no images"
        raise jaxpar.InputError(f"{folder} holds {held}. Put each class's images in a folder named after the class.")
    return found


def class_numbers(names: Sequence[str], classes: Sequence[str], origin: object) -> list[int]:
    """The place of each of `names` in the training `classes`, so that all splits number classes alike."""
    numbers = {canonical(name): number for number, name in enumerate(classes)}
    for name in names:
        if canonical(name) not in numbers:
            raise jaxpar.InputError(
                f"{origin} has the class {name!r}, which the training data lacks. Remove it, or train with it."
            )
    return [numbers[canonical(name)] for name in names]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES
