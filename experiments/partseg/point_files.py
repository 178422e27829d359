"""Files of numbers with one point per line. Every fault is reported with its file and line."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import jaxpar
from experiments.shared.text_files import read_text

COLUMNS = {1: "label", 3: "x y z", 4: "x y z label", 6: "x y z nx ny nz", 7: "x y z nx ny nz label"}


@dataclass(frozen=True)
class Table:
    path: Path
    values: np.ndarray
    """`[rows, columns]` of finite float64."""
    lines: np.ndarray
    """Each row's line in the file, from 1."""

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def points(self, normals: bool) -> np.ndarray:
        if normals and self.values.shape[1] < 6:
            raise jaxpar.InputError(
                f"{self.place(0)} has no normals, which a run with --normals needs: {COLUMNS[6]}. "
                "Add them, or train without --normals."
            )
        return self.values[:, : 6 if normals else 3]

    def labels(self) -> np.ndarray:
        """The last column, as whole numbers."""
        column = self.values[:, -1]
        bad = np.flatnonzero((column != np.round(column)) | (np.abs(column) >= 2**31))
        if bad.size:
            raise jaxpar.InputError(
                f"{self.place(bad[0])}: a part label must be a whole number below 2**31, not {column[bad[0]]:g}."
            )
        return column.astype(np.int32)


def read_table(path: Path, widths: Collection[int]) -> Table:
    """Reads rows that all have the same one of `widths`, the keys of `COLUMNS`.

    Spaces, tabs, commas or semicolons part the cells. Blank lines, `# ` comments, and titles and headers above the
    first row are passed over.
    """
    lines = _with_spaces(read_text(path)).split("\n")
    # A comment needs its space, or a row that starts with a spreadsheet's #N/A would vanish.
    numbers = [number for number, line in enumerate(lines, 1) if line.lstrip()[:2].rstrip() not in ("", "#")]
    while numbers and _is_heading(lines[numbers[0] - 1].split()):
        number = numbers.pop(0)
        _require_xyz_first(lines[number - 1], f"{path}, line {number}")
    if not numbers:
        raise jaxpar.InputError(f"{path} holds no points. Each line should be {_layouts(widths)}.")

    rows = [lines[number - 1] for number in numbers]
    try:
        values = np.loadtxt(rows, comments=None, ndmin=2)
    except ValueError:
        values = None
    if values is None or values.shape[1] not in widths or not np.isfinite(values).all():
        row, fault = _first_fault(rows, widths)
        raise jaxpar.InputError(f"{path}, line {numbers[row]}: {fault}")
    return Table(path, values, np.array(numbers))


def _with_spaces(text: str) -> str:
    """The text with spaces between its cells and with decimal points."""
    text = text.replace('"', " ").replace("\N{MINUS SIGN}", "-")
    # A comma between digits is a decimal comma only if something else parts the same line's cells.
    if "," in text and not re.search(r"\d\.\d", text) and re.search(r"\d[ \t;]+[-+]?\d+,\d|\d,\d+[ \t;]+[-+]?\d", text):
        text = re.sub(r"(?<=\d),(?=\d)", ".", text)
    return text.replace(",", " ").replace(";", " ")


def _number(cell: str) -> float | None:
    try:
        return float(cell) if cell.isascii() and "_" not in cell else None
    except ValueError:
        return None


def _is_heading(cells: list[str]) -> bool:
    """Mostly words. A first row with one mistyped cell must be reported, not passed over."""
    return _number(cells[0]) is None and 2 * sum(_number(cell) is None for cell in cells) >= len(cells)


def _require_xyz_first(heading: str, place: str) -> None:
    names = heading.lower().lstrip("/# ").split()
    in_order = names[:3] == ["x", "y", "z"] and not {"label", "part"} & set(names[:-1])
    if {"x", "y", "z"} <= set(names) and not in_order:
        raise jaxpar.InputError(f"{place}: the columns are {' '.join(names)}. Put x y z first and any label last.")


def _first_fault(rows: list[str], widths: Collection[int]) -> tuple[int, str]:
    split = [row.split() for row in rows]
    usual = int(np.bincount([len(cells) for cells in split]).argmax())
    for row, cells in enumerate(split):
        if len(cells) != usual and usual in widths:
            return row, f"{len(cells)} columns, but the other lines have {usual} ({COLUMNS[usual]})."
        if len(cells) not in widths:
            return row, f"{len(cells)} columns, but each line should be {_layouts(widths)}."
        for column, cell in enumerate(cells, 1):
            value = _number(cell)
            if value is None or not np.isfinite(value):
                return row, f"column {column} is {cell[:40]!r}, not a finite number. Mend or remove the line."
    return 0, f"can't be read as {_layouts(widths)}."


def _layouts(widths: Collection[int]) -> str:
    return " or ".join(f"`{COLUMNS[width]}`" for width in widths)


def normalised(points: np.ndarray) -> np.ndarray:
    """Float32 points centred on their mean and scaled into the unit sphere; normals stay as they are.

    The arithmetic is float64, since surveyed coordinates can be millions of units from the origin.
    """
    xyz = points[:, :3] - points[:, :3].mean(0)
    radius = np.linalg.norm(xyz, axis=1).max()
    return np.concatenate([xyz / (radius or 1), points[:, 3:]], 1).astype(np.float32)
