"""Labels for every point of a file or folder.

A model knows the density of `--points` points. So a cloud is dealt at random into samples of that size, each of which
covers the whole shape, and every point gets its label from the model itself.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar
from experiments.partseg import export
from experiments.partseg.layout import CATEGORY_TABLE, Layout, find_root
from experiments.partseg.parts import Parts
from experiments.partseg.point_files import Points, normalised
from experiments.partseg.settings import PartsegSettings
from experiments.shared.folders import report_left_out

log = logging.getLogger("jaxpar.experiments")

SUFFIXES = (".txt", ".pts", ".xyz", ".asc", ".csv", ".tsv")


@dataclass(frozen=True)
class Cloud:
    name: Path
    """Its file, relative to `--data`."""
    category: int
    points: np.ndarray
    """As in the file."""


def read_clouds(data: Path, parts: Parts, settings: PartsegSettings) -> list[Cloud]:
    """One file; the test shapes of a data set; or every point file under any other folder."""
    root = _root(data)
    files: dict[Path, str | None]
    if find_root(data):
        log.info(f"{data} is a data set, so its test shapes are labelled.")
        files = {shape.points: shape.category for shape in Layout(data, settings.encoding).shapes("test")}
    else:
        files = dict.fromkeys(_point_files(data) if data.is_dir() else [data])

    clouds, skipped = [], 0
    for path, listed in files.items():
        category = _category(settings.category or listed, path, parts)
        try:
            points = Points(path, settings.encoding).points(settings.normals)
        except jaxpar.InputError as error:
            skipped += 1
            if skipped > settings.skip_unreadable or skipped == len(files):
                raise
            log.warning(f"Left out: {error}")
        else:
            clouds.append(Cloud(path.relative_to(root), category, points))
    return clouds


def require_apart(data: Path, folder: Path) -> None:
    """Beside a point file, NAME.seg and NAME.ply may be its true labels and the scan that it came from."""
    if _root(data).resolve() == folder.resolve():
        raise jaxpar.InputError(f"Predictions could overwrite the files in {folder}. Give another --predictions.")


def _root(data: Path) -> Path:
    return find_root(data) or (data if data.is_dir() else data.parent)


def _point_files(folder: Path) -> list[Path]:
    by_stem: dict[Path, Path] = {}
    others = []
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
        if hidden or not path.is_file() or path.name == CATEGORY_TABLE:
            continue
        if path.suffix.lower() not in SUFFIXES:
            others.append(path.name)
        elif (twin := by_stem.setdefault(path.with_suffix(""), path)) != path:
            raise jaxpar.InputError(f"{twin} and {path} would be written to the same files. Rename one.")
    report_left_out(folder, others)
    if not by_stem:
        raise jaxpar.InputError(f"{folder} holds no point files ({', '.join(SUFFIXES)}).")
    return list(by_stem.values())


def _category(given: str | None, path: Path, parts: Parts) -> int:
    trained = {number: category for number, category in enumerate(parts.categories) if category["labels"]}
    if given is None and len(trained) == 1:
        return next(iter(trained))
    for clue in [given] if given else [parent.name for parent in path.absolute().parents[:2]]:
        for fold in (str, str.casefold):
            for number, category in trained.items():
                if fold(clue) in (fold(category["name"]), fold(category["folder"])):
                    return number
    fault = f"The run has no category {given!r}" if given else f"The category of {path} is not known"
    raise jaxpar.InputError(f"{fault}. Give --category, one of: {', '.join(c['name'] for c in trained.values())}.")


def label_clouds(
    trainer: jaxpar.Trainer, choose: Callable[..., Any], clouds: list[Cloud], points: int, seed: int
) -> list[np.ndarray]:
    """Each cloud's part numbers, in the order of its points.

    Args:
        choose: `choose(model, batch)` gives `[batch, points]` part numbers. `batch["sample"]` counts within a cloud:
            draws keyed by it give a file the same labels alone as among others.
    """
    orders = [np.random.default_rng(seed).permutation(len(cloud.points)) for cloud in clouds]
    # Repeats fill the last sample, or the only one of a small cloud.
    deals = [np.resize(order, (math.ceil(len(order) / points), points)) for order in orders]
    samples = {
        "points": np.concatenate([normalised(cloud.points)[deal] for cloud, deal in zip(clouds, deals, strict=True)]),
        "category": np.repeat(np.array([cloud.category for cloud in clouds], np.int32), [len(d) for d in deals]),
        "sample": np.concatenate([np.arange(len(deal), dtype=np.int32) for deal in deals]),
    }
    chosen = np.split(trainer.predict(samples, choose), np.cumsum([len(deal) for deal in deals[:-1]], dtype=int))
    return [numbers.ravel()[np.argsort(order)] for numbers, order in zip(chosen, orders, strict=True)]


def write_cloud(cloud: Cloud, numbers: np.ndarray, parts: Parts, folder: Path) -> None:
    """Writes NAME.seg, NAME.ply and NAME.png, with labels as the training files wrote them."""
    own = np.flatnonzero(parts.of_category[cloud.category])
    palette = export.palette(len(own))
    labels, colours = parts.labels[numbers], palette[numbers - own[0]]
    legend = dict(zip(parts.labels[own].tolist(), palette, strict=True))
    path = folder / cloud.name
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path.with_suffix(".seg"), labels, "%d")
    export.write_ply(path.with_suffix(".ply"), cloud.points[:, :3], colours, labels)
    export.preview(normalised(cloud.points)[:, :3], colours, legend).save(path.with_suffix(".png"))
