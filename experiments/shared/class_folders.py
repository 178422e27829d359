"""Lists images in folders: `ROOT/[SPLIT/]CLASS/**/IMAGE`. The order never depends on the file system."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import jaxpar
from experiments.shared.images import SUFFIXES

_warn_once = cache(logging.getLogger("jaxpar.experiments").warning)
SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_CLUTTER = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"})


def visible_entries(folder: Path) -> list[Path]:
    """A folder's files and folders by name, without those that operating systems and notebooks leave behind."""
    return [folder / name for name in _visible_names(folder)]


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in _visible_names(folder) if not _is_image(name) and (folder / name).is_dir()]


def has_images(folder: Path) -> bool:
    """True if images lie in `folder` itself."""
    return any(map(_is_image, _visible_names(folder)))


def canonical(name: str) -> str:
    """One spelling for comparing names: macOS stores an accent apart from its letter, other systems don't."""
    return unicodedata.normalize("NFC", name)


def image_names(folder: Path, others: list[str] | None = None) -> list[str]:
    """Every image file below `folder`, relative to it. The other files are added to `others`, or else reported."""
    left_out = [] if others is None else others
    names = _images_below(folder, frozenset(), left_out)
    if others is None:
        report_left_out(folder, left_out, "images")
    return names


def report_left_out(folder: Path, names: Sequence[str], wanted: str) -> None:
    if names:
        endings = Counter(os.path.splitext(name)[1].lower() or "with no ending" for name in names)  # noqa: PTH122
        kinds = ", ".join(f"{count} {ending}" for ending, count in endings.most_common(5))
        files = f"{len(names)} file{'s' * (len(names) > 1)}"
        _warn_once("Left out %s in %s, not being %s: %s (such as %s).", files, folder, wanted, kinds, names[0])


def _images_below(folder: Path, parents: frozenset[Path], others: list[str]) -> list[str]:
    """Links are followed, except those that lead back up.

    It makes no `Path` and no system call for an image, which is what lets a million be listed in seconds.
    """
    real = folder.resolve()
    if real in parents:
        return []
    images, names = [], _visible_names(folder)
    present = set(names)
    for name in names:
        # A DICOM file beside its conversion would be the same example twice.
        is_twin = name.endswith(".dcm") and any(name[:-4] + end in present for end in (".png", ".jpg", ".jpeg"))
        if _is_image(name) and not is_twin:
            images.append(name)
        elif (folder / name).is_dir():
            images += [f"{name}/{inner}" for inner in _images_below(folder / name, parents | {real}, others)]
        else:
            others.append(name)
    return images


def list_images(folder: Path) -> list[Path]:
    return [folder / name for name in image_names(folder)]


def below_top_folders(root: Path, holds_data: Callable[[Path], object]) -> Path:
    """Goes down through lone folders, such as an archive's top one, to the first that `holds_data`; else `root`."""
    folder, seen = root, set()
    while not holds_data(folder):
        inner = subfolders(folder)
        if len(inner) != 1 or folder.resolve() in seen:
            return root
        seen.add(folder.resolve())
        folder = inner[0]
    return folder


def class_splits(root: Path) -> dict[str, Path]:
    """The folder that holds each split's class folders. With no split folders, all of `root` is training data."""
    splits = split_folders(root)
    others = [folder for folder in subfolders(root) if folder not in splits.values()]
    # Among other folders of images, "train" is the vehicle, as in CIFAR-100.
    if not splits or (not any(map(subfolders, splits.values())) and any(map(has_images, others))):
        return {"train": root}
    return splits


def split_folders(root: Path) -> dict[str, Path]:
    """Those of "train", "val" and "test" that have a folder in `root`, under any usual name and letter case."""
    found: dict[str, Path] = {}
    for folder in subfolders(root):
        for split, names in SPLIT_NAMES.items():
            if folder.name.lower() in names and found.setdefault(split, folder) != folder:
                raise jaxpar.InputError(f"{found[split]} and {folder} both look like the {split} split. Keep one.")
    return found


def images_by_class(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each class's name and its `image_names`, in sorted order. A folder with no image is not a class."""
    found, folders = False, subfolders(folder)
    others = sorted(set(_visible_names(folder)) - {entry.name for entry in folders})
    for entry in folders:
        if names := image_names(entry, others):
            found = True
            yield entry.name, names
    report_left_out(folder, others, "images in a class folder")
    if not found:
        held = "images but no class folders" if has_images(folder) else "no images"
        raise jaxpar.InputError(f"{folder} holds {held}. Put each class's images in a folder named after the class.")


def list_classes(folder: Path) -> dict[str, list[Path]]:
    return {name: [folder / name / image for image in images] for name, images in images_by_class(folder)}


def class_numbers(names: Sequence[str], classes: Sequence[str], origin: object) -> list[int]:
    """The place of each of `names` in the training `classes`, so that all splits number classes alike."""
    numbers = {canonical(name): number for number, name in enumerate(classes)}
    for name in names:
        if canonical(name) not in numbers:
            raise jaxpar.InputError(
                f"{origin} has the class {name!r}, which the training data lacks. Remove it, or train with it."
            )
    return [numbers[canonical(name)] for name in names]


def _visible_names(folder: Path) -> list[str]:
    try:
        names = os.listdir(folder)  # noqa: PTH208 - names are much quicker to make and sort than paths
    except OSError as error:
        raise jaxpar.InputError(f"Can't list {folder}: {error.strerror}.") from None
    return sorted((name for name in names if name[0] != "." and name.lower() not in _CLUTTER), key=canonical)


def _is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES
