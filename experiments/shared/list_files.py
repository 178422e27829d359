"""List files: one example per line, as a path and further cells. Even between spaces, a path may hold some."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import jaxpar
from experiments.shared.delimited import MARKS, SPACE, Row, cut, find_header, find_separator, fitted
from experiments.shared.text_files import read_lines, unquoted

_ROW_NUMBERS = ("", "id", "idx", "index")


def read_list(
    file: Path,
    columns: Sequence[Collection[str]],
    suffixes: Collection[str],
    encoding: str | None = None,
    split_plain: Callable[[str], list[str]] = str.split,
) -> list[Row]:
    """The rows of a list, without `#` comments. Under a header, their cells are in the order of `columns`.

    Args:
        columns: For each column, the names that a header may give it. The first column must be there.
        suffixes: Of the listed files. Spaces and commas before one of them belong to the path.
        split_plain: Cuts a line that has only spaces, and none of `suffixes`.
    """
    ending = re.compile(rf"(?:{'|'.join(map(re.escape, suffixes))})[\"'\u201d]?(?=[\s;,|]|$)", re.IGNORECASE)
    lines = read_lines(file, encoding)
    names, start, mark = find_header(
        file, lines, lambda cells: len(set(_column_order(cells, columns)) - {None}), spaces=True
    )
    order = _order_under_header(Row(names, start, file), columns)
    if mark not in MARKS:  # A path may hold commas, so only what follows it tells the separator.
        tails = ["path" + ending.split(line, 1)[1] if ending.search(line) else line for line in lines]
        mark = find_separator(file, [""] * start + tails[start:]) or SPACE
    rows = []
    for row in cut(file, lines, mark, start):
        cells, text = row.cells, lines[row.line - 1].strip(" \t;,")
        if cells == names and order:  # Lists that were joined end to end repeat their header.
            continue
        if (mark == SPACE or len(cells) == 1) and not row.width == len(names) > 1:
            if "\t" in text:
                cells = text.split("\t")
            elif ending.search(text):
                cells = ending.sub("\\g<0>\n", text).split("\n")
            elif mark == SPACE:
                cells = split_plain(text)
        cells = [unquoted(cell) for cell in cells]
        if order:
            cells = fitted(row._replace(cells=cells + [""] * len(names)), len(names), mark).cells
            cells = ["" if place is None else cells[place] for place in order]
        else:
            cells = [cell for cell in cells[names[:1] == [""] :] if cell]  # Without the row names of pandas or R.
        if not any(cells[:1]):
            raise jaxpar.InputError(f"There is no path in {row}. Give one, or remove the line.")
        rows.append(row._replace(cells=cells))
    if not rows:
        raise jaxpar.InputError(f"{file} lists nothing.")
    return rows


def _column_order(cells: list[str], columns: Sequence[Collection[str]]) -> list[int | None]:
    """Where each column stands, if `cells` are a header."""
    names = [unquoted(cell).lower().lstrip("# ") for cell in cells]
    names = [re.sub(r"(?<=\w)[ _-]?(path|file|filename|name)$", "", name) for name in names]
    order = [next((place for place, name in enumerate(names) if name in known), None) for known in columns]
    return [] if order[0] is None or any(re.search(r"[./\\]|^\d+$", name) for name in names) else order


def _order_under_header(header: Row, columns: Sequence[Collection[str]]) -> list[int | None]:
    """Beside a lone known name, an unknown one may be that of the labels."""
    order = _column_order(header.cells, columns) if header.width > 1 else []
    others = [x for place, x in enumerate(header.cells) if place not in order and x.lower() not in _ROW_NUMBERS]
    if order and others and set(order[1:]) == {None}:
        wanted = next(iter(columns[-1]))
        raise jaxpar.InputError(
            f"The header in {header} has the unknown column {others[0]!r}, and none named {wanted}. "
            f"Rename it to {wanted}, or remove it. If the line is a title, start it with '# '."
        )
    return order
