"""What a pretrained classifier's outputs mean."""

import json
import re
from collections import Counter
from pathlib import Path

import jaxpar
from experiments.shared.text_files import read_text

INDEX_NAME = "imagenet_class_index.json"
_FILLING = ' \t\xa0,;:|"'  # What spreadsheets and people put around cells.


def find_index(data: Path) -> Path | None:
    return next(filter(Path.is_file, (data / INDEX_NAME, data.absolute().parent / INDEX_NAME)), None)


def read_index(file: Path, outputs: int, encoding: str | None = None) -> tuple[list[str], list[str]]:
    """The folder name and the readable name of each output.

    The file is JSON like `{"0": ["n01440764", "tench"], ...}`, or has a line per output: a folder name, or a WordNet
    id followed by words.
    """
    text = read_text(file, encoding)
    if text.lstrip().startswith(("{", "[")):
        try:
            stored = json.loads(text)
            entries = stored if isinstance(stored, list) else [stored[str(output)] for output in range(len(stored))]
            rows = [[entry] if isinstance(entry, str) else [str(entry[0]), str(entry[-1])] for entry in entries]
        except (ValueError, LookupError, TypeError):
            raise jaxpar.InputError(f'{file} is no class index like {{"0": ["n01440764", "tench"], ...}}.') from None
    else:
        lines = [line for line in map(str.strip, text.split("\n")) if line.strip(_FILLING)]
        # With WordNet ids, any other line is a title or a header. The count below catches a damaged one.
        synsets = filter(None, (re.fullmatch(rf"\"?(n\d{{8}})(?:[{_FILLING}](.*))?", line) for line in lines))
        rows = [[row[1], (row[2] or "").strip(_FILLING) or row[1]] for row in synsets] or [[line] for line in lines]
    if len(rows) != outputs:
        raise jaxpar.InputError(
            f"{file} names {len(rows)} classes, but the weights have {outputs} outputs. Give plain JSON, or one line "
            "for each output that starts with its folder's name."
        )
    ((commonest, count),) = Counter(row[0] for row in rows).most_common(1)
    if count > 1:
        raise jaxpar.InputError(f"{file} names the folder {commonest!r} more than once. Each output needs its own.")
    return [row[0] for row in rows], [row[-1] for row in rows]
