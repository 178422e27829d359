"""Delimited text: finds a file's header and separator, and has the `csv` module cut its rows.

Cells are never converted, so `NA` and `null` stay text.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import Any, NamedTuple

import jaxpar
from experiments.shared.class_folders import canonical

csv.field_size_limit(2**31 - 1)  # A cell may hold a whole document.

MARKS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}
SPACE, ONE_COLUMN = " ", "\x1f"  # As a separator, the second never occurs.
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
SAMPLE_ROWS = 100
_DOUBLED = re.compile(r'"[^"]*(""[^"]*)+"')


class Row(NamedTuple):
    """One cell per column: text without the spaces around it or, in JSON and Parquet, any value, and None if absent."""

    cells: list[Any]
    line: int
    file: Path
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.unit} {self.line} of {self.file}"

    @property
    def width(self) -> int:
        """The number of cells, without empty ones at the end."""
        return next((count for count in range(len(self.cells), 1, -1) if self.cells[count - 1]), 1)


def cut(file: Path, lines: Sequence[str], mark: str, start: int = 0, *, strict: bool = True) -> Iterator[Row]:
    """The rows below line `start` that aren't blank."""
    quote = '"' if _has_quoting(file, lines, mark, start, strict) else None
    padding = re.compile(rf'(?<=[^"]") +(?=\{mark}|$)')  # The module allows no spaces after a closing quote.
    texts = ((padding.sub("", text) if '" ' in text else text) + "\n" for text in islice(lines, start, None))
    reader = csv.reader(texts, delimiter=mark, quotechar=quote, skipinitialspace=True, strict=strict)
    line = start + 1
    try:
        for cells in reader:
            if not quote and '""' in lines[line - 1]:  # Even where quotes are text, only a tool doubles them.
                cells = [cell[1:-1].replace('""', '"') if _DOUBLED.fullmatch(cell) else cell for cell in cells]
            if any(cells := [cell.strip() for cell in cells]) or lines[line - 1] == '""':
                yield Row(cells, line, file)
            line = start + reader.line_num + 1
    except csv.Error:
        raise jaxpar.InputError(
            f"A quote in line {line} of {file} opens a cell, but none closes it at its end. "
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from None


def find_header(
    file: Path, lines: Sequence[str], known: Callable[[list[str]], int], *, spaces: bool = False, within: int = 10
) -> tuple[list[str], int, str]:
    """The names, line and separator of the row with the most `known` names; with no header, no names and line 0.

    The row names that pandas and R write are the column named "".

    Args:
        spaces: Whether spaces may separate bare cells. They may always separate quoted ones, as R writes them.
        within: How many of the first rows may be the header.
    """
    found = []
    for mark in (*MARKS, SPACE, ONE_COLUMN):
        rows = _sample(file, lines, mark)
        for place, row in enumerate(rows[:within]):
            text, names, below = lines[row.line - 1], row.cells[: row.width], rows[place + 1 :]
            # A title has fewer cells than the header, though it may have more words.
            examples = [above for above in rows[:place] if above.width >= row.width and mark != SPACE]
            if mark == ONE_COLUMN:
                count = 0 if any("\t" in other.cells[0] for other in below) else known(names)
            elif row.width == 1 or (mark == SPACE and not spaces and not text.startswith('"')):
                continue
            elif (count := known(names)) < 2:
                count = not examples and _heads(row, below, has_known_name=count == 1)
            if count:
                # R's `write.table` numbers the rows and gives that column no heading, nor does pandas between spaces.
                numbers = {other.cells[0] for other in below if other.width > row.width and other.cells[0].isdecimal()}
                is_numbered = 0 < len(numbers) == len(below) and (mark == "\t" or text.startswith(('"', mark)))
                found.append((count, [""] * is_numbered + names, row.line, mark, examples))
    _, names, line, mark, examples = max(found, key=lambda header: header[0], default=(0, [], 0, "", []))
    if examples:
        raise jaxpar.InputError(
            f"Line {line} of {file} seems to be the header, but line {examples[0].line} may be an example. "
            "Remove what stands above the header or, if both are examples, put a header in the first line."
        )
    return names, line, mark


def find_separator(file: Path, lines: Sequence[str], marks: Iterable[str] = MARKS) -> str | None:
    """For a file with no header. Of the marks that half the rows have: tabs, or the one that cuts them most evenly."""
    fits = {}
    for mark in marks:
        rows = _sample(file, lines, mark)
        if rows and 2 * sum(len(row.cells) > 1 for row in rows) >= len(rows):
            width, quotes = usual_width(rows), sum(cell.count('"') for row in rows for cell in row.cells)
            fits[mark] = mark == "\t", width > 1, sum(row.width == width for row in rows) / len(rows), -quotes
    best = [mark for mark in fits if fits[mark] == max(fits.values())]
    if len(best) > 1:
        raise jaxpar.InputError(
            f"In {rows[0]} and below, either {MARKS[best[0]]} or {MARKS[best[1]]} may separate the cells. "
            "Put a header that names the columns in the first line."
        )
    return best[0] if best else None


def usual_width(rows: Iterable[Row]) -> int:
    return max(multimode(row.width for row in islice(rows, SAMPLE_ROWS)), default=1)


def fitted(row: Row, width: int, mark: str) -> Row:
    """With exactly `width` cells."""
    if row.width <= width <= len(row.cells):
        return row._replace(cells=row.cells[:width])
    fault, fix = "few", "Complete the row or, if it is a title or a note, remove it"
    if row.width > width:
        fault, fix = "many", f"Name every column in a header, and put text with a {mark!r} in double quotes"
    raise jaxpar.InputError(
        f"There are too {fault} columns in {row}: {row.width} where the table has {width}, separated by "
        f"{MARKS.get(mark, 'spaces')}. {fix}."
    )


def recurs(row: Row, others: Iterable[Row]) -> bool:
    """Whether another row has one of `row`'s cells in the same column, as examples of one class do."""
    pairs = (pair for other in others if other.cells != row.cells for pair in zip(row.cells, other.cells, strict=False))
    return any(cell and canonical(cell) == canonical(other) for cell, other in pairs)


def _sample(file: Path, lines: Sequence[str], mark: str) -> list[Row]:
    return list(islice(cut(file, lines[: 50 * SAMPLE_ROWS], mark, strict=False), SAMPLE_ROWS))


def _has_quoting(file: Path, lines: Sequence[str], mark: str, start: int, strict: bool) -> bool:
    """CSV has quoting. Other files have it if every quote is around a whole cell; in GLUE's, quotes are text."""
    is_csv = mark in ",; " or (mark == ONE_COLUMN and file.suffix.lower() == ".csv")
    if is_csv or re.match(rf'"[^"]*"\{mark}"[^"]*"', lines[max(start - 1, 0)]):  # The tool quoted even the header.
        return True
    text = "\n".join(lines[start:])
    quoted = re.compile(rf'(?<![^\{mark}\n]) *"(?:\\"(?![\{mark}\n])|[^"]|"")*+" *(?![^\{mark}\n])')
    if '"' not in text or '"' in quoted.sub("", text):
        return False
    spanning = next((cell.start() for cell in quoted.finditer(text) if "\n" in cell[0]), None)
    if strict and spanning is not None and len({line.count(mark) for line in lines[start:] if line}) == 1:
        line = start + 1 + text.count("\n", 0, spanning)
        raise jaxpar.InputError(
            f"The quote in line {line} of {file} may be text, or open a cell of several lines. "
            "Save the table as CSV or JSON Lines, where that is clear."
        )
    return True


def _heads(row: Row, below: list[Row], *, has_known_name: bool) -> bool:
    """Whether a row is a header, and not an example whose text happens to be a column's name."""
    if 2 * sum(len(other.cells) >= row.width for other in below) < len(below):
        return False
    names = row.cells[not row.cells[0] : row.width]
    if names in ([str(n) for n in range(len(names))], [f"V{n + 1}" for n in range(len(names))]):  # By pandas or R.
        return any(cell and not NUMBER.fullmatch(cell) for other in below for cell in other.cells)
    is_numbered = not row.cells[0] and all(other.cells[0].isdecimal() for other in below)
    return (has_known_name or is_numbered) and not any(map(NUMBER.fullmatch, names)) and not recurs(row, below)
