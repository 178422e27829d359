"""Tables: delimited text, JSON and Parquet. A table that can be read in two ways is refused.

The `csv` module cuts delimited text. Its cells are never converted, so `NA` and `null` stay text.
"""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import Any, NamedTuple

import jaxpar
from experiments.shared.folders import canonical
from experiments.shared.text_files import read_text

csv.field_size_limit(2**31 - 1)  # A cell may hold a whole document.

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".tsv", ".csv", ".tab", ".txt", *JSON_SUFFIXES)
MARKS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}
SPACE, _ONE_COLUMN = " ", "\x1f"  # As a separator, the second never occurs.
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_NUMBER_OR_MISSING = re.compile(rf"{NUMBER.pattern}|nan|n/?a|null|none|", re.IGNORECASE)
_UNIT = re.compile(r"|-|\(.*\)|\[.*\]|<\w+>|str(ing)?|text|int(eger|\d+)?|float\d*|number|bool(ean)?|category|object")
_DOUBLED = re.compile(r'"[^"]*(""[^"]*)+"')
_SAMPLE_ROWS = 100


class Row(NamedTuple):
    """A row's cells and its place. Text has no spaces around it, and a value that a JSON object lacks is None."""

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


@dataclass(frozen=True)
class Table:
    """A file's columns. `rows()` goes through it anew each time, and raises at the first row that doesn't fit them."""

    file: Path
    header: list[str] | None
    width: int
    rows: Callable[[], Iterator[Row]]

    def find(self, *names: str) -> int | None:
        """Returns the column of the first of `names` that the header has, in any letter case."""
        header = [_plain(name) for name in self.header or ()]
        name = next((name for name in map(_plain, names) if name in header), None)
        if name is not None and header.count(name) > 1:
            raise jaxpar.InputError(f"{self.file} has {header.count(name)} columns named {name}. Rename them.")
        return None if name is None else header.index(name)


def read_table(file: Path, names: Collection[str], encoding: str | None = None, *, prose: bool = False) -> Table:
    """Opens a table, whose header is recognised by the column `names` that the caller knows.

    With `prose`, a file that has neither a header nor tabs is one column, commas or not, unless it is named `.csv`.
    """
    if file.suffix.lower() == ".parquet":
        return _from_records(file, partial(_parquet_records, file), "record")
    text = re.sub(r'\A"?sep=."?[ \t]*(?=\n)', "", read_text(file, encoding))  # A hint that Excel obeys.
    if not text.strip():
        raise jaxpar.InputError(f"{file} is empty.")
    if file.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text):
        return _json_table(file, text)

    lines, wanted = text.split("\n"), set(map(_plain, names))
    # Prose has no title above its header, since any later line may well be "Quality".
    prose = prose and file.suffix.lower() != ".csv" and not find_separator(file, lines, "\t")
    header, start, mark = find_header(file, lines, lambda x: len(wanted & {*map(_plain, x)}), 1 if prose else 10)
    mark = mark or (not prose and find_separator(file, lines)) or _ONE_COLUMN
    width = len(header) or usual_width(cut(file, lines, mark))

    def rows() -> Iterator[Row]:
        # Files that were joined end to end repeat their header.
        return (fitted(row, width, mark) for row in cut(file, lines, mark, start) if width == 1 or row.cells != header)

    if (first := next(rows(), None)) and _is_no_example(first, rows, has_header=bool(header)):
        raise jaxpar.InputError(
            f"The cells in {first} are unlike those below them. If that line is a header, rename its columns or name "
            "them in flags such as --text-column. If it holds units, remove it. If it is an example, move it down."
        )
    return Table(file, header or None, width, rows)


def cut(file: Path, lines: Sequence[str], mark: str, start: int = 0, *, strict: bool = True) -> Iterator[Row]:
    """Cuts the lines below line `start` into rows at `mark`, and leaves out blank rows."""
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
    file: Path, lines: Sequence[str], known: Callable[[list[str]], int], within: int = 10, *, spaces: bool = False
) -> tuple[list[str], int, str]:
    """Returns the names, the line and the separator of the header, or no names and line 0 if there is none.

    The header is the row, of the first `within`, in which `known` counts the most names. The row numbers of pandas
    and R are a column named "". Spaces separate only quoted cells, as R writes them, unless `spaces` is set.
    """
    found = []
    for mark in (*MARKS, SPACE, _ONE_COLUMN):
        rows = _sample(file, lines, mark)
        for place, row in enumerate(rows[:within]):
            text, names, below = lines[row.line - 1], row.cells[: row.width], rows[place + 1 :]
            # A title has fewer cells than the header, though it may have more words.
            examples = [above for above in rows[:place] if above.width >= row.width and mark != SPACE]
            if mark == _ONE_COLUMN:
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
    """Of the marks that half the rows have, returns the tab, or else the one that cuts the rows most evenly."""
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
    return max(multimode(row.width for row in islice(rows, _SAMPLE_ROWS)), default=1)


