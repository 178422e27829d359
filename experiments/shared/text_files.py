"""Text files as people save them, and tables that are safe to open in a spreadsheet."""

import csv
import logging
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import jaxpar

warn_once = cache(logging.getLogger("jaxpar.experiments").warning)
# Among all encodings, a short Windows-1252 file is often taken for a neighbour's.
_CODE_PAGES = ("cp1252", "cp1251", "gb18030", "big5", "cp932", "cp949")
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", *_CODE_PAGES)
_QUOTES = "\"'\u201c\u201d"


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file's text, without its byte-order mark and with `\\n` line ends. `encoding` overrules the detected one."""
    import chardet  # Not for `--help`.

    try:
        raw = path.read_bytes()
        used = encoding or chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)["encoding"]
        text = raw.decode(used or "utf-8")
    except OSError as error:
        raise jaxpar.InputError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise jaxpar.InputError(
            f"{path} is not {used or 'plain'} text. Save or export it as text in UTF-8, or give its --encoding."
        ) from None
    if not encoding and not text.isascii() and used and not used.lower().startswith("utf"):
        sample = re.findall(r"[^\0-\x7f].{0,30}", text)[0].strip()
        warn_once("Reading %s as %s, which gives %r. If that is wrong, give --encoding.", path, used, sample)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """The lines, with `# ` comments, code fences, a spreadsheet's empty rows and its `sep=` line made empty."""
    nothing = re.compile(r'[\s";,|]*$|\s*#(\s|$)|"?sep=."?\s*$|```\w*\s*$')
    return ["" if nothing.match(line) else line for line in read_text(path, encoding).replace("\0", "").split("\n")]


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
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not cell[1:].isdecimal():
        return "'" + cell
    return cell
