"""List files: one example per line, as a path and further cells, however people have typed or saved them."""

import csv
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import jaxpar
from experiments.shared.text_files import read_text

_LINES_TO_SEARCH_FOR_A_HEADER = 6
_MARKS = "\t;,|"
_QUOTES = "\"'\u201c\u201d"


@dataclass(frozen=True)
class Line:
    """A line's cells. Under a header they are in the order of the reader's columns."""

    cells: list[str]
    number: int
    file: Path

    def __str__(self) -> str:
        return f"line {self.number} of {self.file}"


def read_list(
    file: Path,
    columns: Sequence[Collection[str]],
    suffixes: Collection[str],
    split_plain: Callable[[str], list[str]] = str.split,
) -> list[Line]:
    """The lines of a list, without blank ones, `#` comments, a header and what stands above that.

    Tabs, semicolons, commas, bars or spaces separate the cells.

    Args:
        columns: For each column, the names that a header may give it. The first column must be there.
        suffixes: Of the listed files. Spaces and commas before one of them belong to the path.
        split_plain: Cuts a line that has only spaces, and none of `suffixes`.
    """
    ending = re.compile(rf"(?:{'|'.join(map(re.escape, suffixes))})[{_QUOTES}]?(?=[\s{_MARKS}]|$)", re.IGNORECASE)
    texts = numbered_lines(file)
    header: list[str] = []
    order = None
    for number in list(texts)[:_LINES_TO_SEARCH_FOR_A_HEADER]:
        mark = _mark([texts[number]])
        header = _cut(texts[number], mark) if mark else texts[number].lstrip("# ").split()
        if order := _column_order(header, columns):
            texts = {later: text for later, text in texts.items() if later > number}
            order = _unless_unclear(order, header, columns, is_title=not mark, where=f"line {number} of {file}")
            break
    if not order:
        mark = _mark([text[found.end() :] if (found := ending.search(text)) else text for text in texts.values()])
    if not texts:
        raise jaxpar.InputError(f"{file} lists nothing.")

    def cut(text: str) -> list[str]:
        if mark and (mark in text or not ending.search(text)):
            return _cut(text, mark)
        if "\t" in text.strip():
            return _cut(text, "\t")
        if order and len(text.split()) == len(header):
            return text.split()
        return ending.sub("\\g<0>\n", text).split("\n") if ending.search(text) else split_plain(text.strip())

    lines = []
    for number, text in texts.items():
        cells = [unquoted(cell) for cell in cut(text)]
        if order:
            cells = [cells[place] if place is not None and place < len(cells) else "" for place in order]
        else:
            cells = [cell for cell in cells if cell]
        if not any(cells[:1]):
            raise jaxpar.InputError(f"There is no path in line {number} of {file}. Give one, or remove the line.")
        lines.append(Line(cells, number, file))
    return lines


def numbered_lines(file: Path) -> dict[int, str]:
    """By number, the lines that hold something: not a spreadsheet's empty rows, its `sep=` line, or comments."""
    lines = enumerate(read_text(file).split("\n"), 1)
    return {n: text for n, text in lines if not re.match(rf'[\s"{_MARKS}]*$|\s*#(\s|$)|"?sep=."?\s*$', text)}


def unquoted(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] in _QUOTES and cell[-1] in _QUOTES else cell


def _mark(texts: list[str]) -> str | None:
    """The separator that most lines have; in only a few, it is part of a name."""
    for mark in _MARKS:
        if 2 * sum(mark in text.rstrip() for text in texts) > len(texts):
            return mark
    return None


def _cut(text: str, mark: str) -> list[str]:
    try:  # Line by line, so that a quote which is never closed can't swallow the later ones.
        return next(csv.reader([text], delimiter=mark, skipinitialspace=True, strict=True))
    except csv.Error:
        return text.split(mark)


def _column_order(cells: list[str], columns: Sequence[Collection[str]]) -> list[int | None] | None:
    """Where each column stands, if `cells` are a header."""
    names = [unquoted(cell).lower().lstrip("# ") for cell in cells]
    names = [re.sub(r"(?<=\w)[ _-]?(path|file|filename|name)$", "", name) for name in names]
    order = [next((place for place, name in enumerate(names) if name in known), None) for known in columns]
    return None if order[0] is None or any(re.search(r"[./\\]|^\d+$", name) for name in names) else order


def _unless_unclear(
    order: list[int | None], header: list[str], columns: Sequence[Collection[str]], *, is_title: bool, where: str
) -> list[int | None] | None:
    """Beside a lone known name, another may be that of the labels. With only spaces between them, it is a title."""
    others = [name for place, name in enumerate(map(unquoted, header)) if place != order[0]]
    others = [name for name in others if name.lower() not in ("", "id", "idx", "index")]
    if not others or any(place is not None for place in order[1:]):
        return order
    if is_title:
        return None
    wanted = next(iter(columns[-1]))
    raise jaxpar.InputError(
        f"The header in {where} has the unknown column {others[0]!r}, and none named {wanted}. "
        f"Rename it to {wanted}, or remove it."
    )
