"""Files of numbers with one point per line: which columns hold what. Every fault is reported with its file and line."""

import contextlib
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

import jaxpar
from experiments.shared.tables import MARKS, NUMBER, SPACE, Row, cut, fitted, usual_width
from experiments.shared.text_files import read_text

XYZ, NORMALS = ["x", "y", "z"], ["nx", "ny", "nz"]
_LABEL = re.compile(r"labels?|part(_id)?|seg(ment)?|class(ification)?")
_MEASURED = re.compile(r"n?[xyz]|[rgb]f?|red|green|blue|a|alpha|i|intensity|reflect\w+|id|index|\w*time\w*")
_SPELLINGS = {  # Of a header's names. CloudCompare's may hold spaces.
    r"^[/# ]+|\s*(\[.*?\]|\(.*?\))": "",
    r"\bnormal[_ ]?([xyz])\b": r"n\1",
    r"scalar field( #\d+)?": "scalar_field",
}
# A comment needs its space, or a row that starts with a spreadsheet's #N/A would vanish.
_NOTHING = re.compile(r"\s*#(\s|$)|[\s,;|]*$")
_SHAPENET_PARTS = 50


class Points:
    """A file's `values`, `[rows, columns]` of finite float64. Titles above the first row and `# ` comments are skipped.

    Under a header that names x, y and z, the columns may be in any order. Else those come first, and the label last.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        lines = read_text(path, encoding).replace("\N{MINUS SIGN}", "-").split("\n")
        start = next((at for at in range(len(lines)) if not _is_heading(*lines[at : at + 2])), len(lines))
        self._is_counted = bool(re.match(r"\s*\d+\s*\n\s*\S+[ ,;\t]+\S", "\n".join(lines[start : start + 2])))
        self._start = start + self._is_counted
        self._lines = ["" if _NOTHING.match(line) else line for line in lines]
        self._mark = max((*MARKS, SPACE), key=self._count_numbers)  # The header may have another.
        if not (sample := list(islice(self._rows(), 10))):
            raise jaxpar.InputError(f"{path} holds no points. Each line should start with `x y z`.")
        names, is_numbered = _header(lines[:start], sample)
        self._names = names
        self.values = self._numbers(len(names) + is_numbered if names else usual_width(sample), is_numbered)

    def place(self, row: int) -> str:
        return f"{self.path}, line {next(islice(self._rows(), row, None)).line}"

    def points(self, normals: bool) -> np.ndarray:
        """`[rows, 3]`, or with `normals` `[rows, 6]`."""
        values, names = self.values, self._names
        if values.shape[1] < 3:
            raise self._unclear("but a point is `x y z`")
        if not names and len(values) > 2 and (np.diff(values[:, 0]) == 1).all() and _fractions(values[:, 1:4]) == 3:
            raise self._unclear("of which the first only counts the rows")
        if not names and values.shape[1] > 7 and not _fractions(values[:, :2]) and _fractions(values[:, 2:5]) == 3:
            raise self._unclear("of which the first two seem to be a scan's row and column")
        xyz = values[:, [names.index(name) for name in XYZ] if names else slice(3)]
        return np.hstack([xyz, self._normals()]) if normals else xyz

    def labels(self, most_parts: int = 8, *, alone: bool = False) -> np.ndarray:
        """Returns each point's label. `alone` is for a file of labels without points.

        A column that isn't named as the label may be an intensity, so it must have at most `most_parts` values.
        """
        if alone and self.values.shape[1] != 1:
            raise jaxpar.InputError(f"{self.place(0)}: {self.values.shape[1]} columns, but a label is one number.")
        place = 0 if alone else self._label_column()
        column = self.values[:, place]
        for row in np.flatnonzero((column != np.round(column)) | (np.abs(column) >= 2**31))[:1]:
            raise jaxpar.InputError(
                f"{self.place(row)}: a part label must be a whole number below 2**31, not {column[row]:g}."
            )
        is_named = alone or any(map(_LABEL.fullmatch, self._names))
        if not is_named and (count := len(np.unique(column))) > most_parts:
            raise self._unclear(
                f"and column {place + 1} has {count} values, so it may be an intensity or a colour. If those are "
                f"parts, give --most-parts {count} or more"
            )
        if not is_named and 2 * count > len(column) and np.abs(column).max() >= _SHAPENET_PARTS:  # Too few to tell.
            raise self._unclear(f"and column {place + 1} varies like an intensity or a colour, not like a label")
        return column.astype(np.int32)

    def _normals(self) -> np.ndarray:
        if set(NORMALS) <= set(self._names):
            return self.values[:, [self._names.index(name) for name in NORMALS]]
        for start in () if self._names else range(3, self.values.shape[1] - 2):
            if np.mean(np.abs(np.linalg.norm(self.values[:, start : start + 3], axis=1) - 1) < 0.02) >= 0.5:
                return self.values[:, start : start + 3]
        raise self._unclear("and no normals for --normals: those after z aren't unit vectors named nx ny nz")

    def _label_column(self) -> int:
        names, width = self._names, self.values.shape[1]
        if names:
            found = list(filter(_LABEL.fullmatch, names)) or [name for name in names if not _MEASURED.fullmatch(name)]
            if len(found) != 1 and found.count("label") != 1:
                raise self._unclear("and none is clearly the label")
            return names.index("label" if "label" in found else found[0])
        if width < 4 or width in (6, 9) or (self._is_counted and width in (4, 7)):
            raise self._unclear("and no label" + " (the PTS format has none)" * self._is_counted)
        colours, intensity = self.values[:, 4:], self.values[:, 3]
        if width == 7 and _are_bytes(colours) and colours[:, :2].max() > 1 and not _are_bytes(intensity):
            raise self._unclear("which seem to be a scanner's `x y z intensity r g b`, with no label")
        return width - 1

    def _unclear(self, fault: str) -> jaxpar.InputError:
        found = f"the columns are {' '.join(self._names)}" if self._names else f"{self.values.shape[1]} columns"
        return jaxpar.InputError(
            f"{self.place(0)}: {found}, {fault}. Add or remove columns, or name them in a header: "
            "x, y, z, nx, ny, nz and label are read, and others are ignored."
        )

    def _rows(self) -> Iterator[Row]:
        return cut(self.path, self._lines, self._mark, self._start)

    def _count_numbers(self, mark: str) -> int:
        rows = cut(self.path, self._lines[: self._start + 10], mark, self._start, strict=False)
        return sum(bool(NUMBER.fullmatch(cell)) for row in rows for cell in row.cells)

    def _numbers(self, width: int, is_numbered: bool) -> np.ndarray:
        with contextlib.suppress(ValueError):  # The quick way, for a file of plain numbers.
            mark = None if self._mark == SPACE else self._mark
            values = np.loadtxt(self._lines[self._start :], delimiter=mark, comments=None, ndmin=2)
            if values.shape[1] == width and np.isfinite(values).all():
                return values[:, is_numbered:]
        rows = [fitted(row, width, self._mark).cells[is_numbered:] for row in self._rows()]
        # Under a header, columns that aren't read may hold anything.
        read = [at for at, name in enumerate(self._names) if name in XYZ + NORMALS or _LABEL.fullmatch(name)]
        read = read or list(range(width - is_numbered))
        comma = "." if _has_decimal_commas([cells[at] for cells in rows for at in read]) else ","
        values = np.array([[_number(cell.replace(",", comma)) for cell in cells] for cells in rows])
        for row, at in np.argwhere(~np.isfinite(values[:, read]))[:1]:
            raise jaxpar.InputError(
                f"{self.place(row)}: column {read[at] + is_numbered + 1} is {rows[row][read[at]][:40]!r}, not a finite "
                "number. Write numbers like 1250.5, with nothing between the thousands, or remove the line."
            )
        return values


def _words(line: str) -> list[str]:
    return re.findall(r'[^\s,;|"]+', line)


def _is_heading(line: str, following: str = "") -> bool:
    """Mostly words, or the numbers that pandas writes for names. A first row with one mistyped cell is no heading."""
    cells = _words(line)
    if _NOTHING.match(line) or not cells or (cells == list(map(str, range(max(3, len(cells))))) and "." in following):
        return True
    words = np.isnan([_number(cell) for cell in cells])
    missing = re.fullmatch(r"#?N/?A|null|nan|#[A-Z/0]+[!?]", cells[0], re.IGNORECASE)
    return bool(words[0] and 2 * words.sum() >= len(cells) and not missing)


def _header(headings: list[str], rows: list[Row]) -> tuple[list[str], bool]:
    """The names in the last line that has x, y and z; and whether the row numbers of pandas or R come before them."""
    width, names, is_numbered = usual_width(rows), [], False
    may_be_numbered = width > 3 and len({row.cells[0] for row in rows if row.cells[0].isdecimal()}) == len(rows)
    for line in headings:
        spelled = line.lower()
        for pattern, plain in _SPELLINGS.items():
            spelled = re.sub(pattern, plain, spelled)
        words = _words(spelled)
        is_numbered |= may_be_numbered and len(words) == width - 1 and line[0] in '\t ,;|"'
        # NumPy writes its header as a comment. A label may follow x, y and z without a name.
        if set(XYZ) <= set(words) and (len(words) + is_numbered == width or not (words == XYZ or line[:2] == "# ")):
            names = words
    return names, is_numbered


def _has_decimal_commas(cells: list[str]) -> bool:
    """Not beside a decimal point, nor if all commas might be between thousands. They are then reported as no number."""
    thousands = re.compile(r"[^,]*|[-+]?[1-9]\d{0,2}(,\d{3})+")
    return not all(map(thousands.fullmatch, cells)) and all("," in cell for cell in cells if "." in cell)


def _number(cell: str) -> float:
    return float(cell) if NUMBER.fullmatch(cell) and "," not in cell else np.nan


def _fractions(columns: np.ndarray) -> int:
    return int((columns % 1).any(0).sum())


def _are_bytes(values: np.ndarray) -> bool:
    return bool((values == values.clip(0, 255).round()).all())


def normalised(points: np.ndarray) -> np.ndarray:
    """Float32 points centred on their mean and scaled into the unit sphere; normals stay as they are.

    The arithmetic is float64, since surveyed coordinates can be millions of units from the origin.
    """
    xyz = points[:, :3] - points[:, :3].mean(0)
    radius = np.linalg.norm(xyz, axis=1).max()
    return np.concatenate([xyz / (radius or 1), points[:, 3:]], 1).astype(np.float32)
