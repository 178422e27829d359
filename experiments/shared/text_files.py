"""Text files as people save them, and tables that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import jaxpar

_QUOTES = "\"'\u201c\u201d"


def decoded(content: bytes, origin: object, encoding: str | None = None) -> str:
    """Turns bytes into text: UTF-8 with or without its mark, unless `encoding` is given. `origin` is for the error."""
    try:
        text = content.decode(encoding or "utf-8-sig")
        fault = content.find(b"\0") if "\0" in text else None  # UTF-16 without its mark is valid UTF-8.
    except UnicodeError as error:
        fault = getattr(error, "start", 0)
    if fault is None:
        return text
    raise jaxpar.InputError(
        f"{origin} is not {encoding or 'UTF-8'} text: line {len((content[:fault] + b'.').splitlines())} has a byte "
        'that such text never has. Save it as UTF-8, which Excel calls "CSV UTF-8". For a data set\'s tables and '
        "lists, you can name their --encoding instead, such as cp1252 or utf-16."
    )


def read_text(path: Path, encoding: str | None = None) -> str:
    """Returns a file's text with `\\n` line ends, and without the byte-order marks of files that were joined."""
    try:
        text = decoded(path.read_bytes(), path, encoding)
    except OSError as error:
        raise jaxpar.InputError(f"Can't read {path}: {error.strerror}.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").removeprefix("\ufeff")


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Returns the lines, with `# ` comments, code fences, a spreadsheet's empty rows and its `sep=` line made empty."""
    nothing = re.compile(r'[\s";,|]*$|\s*#(\s|$)|"?sep=."?\s*$|```\w*\s*$')
    return ["" if nothing.match(line) else line for line in read_text(path, encoding).split("\n")]


def unquoted(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] in _QUOTES and cell[-1] in _QUOTES else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes a table whole or not at all. Text that a spreadsheet would run as a formula gets a leading `'`."""
    with (
        jaxpar.cluster.writing(path.parent, replace=True) as folder,
        (folder / path.name).open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        csv.writer(file).writerows(map(_inert, row) for row in chain([header], rows))


def _inert(cell: object) -> object:
    is_formula = isinstance(cell, str) and re.match(r"[=+\-@\t\r]", cell) and not re.fullmatch(r"[+-]\d+", cell)
    return f"'{cell}" if is_formula else cell
