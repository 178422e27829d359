"""IDX files, the format of MNIST and Fashion-MNIST, with or without gzip."""

import gzip
import math
import re
import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np

import jaxpar
from experiments.cifar.readers.split import Split, Splits, array_split, numbered_classes
from experiments.shared.folders import visible_entries
from experiments.shared.splits import report_splits

MAX_BYTES = 8 * 2**30
_NAME = re.compile(r"(.*)(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTE = 8


def find(folder: Path) -> Splits:
    files: dict[str, dict[str, Path]] = {}
    prefixes = set()
    for path in visible_entries(folder):
        if (match := _NAME.fullmatch(path.name.lower())) and path.is_file():
            prefixes.add(match[1])
            files.setdefault("train" if match[2] == "train" else "test", {}).setdefault(match[3], path)
    if len(prefixes) > 1:
        raise jaxpar.InputError(f"{folder} holds several IDX data sets: {sorted(prefixes)}. Give each its own folder.")
    if files:
        report_splits(folder, {split: list(pair.values()) for split, pair in files.items()})
    return {split: partial(_read_split, pair) for split, pair in files.items()}


def _read_split(files: dict[str, Path]) -> Split:
    for kind, other in (("images", "labels"), ("labels", "images")):
        if kind not in files:
            raise jaxpar.InputError(f"{files[other]} has no file of {kind} beside it.")
    images, labels = read_idx(files["images"], dimensions=3), read_idx(files["labels"], dimensions=1)
    if len(images) != len(labels):
        raise jaxpar.InputError(
            f"{files['images']} has {len(images):,} images, but {files['labels']} has {len(labels):,} labels."
        )
    return array_split(files["labels"], images, labels, numbered_classes(int(labels.max()) + 1))


def read_idx(path: Path, *, dimensions: int) -> np.ndarray:
    """The uint8 array in a file. Browsers unpack downloads without renaming them, so the content tells if it's gzip."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            if file.read(4) != bytes([0, 0, _UNSIGNED_BYTE, dimensions]):
                raise jaxpar.InputError(f"{path} is not an IDX file of unsigned bytes in {dimensions} dimensions.")
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            size = math.prod(shape)
            if not 0 < size <= MAX_BYTES:
                fault = f"larger than the limit of {MAX_BYTES // 2**30} GiB" if size else "empty"
                raise jaxpar.InputError(f"{path} is {fault}: its shape is {shape}.")
            # One byte more, which makes gzip verify its checksum.
            content = file.read(size + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise jaxpar.InputError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if len(content) != size:
        raise jaxpar.InputError(f"{path} is damaged or cut short: its size doesn't fit {shape}. Download it again.")
    return np.frombuffer(content, np.uint8).reshape(shape)
