"""Shapes parsed once into a memory-mapped cache, which is rebuilt when one of their files changes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import jaxpar
from experiments.partseg.layout import ShapeFile
from experiments.partseg.point_files import normalised
from experiments.partseg.settings import PartsegSettings
from experiments.shared.caches import cached

log = logging.getLogger("jaxpar.experiments")


@dataclass(frozen=True)
class Shape:
    file: ShapeFile
    points: np.ndarray
    """`[points, 3 or 6]`, in the unit sphere."""
    labels: np.ndarray
    """`[points]`, as in the file."""
    distinct_labels: list[int]


def load_shapes(files: Sequence[ShapeFile], settings: PartsegSettings) -> list[Shape]:
    """The shapes of `files`, less up to `--skip-unreadable` faulty ones, which are logged."""
    if not files:
        return []
    choices = settings.normals, settings.most_parts, settings.skip_unreadable
    inputs = choices, [(file.points, file.labels, file.encoding) for file in files]
    folder, index = cached("partseg", inputs, lambda target: _parse(files, target, *choices))
    points = np.asarray(np.memmap(folder / "points.float32", np.float32, "r")).reshape(-1, 6 if settings.normals else 3)
    labels = np.asarray(np.memmap(folder / "labels.int32", np.int32, "r"))
    shapes = []
    for file, entry in zip(files, index, strict=True):
        if "error" in entry:
            log.warning(f"Left out: {entry['error']}")
        else:
            rows = slice(*entry["rows"])
            shapes.append(Shape(file, points[rows], labels[rows], entry["labels"]))
    return shapes


def _parse(files: Sequence[ShapeFile], folder: Path, normals: bool, most_parts: int, skip_unreadable: int) -> object:
    log.info(f"Reading {len(files):,} shapes into the cache.")
    index: list[dict[str, object]] = []
    rows = skipped = 0
    with (folder / "points.float32").open("wb") as all_points, (folder / "labels.int32").open("wb") as all_labels:
        for file in files:
            try:
                point_table, label_table = file.read()
                points = point_table.points(normals)
                labels = label_table.labels(most_parts, alone=label_table is not point_table)
            except jaxpar.InputError as error:
                skipped += 1
                if skipped > skip_unreadable or skipped == len(files):
                    raise
                index.append({"error": str(error)})
                continue
            all_points.write(normalised(points).tobytes())
            all_labels.write(labels.tobytes())
            index.append({"rows": [rows, rows + len(labels)], "labels": np.unique(labels).tolist()})
            rows += len(labels)
    return index
