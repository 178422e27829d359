"""The one reader of delimited text. It finds a file's separator and header, and the `csv` module cuts its rows.

Cells are never converted, so `NA` and `null` stay text. A quote that is never closed is ordinary text too.
"""

import csv
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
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
_WRITTEN_BY_R = re.compile(r'^"[^"\n]*"( "[^"\n]*")*\n"\d+" |\A"[\w.]+"( "[\w.]+")+\n["\d-]', re.MULTILINE)
_ALL_QUOTED = re.compile(r'^"[^"\n\t]*"\t"[^"\n\t]*"($|\t)|\A((\d+\t)?"([^"\t]|"")*+"(\t.*)?\n){3}', re.MULTILINE)
_QUOTED_WITH_CAUSE = re.compile(r'(?<![^\t\n])"[^",;\t\n]*+(?!"[^"])(?:[^"]|"")*+"(?![^\t\n])')

Known = Callable[[list[str]], int]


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
        prose: Whether a file with neither tabs nor a header in its first line has one column, commas or not.
        spaces: Whether spaces may separate cells too, and no cell spans lines. R's tables are read without it.
        telling: The part of a line that tells its separator, without the commas of a path or a number.
    """

    def __init__(
        self,
        file: Path,
        lines: Sequence[str],
        known: Known,
        *,
        prose: bool = False,
        spaces: bool = False,
        telling: Callable[[str], str] = str,
    ) -> None:
        self.file, self.lines, self._spaces = file, lines, spaces
        top = "\n".join(_first_lines(lines)) + "\n"
        # Plain TSV has no quoting. But some tools quote all text, and others just the cells that need it.
        self._is_quoted = '"' not in top or _ALL_QUOTED.search(top) or '"' not in _QUOTED_WITH_CAUSE.sub("", top)
        self._starts_quoted = _ALL_QUOTED.match(top)
        from_r = '"' in top and _WRITTEN_BY_R.search(top)
        usable = [mark for mark in MARKS if mark in top]
        samples = {mark: self._sample(lines, mark) for mark in (*usable, SPACE, ONE_COLUMN)}

        mark, header = _find_header(samples, known, [*usable, *[SPACE] * bool(spaces or from_r), ONE_COLUMN])
        if prose and header and mark != "\t" and header != samples[mark][0]:  # A later line may well be "Quality".
            header = None
        self.start = header.line if header else 0
        cut = [len(row.cells) > 1 for row in samples[mark] if row.line > self.start]
        if from_r:
            mark = SPACE
        # Lists and points are often written under a header with another separator than their own.
        elif not header or (spaces and (mark == SPACE or len(header.cells) == 1 or 2 * sum(cut) < len(cut))):
            told = list(map(telling, _first_lines(islice(lines, self.start, None))))
            voted = _vote({mark: self._sample(told, mark) for mark in usable if mark == "\t" or not prose})
            mark = voted or (SPACE if spaces else ONE_COLUMN)
        if not header and (mark in MARKS or from_r) and (header := _unknown_header(samples[mark])):
            warn_once("Taking %s for the header. If it is an example, put a header above it.", str(header))
        elif header and header.line > samples[ONE_COLUMN][0].line:
            log.info("The header is in %s, so the lines above it are left out.", header)

        self.separator, self.header, self.start = mark, header, header.line if header else 0
        self._below = [row for row in samples[mark] if row.line > self.start]
        self.names = header.cells[: _filled_width(header)] if header else None
        if self.names and _has_row_names(self.names, self._below, quoted=lines[self.start - 1].startswith('"')):
            self.names = ["", *self.names]
        self.width = len(self.names) if self.names else _usual_width(self._below)

    def rows(self) -> Iterator[Row]:
        # Files that were joined end to end repeat their header.
        repeated = self.header.cells if self.header and self.width > 1 else None
        return (row for row in self._cut(self.lines, self.separator, self.start, self.width) if row.cells != repeated)

    def _sample(self, lines: Sequence[str], mark: str) -> list[Row]:
        return list(islice(self._cut(lines, mark, 0, None), _SAMPLE_ROWS))

    def _cut(self, lines: Sequence[str], mark: str, at: int, width: int | None) -> Iterator[Row]:
        """From line `at` on. While the file is sampled, its `width` isn't known."""
        is_prose = mark == ONE_COLUMN and self.file.suffix.lower() != ".csv"
        is_prose = is_prose and not (self._is_quoted and (width is None or self.header))
        scanned = 0  # A quote that never closed has been followed up to here. Doing so again would take quadratic time.
        while at < len(lines):
            line, count = lines[at], 1
            cells = line.strip(",; ").split() if mark == SPACE else line.split(mark)
            if '"' in line:
                reach = range(at, at + 1 if at < scanned or is_prose or self._spaces else len(lines))
                quoted, count = _parse((lines[number] for number in reach), mark)
                if not quoted:
                    quoted, count = _parse((_mended(lines[number], mark) for number in reach), mark)
                if not quoted or (count > 1 and mark == "\t" and self._are_rows(lines[at : at + count], width)):
                    quoted, scanned, count = [], max(scanned, at + count - 1), 1
                fits_as_it_is = mark == "\t" and count == 1 and len(cells) == (width or len(quoted))
                if not quoted or is_prose or (fits_as_it_is and not (self._is_quoted and len(quoted) == len(cells))):
                    quoted = list(map(_without_doubled_quotes, cells))
                cells = quoted
            cells = [cell.strip() for cell in cells]
            if (any(cells) or line == '""') and not (at == 0 and re.fullmatch(r'"?sep=."?\s*', line)):
                yield Row(cells, at + 1, self.file)
            at += count

    def _are_rows(self, lines: Sequence[str], width: int | None) -> bool:
        """Whether a quote that closes on a later line has swallowed whole rows, as it would in GLUE's files.

        It has if each line has a row's tabs, and no words where the file has numbers. Two lines may be one text with
        a tab and a line break, so they must also have no phrase where the file has single words.
        """
        rows = [line.split("\t") for line in lines]
        if (self._starts_quoted and not width) or any(len(cells) != (width or len(rows[0])) for cells in rows):
            return False
        plain = [row.cells for row in self._below if '"' not in self.lines[row.line - 1]] if width else []
        kinds = [max(map(_kind, column)) for column in zip(*plain, strict=False)]
        pairs = (pair for cells in rows for pair in zip(cells, kinds, strict=False))
        return all('"' in cell or _kind(cell) <= kind or (kind == 1 and len(rows) > 2) for cell, kind in pairs)


