"""The ShapeNet-part folder layout: which categories there are, and which files make up each split."""

import json
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import jaxpar
from experiments.partseg.point_files import Points
from experiments.shared.folders import below_top_folders, report_unused
from experiments.shared.splits import SPLIT_NAMES, report_splits
from experiments.shared.text_files import read_text

log = logging.getLogger("jaxpar.experiments")

CATEGORY_TABLE = "synsetoffset2category.txt"


@dataclass(frozen=True)
class ShapeFile:
    category: str
    points: Path
    labels: Path
    """The `.seg` file, or `points` again for the `.txt` kind."""
    encoding: str | None = None

    def read(self) -> tuple[Points, Points]:
        """The file of points and that of their labels."""
        points = Points(self.points, self.encoding)
        labels = points if self.labels == self.points else Points(self.labels, self.encoding)
        shorter, longer = sorted((points, labels), key=lambda file: len(file.values))
        if len(shorter.values) != len(longer.values):
            raise jaxpar.InputError(
                f"{longer.place(len(shorter.values))} has no partner in {shorter.path}: "
                f"there are {len(points.values)} points and {len(labels.values)} labels."
            )
        return points, labels


def find_root(folder: Path) -> Path | None:
    """The data set that `folder` is, or that it holds below lone folders, as an unpacked archive does."""
    root = below_top_folders(folder, _has_table) if folder.is_dir() else folder
    return root if _has_table(root) else None


def _has_table(folder: Path) -> bool:
    return (folder / CATEGORY_TABLE).is_file()


class Layout:
    """A data set's folder.

    Attributes:
        folders: Each category's folder by its name, in the table's order.
    """

    def __init__(self, folder: Path, encoding: str | None = None) -> None:
        root = find_root(folder)
        if root is None:
            raise jaxpar.InputError(
                f"{folder} has no {CATEGORY_TABLE}. Give --data the folder that holds it, "
                "with train_test_split/ and a folder for each category."
            )
        self.root, self._encoding = root, encoding
        self.folders = _read_categories(root, encoding)
        lists = {split: self.list_path(split) for split in SPLIT_NAMES}
        report_splits(root, {split: path for split, path in lists.items() if path.exists()}, are_lists=True)

    def list_path(self, split: str) -> Path:
        return self.root / "train_test_split" / f"shuffled_{split}_file_list.json"

    def shapes(self, split: str) -> list[ShapeFile]:
        """The shapes of "train", "val" or "test", each once. Only "val" may be empty or have no list."""
        path = self.list_path(split)
        if split == "val" and not path.exists():
            return []
        shapes, other_categories = [], 0
        for place, entry in _read_list(path, self._encoding):
            *parents, token = entry.strip().replace("\\", "/").split("/")
            folder = parents[-1] if parents else ""
            if folder and folder not in self.folders.values() and _files(self.root / folder, token):
                other_categories += 1
            else:
                shapes.append(self._find(folder, token, place))
        if other_categories:
            log.info(f"Left out {other_categories} {split} shapes whose folders are not in {CATEGORY_TABLE}.")
        if not shapes and split != "val":
            raise jaxpar.InputError(
                f'{path} lists no shape of a known category. Add some, as "shape_data/FOLDER/NAME".'
            )
        return list(dict.fromkeys(shapes))

    def report_unused(self, shapes: Iterable[ShapeFile]) -> None:
        """Names the files that are of none of `shapes`."""
        files = [file for shape in shapes for file in (shape.points, shape.labels)]
        report_unused(self.root, [self.root / CATEGORY_TABLE, *map(self.list_path, SPLIT_NAMES), *files])

    def _find(self, folder: str, token: str, place: str) -> ShapeFile:
        """Looks in the listed folder or, if the entry names none of the table's, in them all."""
        candidates = {name: own for name, own in self.folders.items() if own == folder} or self.folders
        found = [
            ShapeFile(name, *files, self._encoding)
            for name, own in candidates.items()
            if (files := _files(self.root / own, token))
        ]
        if not found:
            where = self.root / (folder if folder in self.folders.values() else "*")
            raise jaxpar.InputError(
                f"{place} lists the shape {token}, but there is no {where / token}.txt or "
                f"{where / 'points' / token}.pts. Add the file, or remove the entry."
            )
        if len(found) > 1:
            raise jaxpar.InputError(
                f"{place} could mean {found[0].points} or {found[1].points}. Write it as shape_data/FOLDER/{token}."
            )
        if not found[0].labels.is_file():
            raise jaxpar.InputError(f"{place} lists the shape {token}, but its labels, {found[0].labels}, are missing.")
        return found[0]


def _files(folder: Path, token: str) -> tuple[Path, Path] | None:
    for stem in (token, token.removesuffix(".txt").removesuffix(".pts")):
        if (text := folder / f"{stem}.txt").is_file():
            return text, text
        if (points := folder / "points" / f"{stem}.pts").is_file():
            return points, folder / "points_label" / f"{stem}.seg"
    return None


def _read_categories(root: Path, encoding: str | None) -> dict[str, str]:
    path = root / CATEGORY_TABLE
    folders: dict[str, str] = {}
    for number, line in enumerate(read_text(path, encoding).split("\n"), 1):
        line = line.replace('"', " ").strip().strip(",;").strip()
        if not line or line.startswith("#"):
            continue
        # Names and folders may hold spaces, so try each place where the line could part.
        cuts = [(line[: gap.start()], line[gap.end() :]) for gap in re.finditer(r"[\s,;]+", line)] or [(line, line)]
        name, folder = next((cut for cut in cuts if (root / cut[1]).is_dir()), (None, cuts[-1][1]))
        if name is None:
            raise jaxpar.InputError(
                f"{path}, line {number}: there is no folder {root / folder}. "
                "Each line should be a category's name and its folder; mend or remove this one."
            )
        if name in folders or folder in folders.values():
            raise jaxpar.InputError(f"{path}, line {number} repeats a category's name or folder. Keep one.")
        folders[name] = folder
    if not folders:
        raise jaxpar.InputError(f"{path} is empty. Each line should be a category's name and its folder.")
    return folders


def _read_list(path: Path, encoding: str | None) -> list[tuple[str, str]]:
    """Each entry of a JSON list of strings, after its place in the file."""
    text = read_text(path, encoding)
    try:
        entries = json.loads((text.strip() and text) or "[]")
    except json.JSONDecodeError as error:
        raise jaxpar.InputError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}.") from None
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise jaxpar.InputError(f'{path} must be a list of texts, such as ["shape_data/FOLDER/NAME"].')
    # A JSON string can't span lines, so the strings on each line give the entries' lines.
    lines = [number for number, line in enumerate(text.split("\n"), 1) for _ in re.findall(r'"(?:[^"\\]|\\.)*"', line)]
    return [
        (f"{path}, line {line} (entry {position})", entry)
        for position, (line, entry) in enumerate(zip(lines, entries, strict=True), 1)
    ]
