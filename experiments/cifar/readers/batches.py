"""CIFAR-10 and CIFAR-100 as distributed: pickled batches, and binary records."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar
from experiments.cifar.readers.split import Split, Splits, array_split, check_labels, numbered_classes
from experiments.shared.splits import report_splits
from experiments.shared.text_files import decoded, read_text
from jaxpar.models import read_pickle

IMAGE_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class Layout:
    """One distribution's file names. With `coarse`, each image has a coarse label before its fine one."""

    train: str
    test: str
    names: str
    coarse: bool


LAYOUTS = (
    Layout("data_batch_[0-9]", "test_batch", "batches.meta", coarse=False),
    Layout("data_batch_[0-9].bin", "test_batch.bin", "batches.meta.txt", coarse=False),
    Layout("train", "test", "meta", coarse=True),
    Layout("train.bin", "test.bin", "fine_label_names.txt", coarse=True),
)


def find(folder: Path) -> Splits:
    for layout in LAYOUTS:
        splits = {
            split: files
            for split, pattern in (("train", layout.train), ("test", layout.test))
            if (files := sorted(path for path in folder.glob(pattern) if path.is_file()))
        }
        if splits:
            names = folder / layout.names
            report_splits(folder, splits | ({"classes": [names]} if names.exists() else {}))
            return {split: partial(_read_split, files, layout) for split, files in splits.items()}
    return {}


def _read_split(files: list[Path], layout: Layout) -> Split:
    folder = files[0].parent
    classes = _class_names(folder / layout.names)
    batches = [(_read_binary if file.suffix == ".bin" else _read_pickled)(file, layout.coarse) for file in files]
    pixels, labels = (np.concatenate(parts) for parts in zip(*batches, strict=True))
    # Without the file of names, the labels are all there is to go by. One byte holds any of CIFAR's.
    classes = classes or numbered_classes(min(int(labels[:, -1].max()) + 1, 256))
    for file, (_, batch_labels) in zip(files, batches, strict=True):
        check_labels(batch_labels[:, -1], len(classes), file)
    images = np.ascontiguousarray(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    origin = files[0] if len(files) == 1 else folder / "data_batch_*"
    return array_split(
        origin, images, labels[:, -1], classes, lambda: superclasses(labels, classes, origin) if layout.coarse else None
    )


def superclasses(labels: np.ndarray, classes: list[str], origin: object) -> list[int]:
    """Each class's coarse label, from rows of (coarse, fine)."""
    found = [np.unique(labels[labels[:, 1] == label, 0]) for label in range(len(classes))]
    for name, coarse in zip(classes, found, strict=True):
        if len(coarse) != 1:
            raise jaxpar.InputError(f"In {origin}, the class {name!r} has {len(coarse)} coarse labels instead of one.")
    return [int(coarse[0]) for coarse in found]


def _read_binary(file: Path, coarse: bool) -> tuple[np.ndarray, np.ndarray]:
    """Pixels, `[count, 3072]`, and labels, `[count, 1]` or with `coarse` `[count, 2]`."""
    label_bytes = 1 + coarse
    try:
        content = np.fromfile(file, np.uint8)
    except OSError as error:
        raise jaxpar.InputError(f"Can't read {file}: {error.strerror}.") from None
    if not len(content) or len(content) % (label_bytes + IMAGE_BYTES):
        raise jaxpar.InputError(
            f"{file} is empty or cut short: {len(content):,} bytes, where each image takes "
            f"{label_bytes + IMAGE_BYTES:,}. Download it again."
        )
    records = content.reshape(-1, label_bytes + IMAGE_BYTES)
    return records[:, label_bytes:], records[:, :label_bytes].astype(np.int64)


def _read_pickled(file: Path, coarse: bool) -> tuple[np.ndarray, np.ndarray]:
    batch = _read_dict(file)
    keys = ("coarse_labels", "fine_labels") if coarse else ("labels",)
    try:
        pixels, labels = batch["data"], np.column_stack([batch[key] for key in keys])
        if pixels.dtype == np.uint8 and pixels.shape == (len(labels), IMAGE_BYTES) and labels.dtype.kind in "iu":
            return pixels, labels.astype(np.int64)
    except (KeyError, ValueError, AttributeError):
        pass
    raise jaxpar.InputError(
        f"{file} is not a CIFAR batch: it must hold 'data', uint8 [images, {IMAGE_BYTES}], and one whole number per "
        f"image in {' and '.join(map(repr, keys))}."
    )


def _read_dict(file: Path) -> dict[str, Any]:
    content = read_pickle(file)
    return {_text(key, file): value for key, value in content.items()} if isinstance(content, dict) else {}


def _class_names(file: Path) -> list[str]:
    if not file.exists():
        return []
    if file.suffix == ".txt":
        return [name for line in read_text(file).splitlines() if (name := line.strip())]
    meta = _read_dict(file)
    names = meta.get("label_names", meta.get("fine_label_names"))
    if not isinstance(names, list | tuple):
        raise jaxpar.InputError(f"{file} lists no 'label_names' or 'fine_label_names'. Download it again.")
    return [_text(name, file) for name in names]


def _text(value: object, file: Path) -> str:
    return decoded(value, f"A name in {file}") if isinstance(value, bytes) else str(value)
