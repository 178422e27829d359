"""Tables as people save them: separated by tabs, commas or semicolons, or in JSON Lines.

Cells are never converted, so `NA` and `null` stay text. A quote that is never closed is ordinary text; the `csv` module
would let it swallow the later rows, which is why it isn't used here.
"""

import codecs
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import jaxpar
from experiments.shared.text_files import read_text

log = logging.getLogger("jaxpar.experiments")

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".tsv", ".csv", ".tab", ".txt", *JSON_SUFFIXES)
_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}
_ONE_COLUMN = "\0"  # As a separator, it never occurs.
_SAMPLE_ROWS = 200
_TITLE_ROWS = 10
_LINE = re.compile(r"^.*$", re.MULTILINE)
_QUOTED = re.compile(r' *"((?:[^"]|"")*+)" *')


@dataclass(frozen=True)
class Row:
    """One cell per column: text without the spaces around it or, in JSON Lines, any value, and None if absent."""

    cells: list[Any]
    line: int
    file: Path

    def __str__(self) -> str:
        return f"line {self.line} of {self.file}"


@dataclass(frozen=True)
class Table:
    """A file's columns. `rows()` goes through it anew each time, and raises at the first row that doesn't fit them."""

    file: Path
    header: list[str] | None
    width: int
    rows: Callable[[], Iterator[Row]]

    def find(self, *names: str) -> int | None:
        """The column of the first of `names` that the header has, in any letter case."""
        header = [_plain(name) for name in self.header or ()]
        for name in map(_plain, names):
            if header.count(name) > 1:
                raise jaxpar.InputError(f"{self.file} has {header.count(name)} columns named {name}. Rename them.")
            if name in header:
                return header.index(name)
        return None


def read_table(file: Path, names: Collection[str], *, lines_of_text: bool = False) -> Table:
    """Finds the separator and the header. Blank rows, and what stands above a header, are left out.

    Args:
        names: Column names by which a header is recognised.
        lines_of_text: Unless it is named `.csv`, a file with neither header nor tabs has one column, commas or not.
    """
    text = read_text(file)
    if text.count("\0") > len(text) / 10:
        raise jaxpar.InputError(f"{file} is not UTF-8 text. Save it as CSV, TSV or JSON Lines, in UTF-8.")
    text = text.replace("\0", "")  # Fixed-width exports leave a few.
    if not text or text.isspace():
        raise jaxpar.InputError(f"{file} is empty.")
    if file.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*\{\s*"[^"\n]*"\s*:', text):
        return _json_table(file, text)

    # Plain TSV has no quoting, but spreadsheets, which save it as UTF-16, and tools that quote every cell do use it.
    with file.open("rb") as stream:
        from_spreadsheet = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    quoted_tabs = from_spreadsheet or re.search(r'^"[^"\n\t]*"\t"[^"\n\t]*"($|\t)', text[:2000], re.MULTILINE)

    def split(separator: str) -> Iterator[Row]:
        plain = separator == "\t" or (separator == _ONE_COLUMN and file.suffix.lower() != ".csv")
        return _split(file, text, separator, quoting=bool(quoted_tabs) or not plain)

    samples = {mark: list(islice(split(mark), _SAMPLE_ROWS)) for mark in (*_SEPARATORS, _ONE_COLUMN)}
    separator, header = _find_header(samples, {_plain(name) for name in names})
    may_be_prose = lines_of_text and file.suffix.lower() != ".csv"
    if header and header.line > samples[separator][0].line:
        if may_be_prose and separator != "\t":  # A later line of text may well be "Quality".
            header = None
        else:
            log.info("The header is in %s, so the lines above it are left out.", header)
    if header is None:
        separator = _find_separator(samples)
        if may_be_prose and separator != "\t":
            separator = _ONE_COLUMN
    width = _filled_width(header) if header else _usual_width(samples[separator])

    def rows() -> Iterator[Row]:
        for row in split(separator):
            # Files that were joined end to end repeat their header.
            if header is None or (row.line > header.line and (width == 1 or row.cells != header.cells)):
                yield _fitted(row, width, separator, header)

    return Table(file, header.cells[:width] if header else None, width, rows)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip(" #\"'").casefold())


def _split(file: Path, text: str, separator: str, *, quoting: bool) -> Iterator[Row]:
    start, number = 0, 1
    while start < len(text):
        end = _end_of_line(text, start)
        line = text[start:end]
        if quoting and '"' in line:
            cells, end = _quoted_cells(text, start, separator)
        else:
            cells = [_without_doubled_quotes(cell) for cell in line.split(separator)]
        cells = [cell.strip() for cell in cells]
        is_blank = not any(cells) and not (len(cells) == 1 and '"' in line)
        if not is_blank and not (number == 1 and re.fullmatch(r"sep=.", line)):
            yield Row(cells, number, file)
        start, number = end + 1, number + 1 + text.count("\n", start, end)


