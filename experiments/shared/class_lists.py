"""Files that name a data set's classes, one on each line."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import jaxpar
from experiments.shared.class_folders import canonical, visible_entries
from experiments.shared.list_files import numbered_lines, unquoted

_NUMBER = r'"?(?P<label>\d+)(?:\.0*)?"?'
_NUMBERED = (
    re.compile(rf'\s*{_NUMBER} *(?P<mark>[\t,;]) *(?P<name>"[^"]+"|[^\s,;"](?:(?!(?P=mark)).)*)(?:(?P=mark).*)?\s*'),
    re.compile(rf"\s*{_NUMBER}[\s,;:)]+(?P<name>[^\s,;].*?)[\s,;]*"),
    re.compile(rf"(?P<name>.+?)\s*[\t,;:]\s*{_NUMBER}[\s,;]*"),
)
_NUMBER_AFTER_SPACE = re.compile(rf"\s*(?P<name>.+?) +{_NUMBER}\s*")
_HEADING = re.compile(r"((class )?names?|classes|labels|categories|.*:)[\s,;]*", re.IGNORECASE)
_COLOUR = re.compile(r"\s*(\d+[\s,;]+){3}\D")


def find_class_list(folders: Iterable[Path], names: Sequence[str]) -> Path | None:
    for folder in dict.fromkeys(folders):
        present = {entry.name.lower(): entry for entry in visible_entries(folder)}
        for name in names:
            if name in present and present[name].is_file():
                return present[name]
    return None


def read_class_list(file: Path) -> dict[int, str]:
    """Each class's name by its label, in the file's order.

    The lines are all `1 Archery` or `Archery,1`, perhaps under a header; all names, numbered from 0; or all labels.
    """
    # labelme starts its list with the ignored label, -1.
    texts = {number: text for number, text in numbered_lines(file).items() if text.strip() != "__ignore__"}
    if not texts:
        raise jaxpar.InputError(f"{file} names no class. Put one on each line, or remove the file.")
    classes: dict[int, str] = {}
    seen = set()
    for number, (label, name) in _entries(texts, file).items():
        if label in classes or canonical(name) in seen:
            raise jaxpar.InputError(f"The class in line {number} of {file} repeats an earlier label or name.")
        classes[label] = name
        seen.add(canonical(name))
    return classes


def plain_label(cell: str) -> str:
    """One spelling for `1`, `01` and `1.0`, and for an accent."""
    whole = re.fullmatch(r"\+?(\d+)([.,]0*)?([eE]\+00)?", cell)
    return str(int(whole[1])) if whole else canonical(cell)


def _entries(texts: dict[int, str], file: Path) -> dict[int, tuple[int, str]]:
    """The label and the name, by line number."""
    if all(map(_COLOUR.match, texts.values())):
        raise jaxpar.InputError(
            f"The class in line {min(texts)} of {file} starts with a colour. Give its label instead."
        )
    if len(texts) > 1 and _HEADING.fullmatch(unquoted(texts[min(texts)])):
        texts = dict(list(texts.items())[1:])
    for pattern in (*_NUMBERED, _NUMBER_AFTER_SPACE):
        found = {number: match for number, text in texts.items() if (match := pattern.fullmatch(text))}
        # In `class 1`, `class 2`, the numbers are part of the names.
        if pattern is _NUMBER_AFTER_SPACE and len({match["name"] for match in found.values()}) < len(texts):
            continue
        if 2 * len(found) > len(texts):
            for number in texts:
                if number not in found and number > min(found):
                    raise jaxpar.InputError(f"Unlike the others, line {number} of {file} lacks a number or a name.")
            return {number: (int(match["label"]), unquoted(match["name"])) for number, match in found.items()}
    names = {number: unquoted(text.rstrip(" \t,;")) for number, text in texts.items()}
    if all(plain_label(name).isdecimal() for name in names.values()):
        return {number: (int(plain_label(name)), plain_label(name)) for number, name in names.items()}
    return {number: (place, name) for place, (number, name) in enumerate(names.items())}