def fitted(row: Row, width: int, mark: str) -> Row:
    """Returns the row with exactly `width` cells, or refuses it."""
    if row.width <= width <= len(row.cells):
        return row._replace(cells=row.cells[:width])
    fault, fix = "few", "Complete the row or, if it is a title or a note, remove it"
    if row.width > width:
        fault, fix = "many", f"Name every column in a header, and put text with a {mark!r} in double quotes"
    raise jaxpar.InputError(
        f"There are too {fault} columns in {row}: {row.width} where the table has {width}, separated by "
        f"{MARKS.get(mark, 'spaces')}. {fix}."
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip(" #\"'").casefold())


def _sample(file: Path, lines: Sequence[str], mark: str) -> list[Row]:
    return list(islice(cut(file, lines[: 50 * _SAMPLE_ROWS], mark, strict=False), _SAMPLE_ROWS))


def _has_quoting(file: Path, lines: Sequence[str], mark: str, start: int, strict: bool) -> bool:
    """CSV has quoting. Other files have it if every quote is around a whole cell; in GLUE's, quotes are text."""
    is_csv = mark in ",; " or (mark == _ONE_COLUMN and file.suffix.lower() == ".csv")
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
    return (has_known_name or is_numbered) and not any(map(NUMBER.fullmatch, names)) and not _recurs(row, below)


def _is_no_example(first: Row, rows: Callable[[], Iterator[Row]], *, has_header: bool) -> bool:
    """Whether the first row holds only units and types, or a word above numbers or above classes that it isn't in."""
    is_odd = has_header and any(first.cells) and all(_UNIT.fullmatch(cell.lower()) for cell in first.cells)
    below = list(islice(rows(), 1, _SAMPLE_ROWS))
    for place, cell in enumerate(first.cells if len(first.cells) > 1 else ()):
        if column := [row.cells[place] for row in below if row.cells[place]]:
            are_alike = all(map(NUMBER.fullmatch, column)) or len(column) >= max(4, 2 * len(set(column)))
            is_odd |= are_alike and cell not in column and not _NUMBER_OR_MISSING.fullmatch(cell)
    return is_odd and not _recurs(first, rows())


def _recurs(row: Row, others: Iterable[Row]) -> bool:
    """Whether another row has one of `row`'s cells in the same column, as examples of one class do."""
    pairs = (pair for other in others if other.cells != row.cells for pair in zip(row.cells, other.cells, strict=False))
    return any(cell and canonical(cell) == canonical(other) for cell, other in pairs)


def _json_table(file: Path, text: str) -> Table:
    """Reads an array of objects, an object on each line, or the object of columns that pandas writes."""

    def parsed(piece: str, line: int) -> Any:
        try:
            return json.loads(piece, strict=False)
        except (ValueError, RecursionError) as error:
            raise jaxpar.InputError(
                f"The text in line {line + getattr(error, 'lineno', 1) - 1} of {file} is not valid JSON "
                f'({getattr(error, "msg", error)}). Give an array of {{"name": value}} objects, or one on each line.'
            ) from None

    if not re.match(r"\s*\{.*\}\s*\n\s*\S", text):
        whole = parsed(text, 1)
        if isinstance(whole, dict) and whole and all(isinstance(column, dict) for column in whole.values()):
            whole = [{name: column.get(row) for name, column in whole.items()} for row in next(iter(whole.values()))]
        if isinstance(whole, list):
            return _from_records(file, lambda: enumerate(whole, 1), "record")
        return _from_records(file, lambda: iter([(1, whole)]), "line")
    lines = text.split("\n")
    return _from_records(file, lambda: ((n, parsed(x, n)) for n, x in enumerate(lines, 1) if x.strip()), "line")


def _parquet_records(file: Path) -> Iterator[tuple[int, Any]]:
    parquet = jaxpar.import_extra("pyarrow.parquet", "shards", "Reading Parquet")
    try:
        yield from enumerate((row for rows in parquet.ParquetFile(file).iter_batches() for row in rows.to_pylist()), 1)
    except (OSError, ValueError) as error:
        raise jaxpar.InputError(f"Can't read {file} as Parquet: {error}") from None


def _from_records(file: Path, records: Callable[[], Iterator[tuple[int, Any]]], unit: str) -> Table:
    def named() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in records():
            if not isinstance(record, dict):
                raise jaxpar.InputError(f'The {unit} {number} of {file} is not a JSON object like {{"name": value}}.')
            yield number, {_plain(key): value for key, value in record.items()}

    header = list({key: None for _, record in named() for key in record})
    if not header:
        raise jaxpar.InputError(f"{file} is empty.")
    return Table(file, header, len(header), lambda: (Row([*map(x.get, header)], n, file, unit) for n, x in named()))
