"""Files of numbers with one point per line. Every fault is reported with its file and line."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import jaxpar
from experiments.shared.text_files import read_text

COLUMNS = {1: "label", 3: "x y z", 4: "x y z label", 6: "x y z nx ny nz", 7: "x y z nx ny nz label"}
XYZ, NORMALS = ["x", "y", "z"], ["nx", "ny", "nz"]
LABEL_NAMES = {"label", "labels", "part", "part_id", "seg", "segment", "class", "classification"}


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

    Spaces, tabs, commas or semicolons part the cells. Blank lines, `# ` comments and titles above the first row are
    passed over. Under a header that names x, y and z, the columns may be in any order and include other numbers.
    """
    lines = _spaced_lines(read_text(path))
    # A comment needs its space, or a row that starts with a spreadsheet's #N/A would vanish.
    numbers = [number for number, line in enumerate(lines, 1) if line.lstrip()[:2].rstrip() not in ("", "#")]
    header: list[str] = []
    while numbers and _is_heading(lines[numbers[0] - 1].split()):
        names = _names(lines[numbers.pop(0) - 1])
        header = names if set(XYZ) <= set(names) else header
    layouts = {width: COLUMNS[width] for width in widths}
    if not numbers:
        raise jaxpar.InputError(f"{path} holds no points. Each line should be {_describe(layouts)}.")

    rows = [lines[number - 1] for number in numbers]
    for names in map(_names, lines[: numbers[0] - 1]):  # NumPy writes a header as a comment.
        if not header and set(XYZ) <= set(names) and len(names) == len(rows[0].split()):
            header = names
    if header in ([], XYZ):
        return Table(path, _values(rows, layouts, path, numbers), np.array(numbers))
    values = _values(rows, {len(header): " ".join(header)}, path, numbers)
    columns = _named_columns(header, widths)
    if len(columns) not in widths:
        raise jaxpar.InputError(
            f"{path}, line {numbers[0]}: the columns are {' '.join(header)}, but must include {_describe(layouts)}."
        )
    return Table(path, values[:, columns], np.array(numbers))


def _names(line: str) -> list[str]:
    return re.sub(r"\bnormal_?([xyz])\b", r"n\1", line.lower().lstrip("/# ")).split()


def _values(rows: list[str], layouts: Mapping[int, str], path: Path, numbers: list[int]) -> np.ndarray:
    try:
        values = np.loadtxt(rows, comments=None, ndmin=2)
    except ValueError:
        values = None
    if values is None or values.shape[1] not in layouts or not np.isfinite(values).all():
        row, fault = _first_fault(rows, layouts)
        raise jaxpar.InputError(f"{path}, line {numbers[row]}: {fault}")
    return values


def _named_columns(header: list[str], widths: Collection[int]) -> list[int]:
    """Where x, y and z are, then any normals, then the label if there is one and `widths` has room for it."""
    names = XYZ + (NORMALS if set(NORMALS) <= set(header) else [])
    if len(names) + 1 in widths:
        names += [name for name in header if name in LABEL_NAMES][:1]
    return [header.index(name) for name in names]


def _spaced_lines(text: str) -> list[str]:
    """The lines, with spaces between their cells and with decimal points."""
    text = text.replace(";", " ").replace("\N{MINUS SIGN}", "-")
    if "," not in text:
        return text.replace('"', " ").split("\n")
    return [_without_commas(line.strip()) for line in text.split("\n")]


def _without_commas(line: str) -> str:
    """A comma belongs to a number only inside quotes, or if something else parts the line's cells."""
    if line.count('"') == 2 and line[0] == line[-1] == '"':  # A spreadsheet held the whole line in one cell.
        line = line[1:-1]
    cells = line.replace('"', " ").split()
    if len(cells) >= 3 and not any("," in (cell[0], cell[-1]) for cell in cells):
        line = " ".join(cells)
    elif '"' in line:
        line = re.sub(r'"([^"]*)"|,', lambda match: f" {match[1] or ''} ", line)
    else:
        return line.replace(",", " ")
    line = re.sub(r"(?<![\d.,])\d{1,3}(\.\d{3})+,", lambda match: match[0].replace(".", ""), line)
    # Beside a decimal point, 1,250 could mean either. It stays, and is reported as no number.
    return line if "." in line else line.replace(",", ".")


def _number(cell: str) -> float | None:
    try:
        return float(cell) if cell.isascii() and "_" not in cell else None
    except ValueError:
        return None


def _is_heading(cells: list[str]) -> bool:
    """Mostly words. A first row with one mistyped cell must be reported, not passed over."""
    if re.fullmatch(r"#?N/?A|null|#[A-Z/0]+[!?]", cells[0], re.IGNORECASE):
        return False
    return _number(cells[0]) is None and 2 * sum(_number(cell) is None for cell in cells) >= len(cells)


def _first_fault(rows: list[str], layouts: Mapping[int, str]) -> tuple[int, str]:
    split = [row.split() for row in rows]
    usual = int(np.bincount([len(cells) for cells in split]).argmax())
    for row, cells in enumerate(split):
        if len(cells) != usual and usual in layouts:
            return row, f"{len(cells)} columns, but the other lines have {usual} ({layouts[usual]})."
        if len(cells) not in layouts:
            return row, f"{len(cells)} columns, but each line should be {_describe(layouts)}."
        for column, cell in enumerate(cells, 1):
            value = _number(cell)
            if value is None or not np.isfinite(value):
                return row, f"column {column} is {cell[:40]!r}, not a finite number. Mend or remove the line."
    return 0, f"can't be read as {_describe(layouts)}."


def _describe(layouts: Mapping[int, str]) -> str:
    return " or ".join(f"`{layout}`" for layout in layouts.values())


def normalised(points: np.ndarray) -> np.ndarray:
    """Float32 points centred on their mean and scaled into the unit sphere; normals stay as they are.

    The arithmetic is float64, since surveyed coordinates can be millions of units from the origin.
    """
    xyz = points[:, :3] - points[:, :3].mean(0)
    radius = np.linalg.norm(xyz, axis=1).max()
    return np.concatenate([xyz / (radius or 1), points[:, 3:]], 1).astype(np.float32)
