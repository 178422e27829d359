"""Text files as people save them, and tables that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import jaxpar

_QUOTES = "\"'\u201c\u201d"


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file's text, in UTF-8 unless `encoding` is given, without byte-order marks and with `\\n` line ends."""
    try:
        text = path.read_text(encoding or "utf-8")
    except OSError as error:
        raise jaxpar.InputError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise _not_text(path, encoding, getattr(error, "object", b"")[: getattr(error, "start", 0)]) from None
    if "\0" in text:  # UTF-16 without its mark is valid UTF-8.
        raise _not_text(path, encoding, text.partition("\0")[0].encode())
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")  # Files that were joined have a mark each.


def _not_text(path: Path, encoding: str | None, before: bytes) -> jaxpar.InputError:
    return jaxpar.InputError(
        f"{path} is not {encoding or 'UTF-8'} text: line {len((before + b'.').splitlines())} has a byte that such "
        'text never has. Save it as UTF-8, which Excel calls "CSV UTF-8". For a data set\'s tables and lists, you '
        "can name their --encoding instead, such as cp1252 or utf-16."
    )


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """The lines, with `# ` comments, code fences, a spreadsheet's empty rows and its `sep=` line made empty."""
    nothing = re.compile(r'[\s";,|]*$|\s*#(\s|$)|"?sep=."?\s*$|```\w*\s*$')
    return ["" if nothing.match(line) else line for line in read_text(path, encoding).split("\n")]


def unquoted(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] in _QUOTES and cell[-1] in _QUOTES else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes a table whole or not at all. Text that a spreadsheet would run as a formula gets a leading `'`."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_inert, header))
        writer.writerows(map(_inert, row) for row in rows)
    partial.replace(path)


def _inert(cell: object) -> object:
    if (
        isinstance(cell, str)
        and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
        and not re.fullmatch(r"[+-]\d+", cell)
    ):
        return "'" + cell
    return cell
