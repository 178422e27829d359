"""List files: one example per line, as a path and further cells. Even between spaces, a path may hold some."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import jaxpar
from experiments.shared.delimited import MARKS, SPACE, Delimited, Row
from experiments.shared.text_files import read_lines, unquoted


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
    sheet = Delimited(
        file,
        read_lines(file, encoding),
        lambda cells: 2 * sum(place is not None for place in _column_order(cells, columns)),
        spaces=True,
        telling=lambda line: "path" + ending.split(line, 1)[-1].rstrip(),
    )
    order = _order_under_header(sheet, columns)
    is_numbered = (sheet.names or ["none"])[0] == ""  # By pandas or R.
    rows = []
    for row in sheet.rows():
        cells, text = row.cells, sheet.lines[row.line - 1].strip(" \t;,")
        if (sheet.separator == SPACE or len(cells) == 1) and not ((order or is_numbered) and len(cells) == sheet.width):
            if "\t" in text:
                cells = text.split("\t")
            elif ending.search(text):
                cells = ending.sub("\\g<0>\n", text).split("\n")
            elif sheet.separator == SPACE:
                cells = split_plain(text)
        cells = [unquoted(cell) for cell in cells]
        if order:
            cells = [cells[place] if place is not None and place < len(cells) else "" for place in order]
        else:
            cells = [cell for cell in cells[is_numbered:] if cell]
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


def _order_under_header(sheet: Delimited, columns: Sequence[Collection[str]]) -> list[int | None]:
    """Beside a lone known name, another may be that of the labels. With only spaces between them, it is a title."""
    names = sheet.names or []
    order = _column_order(names, columns)
    if not order or any(place is not None for place in order[1:]):
        return order
    others = [name for place, name in enumerate(names) if place != order[0]]
    if not (others := [name for name in others if name.lower() not in ("", "id", "idx", "index")]):
        return order
    if not set(MARKS).intersection(sheet.lines[sheet.start - 1].rstrip()):
        return []
    wanted = next(iter(columns[-1]))
    raise jaxpar.InputError(
        f"The header in {sheet.header} has the unknown column {others[0]!r}, and none named {wanted}. "
        f"Rename it to {wanted}, or remove it."
    )
