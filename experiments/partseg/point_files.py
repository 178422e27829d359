"""Files of numbers with one point per line: which columns hold what. Every fault is reported with its file and line."""

import contextlib
import logging
import re
from itertools import islice
from pathlib import Path

import numpy as np

import jaxpar
from experiments.shared.delimited import SPACE, Delimited
from experiments.shared.text_files import read_text

log = logging.getLogger("jaxpar.experiments")

XYZ, NORMALS = ["x", "y", "z"], ["nx", "ny", "nz"]
_LABEL = re.compile(r"labels?|part(_id)?|seg(ment)?|class(ification)?")
_MEASURED = re.compile(r"|n?[xyz]|[rgb]f?|red|green|blue|a|alpha|i|intensity|reflect\w+|id|index|\w*time\w*")
_SPELLINGS = {  # Of a header's names. CloudCompare's may hold spaces.
    r"^[/# ]+|\s*(\[.*?\]|\(.*?\))": "",
    r"\bnormal[_ ]?([xyz])\b": r"n\1",
    r"scalar field( #\d+)?": "scalar_field",
}
_MOST_PARTS = 50  # Of one shape. More distinct values are rather a measurement.


class Points:
    """A file's `values`, `[rows, columns]` of finite float64. Titles above the first row and `# ` comments are skipped.

    Under a header that names x, y and z, the columns may be in any order. Else those come first, and the label last.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        lines, self._is_counted = _header_and_rows(read_text(path, encoding))
        self._sheet = Delimited(path, lines, _known, spaces=True, telling=_without_decimal_commas)
        header = self._sheet.names or []
        header = [] if header == XYZ else header  # A label may follow without a name.
        self.values = self._numbers(header)
        if header[:1] == [""]:  # The row numbers of pandas or R.
            header, self.values = header[1:], self.values[:, 1:]
        self._names = header if _known(header) else []

    def place(self, row: int) -> str:
        return f"{self.path}, line {next(islice(self._sheet.rows(), row, None)).line}"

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

    def labels(self, *, alone: bool = False) -> np.ndarray:
        """Whole numbers. `alone` is for a file of labels without points."""
        if alone and self.values.shape[1] != 1:
            raise jaxpar.InputError(f"{self.place(0)}: {self.values.shape[1]} columns, but a label is one number.")
        column = self.values[:, 0 if alone else self._label_column()]
        bad = np.flatnonzero((column != np.round(column)) | (np.abs(column) >= 2**31))
        if bad.size:
            raise jaxpar.InputError(
                f"{self.place(bad[0])}: a part label must be a whole number below 2**31, not {column[bad[0]]:g}."
            )
        return column.astype(np.int32)

    def _normals(self) -> np.ndarray:
        if set(NORMALS) <= set(self._names):
            return self.values[:, [self._names.index(name) for name in NORMALS]]
        triples = [self.values[:, start : start + 3] for start in range(3, self.values.shape[1] - 2)]
        if not triples:
            raise self._unclear("and no normals, which a run with --normals needs")
        for triple in [] if self._names else triples:
            # Directions that were never scaled still point both ways, which colours don't.
            if _are_unit(triple) or (self.values.shape[1] < 8 and (triple < 0).any(0).all()):
                return triple
        raise self._unclear("and no normals for --normals: those after z aren't unit vectors named nx ny nz")

    def _label_column(self) -> int:
        if self._names:
            places = [place for place, name in enumerate(self._names) if _LABEL.fullmatch(name)][:1]
            places = places or [place for place, name in enumerate(self._names) if not _MEASURED.fullmatch(name)]
            if len(places) != 1:
                raise self._unclear("and none is clearly the label")
            return places[0]
        width, last = self.values.shape[1], self.values[:, -3:]
        many = len(np.unique(last[:, -1])) > _MOST_PARTS
        if width < 4 or width in (6, 9) or (self._is_counted and width in (4, 7)):
            raise self._unclear("and no label" + " (the PTS format has none)" * self._is_counted)
        if width == 7 and _are_bytes(last) and last[:, :2].max() > 1 and (many or not _are_bytes(self.values[:, 3])):
            raise self._unclear("which seem to be a scanner's `x y z intensity r g b`, with no label")
        if many:
            log.warning("The last column of %s has over %d values. Is it really the label?", self.path, _MOST_PARTS)
        return width - 1

    def _unclear(self, fault: str) -> jaxpar.InputError:
        found = f"the columns are {' '.join(self._names)}" if self._names else f"{self.values.shape[1]} columns"
        return jaxpar.InputError(
            f"{self.place(0)}: {found}, {fault}. Add or remove columns, or name them in a header: "
            "x, y, z, nx, ny, nz and label are read, and others are ignored."
        )

    def _numbers(self, names: list[str]) -> np.ndarray:
        sheet, named = self._sheet, len(names)
        if not any(sheet.rows()):
            raise jaxpar.InputError(f"{self.path} holds no points. Each line should start with `x y z`.")
        mark = None if sheet.separator == SPACE else sheet.separator
        with contextlib.suppress(ValueError):  # The quick way, for a file of plain numbers.
            values = np.loadtxt(sheet.lines[sheet.start :], delimiter=mark, comments=None, ndmin=2)
            if values.shape[1] == (named or values.shape[1]) and np.isfinite(values).all():
                return values
        rows = list(sheet.rows())
        # Spaces may part some cells and tabs or commas others, but a named column may hold words.
        texts = [_plain_cells(row.cells, whole=len(row.cells) == named or mark == ";") for row in rows]
        width = named or int(np.bincount([len(" ".join(cells).rstrip().split(" ")) for cells in texts]).argmax())
        for row, cells in zip(rows, texts, strict=True):
            if len(cells) < width or any(cells[width:]):
                others = f"the header has {width}" if named else f"the other lines have {width}"
                raise jaxpar.InputError(f"{self.path}, line {row.line}: {len(cells)} columns, but {others}.")
        values = np.array([[_number(cell) for cell in cells[:width]] for cells in texts])
        filled = [place for place in range(width) if named or any(cells[place] for cells in texts)]
        # Under a header, columns that aren't read may hold anything.
        read = [
            place for place in filled if not named or re.fullmatch(rf"n?[xyz]|V?\d+|{_LABEL.pattern}", names[place])
        ]
        for row, place in np.argwhere(~np.isfinite(values[:, read]))[:1]:
            cell = texts[row][read[place]]
            cell = cell if cell in rows[row].cells else cell.replace("_", " ")
            raise jaxpar.InputError(
                f"{self.place(row)}: column {read[place] + 1} is {cell[:40]!r}, "
                "not a finite number. Mend or remove the line."
            )
        return values[:, filled]


def _header_and_rows(text: str) -> tuple[list[str], bool]:
    """The lines, with titles and comments blanked and the header in one spelling; and whether one counted the rows."""
    if '"' in text:  # A spreadsheet held the whole line in one cell.
        text = re.sub(r'(?m)^"([^"\n]*)"$', r"\1", text)
    lines = text.replace("\N{MINUS SIGN}", "-").split("\n")
    first = next((number for number, line in enumerate(lines) if not _is_heading(_words(line))), len(lines))
    line, following, *_ = *lines[first : first + 2], "", ""
    is_counted = line.strip().isdecimal() and len(_words(following)) > 2
    width = len(_words(_without_decimal_commas(following if is_counted else line)))
    for number, line in enumerate(lines[: first + is_counted]):
        spelled = line.lower()
        for pattern, plain in _SPELLINGS.items():
            spelled = re.sub(pattern, plain, spelled)
        # NumPy writes its header as a comment. pandas and R leave their row numbers without a name.
        is_header = _known(_words(spelled)) and (not line.startswith("# ") or len(_words(spelled)) == width)
        if is_header:  # An earlier line that names x, y and z was a title.
            lines[:number] = [""] * number
        lines[number] = spelled if is_header else line if re.match(r'("")?[,;\t]\S|"V1"\s', line) else ""
    if "#" in text:  # A comment needs its space, or a row that starts with a spreadsheet's #N/A would vanish.
        lines = ["" if line.lstrip()[:2].rstrip() == "#" else line for line in lines]
    return lines, is_counted


def _words(line: str) -> list[str]:
    return re.findall(r'[^\s,;|"]+', line)


def _known(names: list[str]) -> int:
    return 3 * (set(XYZ) <= set(names))


def _is_heading(cells: list[str]) -> bool:
    """Mostly words. A first row with one mistyped cell must be reported, not passed over."""
    if not cells or cells[0] == "#":
        return True
    words = np.isnan([_number(cell) for cell in cells])
    missing = re.fullmatch(r"#?N/?A|null|nan|#[A-Z/0]+[!?]", cells[0], re.IGNORECASE)
    return bool(words[0] and 2 * words.sum() >= len(cells) and not missing)


def _without_decimal_commas(line: str) -> str:
    """A comma belongs to a number only if something else parts the line's cells."""
    return re.sub(r"(?<=\d),(?=\d)", ".", line) if "," in line and re.search(r"\d[\s;]+\S*\d[\s;]+\S", line) else line


