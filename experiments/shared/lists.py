"""List files, which name one example on each line by its path: finding them, reading them and following the paths."""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import jaxpar
from experiments.shared.folders import below_top_folders, subfolders
from experiments.shared.settings import ListSettings
from experiments.shared.splits import SPLIT_NAMES, by_name, only_one, report_splits
from experiments.shared.tables import MARKS, SPACE, Row, cut, find_header, find_separator, fitted
from experiments.shared.text_files import read_lines, unquoted

_LIST_SUFFIXES = (".txt", ".list", ".lst", ".csv", ".tsv")
_ROW_NUMBERS = ("", "id", "idx", "index")
_MOST_FOLDERS_TO_SEARCH = 50  # Beyond that, they are the examples themselves.
_LINES_TO_TRY = 20
exists = os.path.exists  # `Path.exists` raises for a name that is too long.


def find_lists(data: Path, settings: ListSettings) -> tuple[Path, dict[str, Path]]:
    """Returns the data's root and each split's list: the one that a flag names, else one in the root or just below.

    If `data` is itself a list, it counts as the training split.
    """
    if data.is_file():
        root, found = data.absolute().parent, {"train": [data]} if data.suffix.lower() in _LIST_SUFFIXES else {}
    else:
        root = below_top_folders(data, lambda folder: _lists_in(folder) or len(subfolders(folder)) > 1)
        found = _lists_in(root) or next(filter(None, map(_lists_in, nearby_folders(root))), {})
    chosen = {}
    for split in SPLIT_NAMES:
        if given := getattr(settings, f"{split}_list"):
            places = [folder / Path(given).expanduser() for folder in (root, Path(), *nearby_folders(root))]
            chosen[split] = next(filter(Path.is_file, places), places[0])
        elif split in found:
            chosen[split] = only_one(found[split], split, f"Name one as --{split}-list")
    report_splits(root, chosen, are_lists=True)
    return root, chosen


def nearby_folders(root: Path) -> list[Path]:
    return folders if len(folders := subfolders(root)) <= _MOST_FOLDERS_TO_SEARCH else []


def _lists_in(folder: Path) -> dict[str, list[Path]]:
    names = sorted(os.listdir(folder))  # noqa: PTH208 - a folder may hold a million names
    return by_name(folder / name for name in names if name.lower().endswith(_LIST_SUFFIXES) and name[0] != ".")


def read_list(
    file: Path,
    columns: Sequence[Collection[str]],
    suffixes: Collection[str],
    encoding: str | None = None,
    split_plain: Callable[[str], list[str]] = str.split,
) -> list[Row]:
    """Returns a list's rows, without `#` comments. Under a header, their cells are in the order of `columns`.

    Args:
        columns: For each column, the names that a header may give it. The first column must be there.
        suffixes: The endings of the listed files. Spaces and commas before one of them belong to the path.
        split_plain: Cuts a line that has only spaces, and none of `suffixes`.
    """
    ending = re.compile(rf"(?:{'|'.join(map(re.escape, suffixes))})[\"'\u201d]?(?=[\s;,|]|$)", re.IGNORECASE)
    lines = read_lines(file, encoding)
    names, start, mark = find_header(file, lines, lambda x: len({*_column_order(x, columns)} - {None}), spaces=True)
    order = _column_order(names, columns) if len(names) > 1 else []
    others = [name for place, name in enumerate(names) if place not in order and name.lower() not in _ROW_NUMBERS]
    if order and others and set(order[1:]) == {None}:  # The unknown column may well hold the labels.
        wanted = next(iter(columns[-1]))
        raise jaxpar.InputError(
            f"The header in line {start} of {file} has the unknown column {others[0]!r}, and none named {wanted}. "
            f"Rename it to {wanted}, or remove it. If the line is a title, start it with '# '."
        )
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
    """Returns the place of each of `columns` among `cells`, or nothing if those are no header."""
    names = [unquoted(cell).lower().lstrip("# ") for cell in cells]
    names = [re.sub(r"(?<=\w)[ _-]?(path|file|filename|name)$", "", name) for name in names]
    order = [next((place for place, name in enumerate(names) if name in known), None) for known in columns]
    return [] if order[0] is None or any(re.search(r"[./\\]|^\d+$", name) for name in names) else order


def choose_base(lines: Sequence[Row], bases: Iterable[Path]) -> Path:
    """Returns the folder that a list's paths start from: the first of `bases` that holds most of a sample of them."""
    sample = lines[:: max(len(lines) // _LINES_TO_TRY, 1)]
    return max(dict.fromkeys(bases), key=lambda base: sum(exists(locate(line.cells[0], base)) for line in sample))


def locate(listed: str, base: Path, *, or_by_name: bool = False) -> Path:
    """Returns the file that a listed path means, or `base / listed` if there is none.

    A path from another machine, like `/SegNet/CamVid/train/a.png`, loses leading folders until it is found.
    Unless `or_by_name`, the last one stays, since it may be all that tells an image from its mask.
    """
    listed = listed.replace("\\", "/")
    parts, tails = listed.split("/"), [listed]
    if re.match(r"/|[a-zA-Z]:/", listed):
        tails += ["/".join(parts[start:]) for start in range(1, max(len(parts) - 1 + or_by_name, 2))]
    elif len(parts) > 1 and parts[0] == base.name:
        tails.append("/".join(parts[1:]))
    for tail in tails:
        for spelling in dict.fromkeys([tail, *(unicodedata.normalize(form, tail) for form in ("NFC", "NFD"))]):
            if exists(base / spelling):
                return base / spelling
    return base / listed


def require_present(paths: Iterable[tuple[Path, Row]], limit: int) -> None:
    """Reports missing files at the start, unless the skip limit covers their lines."""
    missing = {str(line): path for path, line in paths if not exists(path)}
    if len(missing) > limit:
        line, path = next(iter(missing.items()))
        others = f" {len(missing) - 1} more lines name missing files." if len(missing) > 1 else ""
        raise jaxpar.InputError(
            f"In {line}, {path} doesn't exist.{others} "
            "Correct the list or --data, start a title or a note with '# ', or give --skip-unreadable N."
        )


def relative_names(paths: Sequence[Path], root: Path) -> list[str]:
    """Names each path from `root`, or from the nearest folder above it that holds them all, so never with `..`."""
    full = [os.path.abspath(path) for path in (root, *paths)]  # noqa: PTH100 - `resolve` would follow links
    top = os.path.commonpath(full).rstrip(os.sep)
    return [path[len(top) + 1 :].replace(os.sep, "/") or root.absolute().name for path in full[1:]]
