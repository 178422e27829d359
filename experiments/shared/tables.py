"""Tables whose rows all have the same columns: delimited text, JSON or Parquet."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jaxpar
from experiments.shared.delimited import MARKS, TITLE_ROWS, Delimited, Row
from experiments.shared.extras import require
from experiments.shared.text_files import read_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".tsv", ".csv", ".tab", ".txt", *JSON_SUFFIXES)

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
    text = read_text(file, encoding).replace("\0", "")  # Fixed-width exports leave a few.
    if not text or text.isspace():
        raise jaxpar.InputError(f"{file} is empty.")
    if file.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text):
        return _json_table(file, text)
    wanted = set(map(_plain, names))
    prose = prose and file.suffix.lower() != ".csv"
    sheet = Delimited(file, text.split("\n"), lambda cells: len(wanted.intersection(map(_plain, cells))), prose=prose)
    return Table(file, sheet.names, sheet.width, lambda: (_fitted(row, sheet) for row in sheet.rows()))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip(" #\"'").casefold())


def _fitted(row: Row, sheet: Delimited) -> Row:
    count, width, mark = len(row.cells), sheet.width, sheet.separator
    if count >= width and not any(row.cells[width:]):
        return row if count == width else row._replace(cells=row.cells[:width])
    if count > width:
        fix = f"Put text with a {mark!r} in double quotes"
    elif sheet.header is None and row.line <= TITLE_ROWS:
        fix = "Complete the row or, if it is a title, remove it or put a header below it"
    else:
        fix = "Complete the row or remove it"
    raise jaxpar.InputError(
        f"There are too {'many' if count > width else 'few'} columns in {row}: {count} where "
        f"{'the header has' if sheet.header else 'most rows have'} {width}, separated by {MARKS.get(mark, 'spaces')}. "
        f"{fix}."
    )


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