def _end_of_line(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end


def _quoted_cells(text: str, start: int, separator: str) -> tuple[list[str], int]:
    """The cells of the row at `start`, and its end. A cell is quoted only if the closing quote ends it."""
    cells = []
    while True:
        quoted = _QUOTED.match(text, start)
        if quoted and separator == "\t" and re.search(r"\t.*\n", quoted[1]):
            quoted = None  # A whole row, and the quote that closes it belongs to a later one.
        if quoted and text[quoted.end() : quoted.end() + 1] in ("", "\n", separator):
            cell, end = quoted[1].replace('""', '"'), quoted.end()
        else:
            cell = text[start : _end_of_line(text, start)].partition(separator)[0]
            end = start + len(cell)
        cells.append(cell)
        if text[end : end + 1] != separator:
            return cells, end
        start = end + 1


def _without_doubled_quotes(cell: str) -> str:
    """Undoes `"He said ""no"" twice"`, which pandas and the `csv` module write even between tabs."""
    quoted = '""' in cell and _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _filled_width(row: Row) -> int:
    return max((place + 1 for place, cell in enumerate(row.cells) if cell), default=1)


def _usual_width(rows: list[Row]) -> int:
    counts = Counter(map(_filled_width, rows))
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _find_separator(samples: dict[str, list[Row]]) -> str:
    """Tabs, if half the rows have one; else the mark that cuts most rows, at least half, into equally many cells."""

    def fit(mark: str) -> tuple[float, int]:
        rows, width = samples[mark], _usual_width(samples[mark])
        share = sum(_filled_width(row) == width for row in rows) / len(rows) if width > 1 else 0
        return share, -sum(cell.count('"') for row in rows for cell in row.cells)

    if 2 * sum(len(row.cells) > 1 for row in samples["\t"]) >= len(samples["\t"]):
        return "\t"
    best = max(_SEPARATORS, key=fit)
    return best if fit(best)[0] >= 0.5 else _ONE_COLUMN


def _find_header(samples: dict[str, list[Row]], names: set[str]) -> tuple[str, Row | None]:
    """The early row with the most known names, and the separator that reveals it."""
    found: tuple[int, str, Row | None] = (0, _ONE_COLUMN, None)
    for separator, rows in samples.items():
        if separator == _ONE_COLUMN and _find_separator(samples) == "\t":
            continue
        for place, row in enumerate(rows[:_TITLE_ROWS]):
            known = len(names.intersection(map(_plain, row.cells)))
            if known > found[0] and (known > 1 or _heads_the_rest(rows, place, separator)):
                found = known, separator, row
    return found[1:]


def _heads_the_rest(rows: list[Row], place: int, separator: str) -> bool:
    """Whether a row with a single known name is a header, and not an example whose text happens to be that word."""
    if separator == _ONE_COLUMN:
        return place < 3
    row, later = rows[place], rows[place + 1 :]
    width = _filled_width(row)
    return (
        width > 1
        and all(_filled_width(earlier) != width for earlier in rows[:place])
        and 2 * sum(len(other.cells) >= width for other in later) >= len(later)
        and not any(re.fullmatch(r"[-+\d.]+", cell) for cell in row.cells)
        and not any(a and a == b for other in later for a, b in zip(row.cells, other.cells, strict=False))
    )


def _fitted(row: Row, width: int, separator: str, header: Row | None) -> Row:
    if len(row.cells) == width:
        return row
    if len(row.cells) > width and not any(row.cells[width:]):
        return Row(row.cells[:width], row.line, row.file)
    if len(row.cells) > width:
        fix = "Remove the tab from its text" if separator == "\t" else f"Put text with a {separator!r} in double quotes"
    elif header is None and row.line <= _TITLE_ROWS:
        fix = "Complete the row or, if it is a title, remove it or put a header below it"
    else:
        fix = "Complete the row or remove it"
    raise jaxpar.InputError(
        f"There {'are too many' if len(row.cells) > width else 'are too few'} columns in {row}: {len(row.cells)} where "
        f"{'the header has' if header else 'most rows have'} {width}, separated by {_SEPARATORS[separator]}. {fix}."
    )


def _json_table(file: Path, text: str) -> Table:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(_LINE.finditer(text), 1):
            if line[0].strip():
                try:
                    record = json.loads(line[0], strict=False)
                except (ValueError, RecursionError) as error:
                    record = getattr(error, "msg", str(error))
                    cause = f"is not valid JSON ({record})"
                else:
                    cause = "is not a JSON object"
                if not isinstance(record, dict):
                    raise jaxpar.InputError(
                        f'The text in line {number} of {file} {cause}. JSON Lines has one whole {{"name": value}} '
                        "object on each line, with no brackets around them and no commas between."
                    )
                yield number, {_plain(key): value for key, value in record.items()}

    header = list({key: None for _, record in records() for key in record})

    def rows() -> Iterator[Row]:
        return (Row([record.get(key) for key in header], number, file) for number, record in records())

    return Table(file, header, len(header), rows)
