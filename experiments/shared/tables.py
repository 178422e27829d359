"""Tables whose rows all have the same columns: delimited text, JSON or Parquet."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jaxpar
from experiments.shared import delimited
from experiments.shared.delimited import NUMBER, ONE_COLUMN, SAMPLE_ROWS, Row
from experiments.shared.extras import require
from experiments.shared.text_files import read_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".tsv", ".csv", ".tab", ".txt", *JSON_SUFFIXES)

_NUMBER_OR_MISSING = re.compile(rf"{NUMBER.pattern}|nan|n/?a|null|none|", re.IGNORECASE)
_Records = Callable[[], Iterator[tuple[int, Any]]]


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


def read_table(file: Path, names: Collection[str], encoding: str | None = None, *, prose: bool = False) -> Table:
    """Finds the format, the separator and the header.

    Args:
        names: Column names by which a header is recognised.
        prose: Unless it is named `.csv`, a file with neither header nor tabs has one column, commas or not.
    """
    if file.suffix.lower() == ".parquet":
        return _from_records(file, partial(_parquet_records, file), "record")
    text = re.sub(r'\A"?sep=."?[ \t]*(?=\n)', "", read_text(file, encoding))  # A hint that Excel obeys.
    if not text.strip():
        raise jaxpar.InputError(f"{file} is empty.")
    if file.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text):
        return _json_table(file, text)
    return _delimited_table(file, text.split("\n"), set(map(_plain, names)), prose and file.suffix.lower() != ".csv")


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip(" #\"'").casefold())


def _delimited_table(file: Path, lines: list[str], wanted: set[str], prose: bool) -> Table:
    def known(cells: list[str]) -> int:
        return len(wanted.intersection(map(_plain, cells)))

    # Prose has no title above its header, since any later line may well be "Quality".
    prose = prose and not delimited.find_separator(file, lines, "\t")
    names, start, mark = delimited.find_header(file, lines, known, within=1 if prose else 10)
    mark = mark or (not prose and delimited.find_separator(file, lines)) or ONE_COLUMN
    width = len(names) or delimited.usual_width(delimited.cut(file, lines, mark))

    def rows() -> Iterator[Row]:
        # Files that were joined end to end repeat their header.
        found = (row for row in delimited.cut(file, lines, mark, start) if width == 1 or row.cells != names)
        return (delimited.fitted(row, width, mark) for row in found)

    if (first := next(rows(), None)) and _stands_out(first, rows) and not delimited.recurs(first, rows()):
        raise jaxpar.InputError(
            f"The cells in {first} are unlike those below them. If that line is a header, rename its columns or name "
            "them in flags such as --text-column. If it holds units, remove it. If it is an example, move it down."
        )
    return Table(file, names or None, width, rows)


def _stands_out(first: Row, rows: Callable[[], Iterator[Row]]) -> bool:
    """Whether the first row is all in brackets, or has a word above numbers or above classes that it isn't one of."""
    below = list(islice(rows(), 1, SAMPLE_ROWS))
    for place, cell in enumerate(first.cells if len(first.cells) > 1 else ()):
        column = [row.cells[place] for row in below if row.cells[place]]
        are_alike = all(map(NUMBER.fullmatch, column)) or len(column) >= max(4, 2 * len(set(column)))
        if len(column) > 1 and are_alike and cell not in column and not _NUMBER_OR_MISSING.fullmatch(cell):
            return True
    return any(first.cells) and all(re.fullmatch(r"|-|\(.*\)|\[.*\]", cell) for cell in first.cells)


def _json_table(file: Path, text: str) -> Table:
    """An array of objects; an object of columns, which is what pandas writes; or an object on each line."""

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
    parquet = require("pyarrow.parquet", extra="shards", purpose="Reading Parquet")
    try:
        yield from enumerate((row for rows in parquet.ParquetFile(file).iter_batches() for row in rows.to_pylist()), 1)
    except (OSError, ValueError) as error:
        raise jaxpar.InputError(f"Can't read {file} as Parquet: {error}") from None


def _from_records(file: Path, records: _Records, unit: str) -> Table:
    def named() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in records():
            if not isinstance(record, dict):
                raise jaxpar.InputError(f'The {unit} {number} of {file} is not a JSON object like {{"name": value}}.')
            yield number, {_plain(key): value for key, value in record.items()}

    header = list({key: None for _, record in named() for key in record})
    if not header:
        raise jaxpar.InputError(f"{file} is empty.")
    return Table(file, header, len(header), lambda: (Row([*map(x.get, header)], n, file, unit) for n, x in named()))