def _plain_cells(cells: list[str], *, whole: bool) -> list[str]:
    """With decimal points. Unless three or more cells are `whole`, they are cut again at the other separators."""
    cells = re.split("[,;]", cells[0]) if len(cells) == 1 else cells
    line = " ".join(("_" if whole and len(cells) > 2 else " ").join(cell.split()) for cell in cells)
    line = re.sub(r"(?<![\d.,])\d{1,3}(\.\d{3})+,", lambda match: match[0].replace(".", ""), line)
    # Beside a decimal point, 1,250 could mean either. It stays, and is reported as no number.
    return (line if "." in line else line.replace(",", ".")).split(" ")


def _number(cell: str) -> float:
    """NaN for anything else."""
    try:
        return float(cell) if cell.isascii() and "_" not in cell else np.nan
    except ValueError:
        return np.nan


def _fractions(columns: np.ndarray) -> int:
    return int((columns % 1).any(0).sum())


def _are_bytes(values: np.ndarray) -> bool:
    return bool((values == values.clip(0, 255).round()).all())


def _are_unit(vectors: np.ndarray) -> bool:
    return bool(np.mean(np.abs(np.linalg.norm(vectors, axis=1) - 1) < 0.02) >= 0.5)


def normalised(points: np.ndarray) -> np.ndarray:
    """Float32 points centred on their mean and scaled into the unit sphere; normals stay as they are.

    The arithmetic is float64, since surveyed coordinates can be millions of units from the origin.
    """
    xyz = points[:, :3] - points[:, :3].mean(0)
    radius = np.linalg.norm(xyz, axis=1).max()
    return np.concatenate([xyz / (radius or 1), points[:, 3:]], 1).astype(np.float32)