def _first_lines(lines: Iterable[str]) -> Iterator[str]:
    return islice(filter(str.strip, lines), 10 * _SAMPLE_ROWS)


def _parse(lines: Iterable[str], mark: str) -> tuple[list[str], int]:
    """The first row's cells, or none if its quotes are faulty; and how many lines were read."""
    reader = csv.reader((line + "\n" for line in lines), delimiter=mark, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return [], reader.line_num


def _mended(line: str, mark: str) -> str:
    """Without spaces after a closing quote, and with the usual way to escape a quote for R's."""
    return re.sub(rf'" +(?=\{mark}|$)', '"', line.replace('\\"', '""'))


def _without_doubled_quotes(cell: str) -> str:
    """Undoes `"He said ""no"" twice"`, which is no plain text even where other quotes are."""
    return (_parse([cell.strip()], "\t")[0] or [cell])[0] if '""' in cell else cell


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


def _find_header(samples: dict[str, list[Row]], known: Known, marks: list[str]) -> tuple[str, Row | None]:
    """The early row with the most known names, and the separator that reveals it."""
    found: tuple[int, str, Row | None] = (0, ONE_COLUMN, None)
    for mark in marks:
        for place, row in enumerate(samples[mark][:TITLE_ROWS]):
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
        and not any(map(_NUMBER.fullmatch, row.cells))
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
            later = [other.cells[:width] for other in rows[place + 1 :] if len(other.cells) >= width]
            columns = list(zip(*later, strict=True))
            if names == [str(number) for number in range(len(names))]:
                return row if any(not any(map(str.isdecimal, cells)) for cells in columns) else None
            heads_numbers = any(all(map(_NUMBER.fullmatch, cells)) for cells in columns)
            return row if heads_numbers and all(map(_NAME.fullmatch, row.cells)) else None
    return None


def _has_row_names(names: list[str], rows: list[Row], *, quoted: bool) -> bool:
    """R's `write.table` starts each row with its name, by default its number, and gives that column no header."""
    starts = {row.cells[0] for row in rows if len(row.cells) == len(names) + 1 and row.cells[-1]}
    return 0 < len(starts) == len(rows) and (quoted or starts == {str(number + 1) for number in range(len(rows))})
