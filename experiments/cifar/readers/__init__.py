"""Finds out which format `--data` is in."""

from functools import partial
from pathlib import Path

import jaxpar
from experiments.cifar.readers import batches, folders, idx
from experiments.cifar.readers.split import Split, Splits
from experiments.shared.folders import has_images, subfolders, visible_entries
from experiments.shared.images import SUFFIXES
from experiments.shared.splits import split_folders

__all__ = ["Split", "Splits", "find_splits"]

CHECKSUMS = {
    "www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz": "md5:c58f30108f718f92721af3b95e74349a",
    "www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz": "md5:eb9058c3a382ffc7106e4002c42a8d85",
}


def find_splits(location: str, *, labelled: bool = True) -> Splits:
    """The splits at a path, a URL or `tfds:NAME`. Unless `labelled`, loose images and a lone image will do."""
    if location.startswith("tfds:"):
        from experiments.cifar.readers import tfds  # Slow to import.

        return tfds.find(location.removeprefix("tfds:"))

    path = jaxpar.cluster.fetch(location, checksum=CHECKSUMS.get(location.partition("://")[2]))
    if path.is_dir() and len(entries := visible_entries(path)) == 1 and entries[0].is_file():
        unpacked = jaxpar.cluster.fetch(entries[0])  # A download that was left as its archive.
        path = unpacked if unpacked.is_dir() else path
    if not path.is_dir():
        if not labelled and path.suffix.lower() in SUFFIXES:
            return {"test": partial(folders.file_split, path, path.parent, [(path, -1)], [])}
        raise jaxpar.InputError(f"{path} is a single file. Give --data the data set's folder or its archive.")
    seen = set()
    while path.resolve() not in seen:
        seen.add(path.resolve())
        if splits := batches.find(path) or idx.find(path):
            return splits
        if not _is_wrapper(path):
            break
        path = subfolders(path)[0]
    return folders.find(path, labelled=labelled)


def _is_wrapper(folder: Path) -> bool:
    """True for a folder that only leads to the data, as an archive's top folder does, and not for a lone class."""
    inner = subfolders(folder)
    if len(inner) != 1 or split_folders(folder) or has_images(folder):
        return False
    return not has_images(inner[0]) or bool(split_folders(inner[0]))
