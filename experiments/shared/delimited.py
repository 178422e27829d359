"""The one reader of delimited text. It finds a file's separator and header, and the `csv` module cuts its rows.

Cells are never converted, so `NA` and `null` stay text. A quote that is never closed is ordinary text too.
"""

import csv
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from experiments.shared.text_files import warn_once

log = logging.getLogger("jaxpar.experiments")

csv.field_size_limit(2**31 - 1)  # A cell may hold a whole document.

MARKS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}
SPACE, ONE_COLUMN = " ", "\x1f"  # As a separator, the second never occurs.
TITLE_ROWS = 10
_SAMPLE_ROWS = 100
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_NAME = re.compile(r"(?!(nan|n/?a|null|none|inf(inity)?)$|.* \d+$)([^\W\d][^./\\]{0,30})?", re.IGNORECASE)
_WRITTEN_BY_R = re.compile(r'\A"[^"\n]*"( "[^"\n]*")+\n"[^"\n]*" |^"[^"\n]*"( "[^"\n]*")*\n"1" ', re.MULTILINE)
_ALL_QUOTED = re.compile(r'^"[^"\n\t]*"\t"[^"\n\t]*"($|\t)|\A((\d+\t)?"([^"\t]|"")*+"(\t.*)?\n){3}', re.MULTILINE)
_QUOTED_WITH_CAUSE = re.compile(r'(?<![^\t\n])"[^",;\t\n]*+(?!"[^"])(?:[^"]|"")*+"(?![^\t\n])')


class Row(NamedTuple):
    """One cell per column: text without the spaces around it or, in JSON and Parquet, any value, and None if absent."""

    cells: list[Any]
    line: int
    file: Path
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.unit} {self.line} of {self.file}"


class Delimited:
    """A file's lines as rows of any width. Blank rows, and what stands above a header, are left out.

    Args:
        known: How many names of columns a row's cells hold. Two make it a header; one does if the later rows agree.
        marks: The separators that a file with no header may have.
        spaces: Whether spaces may separate cells too. They always may under a header of quoted names, as R writes it.
        telling: The part of a line that tells its separator, without the commas of a path or a number.
    """

    def __init__(
        self,
        file: Path,
        lines: Sequence[str],
        known: Callable[[list[str]], int],
        *,
        marks: Sequence[str] = tuple(MARKS),
        spaces: bool = False,
        telling: Callable[[str], str] = str,
    ) -> None:
        self.file, self.lines = file, lines
        start = "\n".join(islice(filter(str.strip, lines), 10 * _SAMPLE_ROWS))
        # Plain TSV has no quoting. But some tools quote all text, and others just the cells that need it.
        self._is_quoted = bool(_ALL_QUOTED.search(start)) or '"' not in _QUOTED_WITH_CAUSE.sub("", start + "\n")
        marks = [SPACE] if _WRITTEN_BY_R.search(start) else marks
        usable = [mark for mark in MARKS if mark in start] + [SPACE] * (spaces or SPACE in marks)
        samples = {mark: self._sample(lines, mark) for mark in (*usable, ONE_COLUMN)}

        self.separator, self.header = _find_header(samples, known)
        if self.header and self.header.line > samples[self.separator][0].line:
            if self.separator in (*marks, SPACE) or (self.separator == ONE_COLUMN and len(marks) > 1):
                log.info("The header is in %s, so the lines above it are left out.", self.header)
            else:  # A later line of prose may well be "Quality".
                self.header = None
        self.separator = SPACE if SPACE in marks else self.separator
        self.start = self.header.line if self.header else 0
        below = [row for row in samples[self.separator] if row.line > self.start]
        # Lists and points are often written under a header with another separator than their own.
        differs = self.separator == SPACE or 2 * sum(len(row.cells) > 1 for row in below) < len(below)
        if SPACE not in marks and (not self.header or (spaces and differs)):
            told = [telling(line) for line in islice(filter(str.strip, lines[self.start :]), 10 * _SAMPLE_ROWS)]
            voted = _vote({mark: self._sample(told, mark) for mark in usable if mark != SPACE})
            self.separator = voted if voted and voted in marks else SPACE if spaces else ONE_COLUMN
            below = [row for row in samples[self.separator] if row.line > self.start]
        if not self.header and self.separator in marks and (header := _unknown_header(below)):
            warn_once("Taking %s for the header. If it is an example, put a header above it.", str(header))
            self.header, self.start = header, header.line
            below = [row for row in below if row.line > self.start]

        self.names = self.header.cells[: _filled_width(self.header)] if self.header else None
        if self.names and _has_row_names(self.names, below, quoted=lines[self.start - 1].startswith('"')):
            self.names = ["", *self.names]
        self.width = len(self.names) if self.names else _usual_width(below)
        plain = [row.cells for row in below if len(row.cells) == self.width and '"' not in lines[row.line - 1]]
        self._kinds = [max(map(_kind, column)) for column in zip(*plain, strict=True)] if '"' in start else []

    def rows(self) -> Iterator[Row]:
        # Files that were joined end to end repeat their header.
        repeated = self.header.cells if self.header and self.width > 1 else None
        return (row for row in self._cut(self.lines, self.separator, self.start, self.width) if row.cells != repeated)

    def _sample(self, lines: Sequence[str], mark: str) -> list[Row]:
        return list(islice(self._cut(lines, mark, 0, None), _SAMPLE_ROWS))

    def _cut(self, lines: Sequence[str], mark: str, at: int, width: int | None) -> Iterator[Row]:
        is_prose = mark == ONE_COLUMN and self.file.suffix.lower() != ".csv"
        is_prose = is_prose and not (self._is_quoted and (width is None or self.header))
        scanned = 0  # A quote that never closed has been followed up to here. Doing so again would take quadratic time.
        while at < len(lines):
            line, count = lines[at], 1
            cells = line.strip(",; ").split() if mark == SPACE else line.split(mark)
            if '"' in line:
                reach = at + 1 if at < scanned or is_prose else len(lines)
                quoted, count = _parse(map(lines.__getitem__, range(at, reach)), mark)
                if quoted is None or (count > 1 and mark == "\t" and self._are_rows(lines[at : at + count], width)):
                    scanned, count = max(scanned, at + count - 1), 1
                    # Spaces after a closing quote, and R's way to escape one.
                    quoted, _ = _parse([re.sub(rf'" +(?=\{mark}|$)', '"', re.sub(r'\\"', '""', line))], mark)
                may_be_plain = is_prose or (mark == "\t" and count == 1 and len(cells) == (width or len(quoted or ())))
                if quoted and not (may_be_plain and (is_prose or not self._is_quoted or len(quoted) != len(cells))):
                    cells = quoted
                else:
                    cells = [(_parse([cell.strip()], "\t")[0] or [cell])[0] if '""' in cell else cell for cell in cells]
            cells = [cell.strip() for cell in cells]
            if (any(cells) or line == '""') and not (at == 0 and re.fullmatch(r'"?sep=."?\s*', line)):
                yield Row(cells, at + 1, self.file)
            at += count

    def _are_rows(self, lines: Sequence[str], width: int | None) -> bool:
        """Whether a quote that closes on a later line has swallowed whole rows, as it would in GLUE's files."""
        rows = [line.split("\t") for line in lines]
        if any(len(cells) != (width or len(rows[0])) for cells in rows):
            return False
        pairs = (pair for cells in rows for pair in zip(cells, self._kinds if width else (), strict=False))
        return all('"' in cell or _kind(cell) <= kind or kind == 1 < len(rows) - 1 for cell, kind in pairs)


