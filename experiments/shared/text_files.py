"""Text files as people save them, and tables that are safe to open in a spreadsheet."""

import codecs
import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

import jaxpar


def read_text(path: Path) -> str:
    """The text of a UTF-8 or UTF-16 file, without its byte-order mark and with `\\n` line ends."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise jaxpar.InputError(f"Can't read {path}: {error.strerror}.") from None
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise jaxpar.InputError(f"Line {line} of {path} is not UTF-8 text. Save the file as UTF-8.") from None


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes a table whole or not at all. Text that a spreadsheet would run as a formula gets a leading `'`."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_inert, header))
        writer.writerows(map(_inert, row) for row in rows)
    partial.replace(path)


def _inert(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not cell[1:].isdecimal():
        return "'" + cell
    return cell
