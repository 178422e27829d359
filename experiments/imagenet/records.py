"""Images with class numbers in shards: WebDataset's tar, Hugging Face's Parquet, TFRecord or ArrayRecord."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar
from experiments.shared.images import SUFFIXES
from experiments.shared.splits import report_splits, shard_splits

_SHARDS = (".tar", ".parquet", ".tfrecord", ".array_record")
_IMAGES = ("image", "img", "image/encoded", *sorted(suffix[1:] for suffix in SUFFIXES))
_LABELS = ("cls", "label", "image/class/label")
_MOST_SURVEYED, _USUAL_CLASSES = 20_000, 1000


def find(location: str, val: str | None) -> dict[str, Any]:
    """The shards of each split; nothing for class folders, or for an archive of them."""
    root = Path(location).expanduser()
    is_archive = location.lower().endswith(".tar") and not any(mark in location for mark in ("*", "..", "s3:", "gs:"))
    names = (name for _, _, names in os.walk(root) for name in names)
    if is_archive or any(Path(name).suffix.lower() in SUFFIXES for name in names):
        return {}
    if splits := shard_splits(location, _SHARDS, val):
        report_splits(root, splits)
    return splits


class Records:
    """The counterpart of `Splits`. Nothing is held out, since shards are often sorted by class."""

    def __init__(self, files: Mapping[str, Any]) -> None:
        self._files, self.validates = files, "val" in files
        self.has_held_out = list(files) != ["train"]

    def _open(self, *splits: str) -> Any:
        if not (present := [split for split in splits if split in self._files]):
            raise jaxpar.InputError(f"The shards have no {splits[0]} split, only {' and '.join(self._files)}.")
        return jaxpar.data.shards(self._files[present[0]])

    def count_classes(self) -> int:
        """The labels of a large set would take a pass over all of it."""
        train, highest = self._open("train"), 1
        if len(train) > _MOST_SURVEYED:
            return _USUAL_CLASSES
        for index in range(len(train)):
            try:
                highest = max(highest, _label(train[index]))
            except ValueError:  # It is reported when its turn comes.
                continue
        return highest + 1

    def labelled(self, split: str, classes: int) -> Any:
        def example(record: dict[str, Any], _: np.random.Generator) -> dict[str, Any]:
            if not 0 <= (label := _label(record)) < classes:
                raise jaxpar.InputError(f"Its label is {label}, but the model has {classes} classes. See --classes.")
            return {"path": _image(record), "label": np.int32(label)}

        # The test shards of public sets have no labels.
        return jaxpar.data.map(self._open(*(("val", "test", "train") if split == "test" else (split,))), example)

    def unlabelled(self) -> Any:
        return jaxpar.data.map(self._open("test", "val", "train"), lambda record, _: {"path": _image(record)})


def _image(record: Mapping[str, Any]) -> bytes:
    image = _first(record, _IMAGES, "image")
    return bytes(image["bytes"] if isinstance(image, dict) else image)


def _label(record: Mapping[str, Any]) -> int:
    return int(_first(record, _LABELS, "class number"))


def _first(record: Mapping[str, Any], names: tuple[str, ...], what: str) -> Any:
    for name in names:
        if record.get(name) is not None:
            return record[name]
    raise jaxpar.InputError(f"It has no {what}: its columns are {list(record)}, and none is {', '.join(names[:3])}.")