def _parse(lines: Any, mark: str) -> tuple[list[str] | None, int]:
    """The first row's cells, or None if its quotes are faulty; and how many lines were read."""
    reader = csv.reader((line + "\n" for line in lines), delimiter=mark, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return None, reader.line_num


def _kind(cell: str) -> int:
    """0 for a number, 1 for a word, 2 for several."""
    return 0 if _NUMBER.fullmatch(cell.strip()) else 1 + (len(cell.split()) > 1)


def _filled_width(row: Row) -> int:
    return next((place for place in range(len(row.cells), 1, -1) if row.cells[place - 1]), 1)


def _usual_width(rows: list[Row]) -> int:
    counts = Counter(map(_filled_width, rows))
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _vote(samples: dict[str, list[Row]]) -> str | None:
    """Tabs, if half the rows have one; else the mark that cuts most rows, at least half, into equally many cells."""

    def fit(mark: str) -> tuple[float, int]:
        rows, width = samples[mark], _usual_width(samples[mark])
        share = sum(_filled_width(row) == width for row in rows) / len(rows) if width > 1 else 0
        return share, -sum(cell.count('"') for row in rows for cell in row.cells)

    if (tabbed := samples.get("\t")) and 2 * sum(len(row.cells) > 1 for row in tabbed) >= len(tabbed):
        return "\t"
    best = max((mark for mark in samples if mark in MARKS), key=fit, default=None)
    return best if best and fit(best)[0] >= 0.5 else None


def _find_header(samples: dict[str, list[Row]], known: Callable[[list[str]], int]) -> tuple[str, Row | None]:
    """The early row with the most known names, and the separator that reveals it."""
    found: tuple[int, str, Row | None] = (0, ONE_COLUMN, None)
    for mark, rows in samples.items():
        for place, row in enumerate(rows[:TITLE_ROWS]):
            if (count := known(row.cells)) > found[0] and (count > 1 or _heads_the_rest(samples, mark, place)):
                found = count, mark, row
    return found[1:]


def _heads_the_rest(samples: dict[str, list[Row]], mark: str, place: int) -> bool:
    """Whether a row with a single known name is a header, and not an example whose text happens to be that word."""
    if mark == ONE_COLUMN:
        return place < 3 and _vote(samples) != "\t"
    row, *later = samples[mark][place:]
    width = _filled_width(row)
    return (
        width > 1
        and all(_filled_width(earlier) != width for earlier in samples[mark][:place])
        and 2 * sum(len(other.cells) >= width for other in later) >= len(later)
        and all(map(_kind, row.cells))
        and not any(a and a == b for other in later for a, b in zip(row.cells, other.cells, strict=False))
    )


def _unknown_header(rows: list[Row]) -> Row | None:
    """The first full row, if it has short names and one heads numbers; or the names that pandas and R make up."""
    width = _usual_width(rows)
    for place, row in enumerate(rows[:TITLE_ROWS]):
        names = row.cells[not row.cells[0] : _filled_width(row)]
        if names and names == [f"V{number + 1}" for number in range(len(names))]:
            return row
        if _filled_width(row) == width:
            columns = list(
                zip(*(other.cells for other in rows[place + 1 :] if len(other.cells) >= width), strict=False)
            )
            if names == [str(number) for number in range(len(names))]:
                return row if any(not any(map(str.isdecimal, cells)) for cells in columns[:width]) else None
            heads_numbers = any(not any(map(_kind, cells)) for cells in columns)
            return row if heads_numbers and all(map(_NAME.fullmatch, row.cells)) else None
    return None


def _has_row_names(names: list[str], rows: list[Row], *, quoted: bool) -> bool:
    """R's `write.table` starts each row with its name, by default its number, and gives that column no header."""
    starts = {row.cells[0] for row in rows if len(row.cells) == len(names) + 1 and row.cells[-1]}
    return 0 < len(starts) == len(rows) and (quoted or all(map(str.isdecimal, starts)))
