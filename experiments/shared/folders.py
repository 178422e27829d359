"""Lists a data set's folders, in an order that never depends on the file system, and names what is left out."""

import logging
import os
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import jaxpar
from experiments.shared.images import SUFFIXES

_warn_once = cache(logging.getLogger("jaxpar.experiments").warning)
_CLUTTER = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"})
_MOST_NAMED = 10


def visible_entries(folder: Path) -> list[Path]:
    """Lists a folder's files and folders, without those that operating systems and notebooks leave behind."""
    return [folder / name for name in _visible_names(folder)]


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in _visible_names(folder) if not _is_image(name) and (folder / name).is_dir()]


def has_images(folder: Path) -> bool:
    """Whether images lie in `folder` itself."""
    return any(map(_is_image, _visible_names(folder)))


def canonical(name: str) -> str:
    """Spells a name for comparing: macOS stores an accent apart from its letter, other systems don't."""
    return unicodedata.normalize("NFC", name)


def report_left_out(folder: Path, names: Sequence[str]) -> None:
    """Names files in `folder` that aren't read. All but the first few are counted by their endings."""
    endings = Counter(Path(name).suffix.lower() or "with no ending" for name in names[_MOST_NAMED:])
    shown = [*names[:_MOST_NAMED], *(f"{count} more {ending}" for ending, count in endings.most_common(_MOST_NAMED))]
    if names:
        _warn_once(f"Left out {len(names)} of the files and folders in {folder}: {', '.join(shown)}.")


def report_unused(root: Path, used: Iterable[Path]) -> None:
    """Names everything below `root` that is neither among the `used` files and folders nor inside one of them."""
    top, taken = os.path.normpath(root.absolute()), set(map(os.path.abspath, used))
    above = {str(path) for folder in map(Path, {*map(os.path.dirname, taken)}) for path in (folder, *folder.parents)}

    def unused(folder: Path) -> Iterator[str]:
        for entry in visible_entries(folder):
            if str(entry) not in taken:
                yield from unused(entry) if str(entry) in above else [str(entry.relative_to(top))]

    if root.is_dir() and top not in taken:
        report_left_out(root, list(unused(Path(top))))


def image_names(folder: Path, others: list[str] | None = None, _above: frozenset[Path] = frozenset()) -> list[str]:
    """Lists every image below `folder`, relative to it. The other files are added to `others`, or else reported.

    Links are followed, unless they lead back up. No `Path` is made for an image, so a million take only seconds.
    """
    names = [] if (real := folder.resolve()) in _above else _visible_names(folder)
    images, present, left_out = [], set(names), [] if others is None else others
    for name in names:
        # A DICOM file beside its conversion would be the same example twice.
        is_twin = name.endswith(".dcm") and any(name[:-4] + end in present for end in (".png", ".jpg", ".jpeg"))
        if _is_image(name) and not is_twin:
            images.append(name)
        elif (folder / name).is_dir():
            images += [f"{name}/{inner}" for inner in image_names(folder / name, left_out, _above | {real})]
        else:
            left_out.append(name)
    if others is None:
        report_left_out(folder, left_out)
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


def images_by_class(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Gives each class's name and its `image_names`, in sorted order. A folder with no image is not a class."""
    found, folders = False, subfolders(folder)
    others = sorted(set(_visible_names(folder)) - {entry.name for entry in folders})
    for entry in folders:
        if names := image_names(entry, others):
            found = True
            yield entry.name, names
    report_left_out(folder, others)
    if not found:
        held = "images but no class folders" if has_images(folder) else "no images"
        raise jaxpar.InputError(f"{folder} holds {held}. Put each class's images in a folder named after the class.")


def class_numbers(names: Sequence[str], classes: Sequence[str], origin: object) -> list[int]:
    """Returns the place of each of `names` in the training `classes`, so that all splits number classes alike."""
    numbers = {canonical(name): number for number, name in enumerate(classes)}
    for name in names:
        if canonical(name) not in numbers:
            raise jaxpar.InputError(
                f"{origin} has the class {name!r}, which the training data lacks. Remove it, or train with it."
            )
    return [numbers[canonical(name)] for name in names]


def make_empty_folder(folder: Path) -> None:
    """Makes the folder that a generator of data writes into. If it can't, the program ends as for bad input."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fault = any(folder.iterdir()) and "it is not an empty folder"
    except OSError as error:
        fault = str(error.strerror)
    if fault:
        print(f"error: Can't write to {folder}: {fault}. Give a new folder.", file=sys.stderr)
        raise SystemExit(2)


def _visible_names(folder: Path) -> list[str]:
    try:
        names = os.listdir(folder)  # noqa: PTH208 - names are much quicker to make and sort than paths
    except OSError as error:
        raise jaxpar.InputError(f"Can't list {folder}: {error.strerror}.") from None
    return sorted((name for name in names if name[0] != "." and name.lower() not in _CLUTTER), key=canonical)


def _is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES
