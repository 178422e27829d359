"""Files that name a data set's classes, one on each line."""

import re
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

import jaxpar
from experiments.shared.class_folders import canonical, visible_entries
from experiments.shared.text_files import read_lines, unquoted, warn_once

_NUMBER = r'"?(?P<label>\d+)(?:\.0*)?"?'
_NUMBERED = (
    re.compile(rf'\s*{_NUMBER} *(?P<mark>[\t,;]) *(?P<name>"[^"]+"|[^\s,;"](?:(?!(?P=mark)).)*)(?:(?P=mark).*)?\s*'),
    re.compile(rf"\s*{_NUMBER}[\s,;:)]+(?P<name>[^\s,;].*?)[\s,;]*"),
    re.compile(rf"(?P<name>.+?)\s*[\t,;:]\s*{_NUMBER}[\s,;]*"),
)
_NUMBER_AFTER_SPACE = re.compile(rf"\s*(?P<name>.+?) +{_NUMBER}\s*")
_HEADING = re.compile(r"(((class|label|category)[ _]?)?names?|classes|labels|categories|.*:)[\s,;]*", re.IGNORECASE)
_HEADING_OR_CLASS = re.compile(r"label|class|category|id|0|x", re.IGNORECASE)  # The last two are pandas' and R's.
_COLOUR = re.compile(r"\s*(\d+[\s,;]+){3}\D")


def find_class_list(folders: Iterable[Path], names: Sequence[str]) -> Path | None:
    for folder in dict.fromkeys(folders):
        present = {entry.name.lower(): entry for entry in visible_entries(folder)}
        for name in names:
            if name in present and present[name].is_file():
                return present[name]
    return None


def read_class_list(file: Path, used: Set[str] = frozenset(), encoding: str | None = None) -> dict[int, str]:
    """Each class's name by its label, in the file's order.

    The lines are all `1 Archery` or `Archery,1`, perhaps under a header; all names, numbered from 0; or all labels.

    Args:
        used: The labels or names that the data has. They tell `road 7` from `Boeing 737`.
    """
    # labelme starts its list with the ignored label, -1.
    texts = {n: text for n, text in enumerate(read_lines(file, encoding), 1) if text.strip() not in ("", "__ignore__")}
    if not texts:
        raise jaxpar.InputError(f"{file} names no class. Put one on each line, or remove the file.")
    classes: dict[int, str] = {}
    seen = set()
    for number, (label, name) in _entries(texts, file, used).items():
        if label in classes or canonical(name) in seen:
            raise jaxpar.InputError(f"The class in line {number} of {file} repeats an earlier label or name.")
        classes[label] = name
        seen.add(canonical(name))
    return classes


def plain_label(cell: str) -> str:
    """One spelling for `1`, `01` and `1.0`, and for an accent."""
    whole = re.fullmatch(r"\+?(\d+)([.,]0*)?([eE]\+00)?", cell)
    return str(int(whole[1])) if whole else canonical(cell)


def _entries(texts: dict[int, str], file: Path, used: Set[str]) -> dict[int, tuple[int, str]]:
    """The label and the name, by line number."""
    if all(map(_COLOUR.match, texts.values())):
        raise jaxpar.InputError(
            f"The class in line {min(texts)} of {file} starts with a colour. Give its label instead."
        )
    # The row numbers of pandas or R, before the labels.
    if counted := re.match(r'(?:"")?([,;\t])[^\d,;\t][^,;\t]*\1[^,;\t]|(?:"")?,[^,]+,[^,]', texts[min(texts)]):
        texts = {number: text.partition(counted[1] or ",")[2] for number, text in texts.items()}
    if len(texts) > 1 and _HEADING.fullmatch(unquoted(texts[min(texts)])):
        texts = dict(list(texts.items())[1:])
    names = {number: unquoted(text.rstrip(" \t,;")) for number, text in texts.items()}
    whole = {number: (place, name) for place, (number, name) in enumerate(names.items())}

    def fit(entries: dict[int, tuple[int, str]]) -> int:
        return len(used & {canonical(str(part)) for entry in entries.values() for part in entry})

    for pattern in (*_NUMBERED, _NUMBER_AFTER_SPACE):
        matches = {number: pattern.fullmatch(text) for number, text in texts.items()}
        found = {number: (int(match["label"]), unquoted(match["name"])) for number, match in matches.items() if match}
        if 2 * len(found) <= len(texts):
            continue
        # With only a space beside it, a number may be part of the name, as in `Boeing 737`, `class 1` or `10 m dive`.
        if pattern is _NUMBER_AFTER_SPACE:
            labels, stems = zip(*found.values(), strict=True)
            counts_up = min(labels) <= 1 and sorted(labels)[-2:][0] < len(labels)  # But for one, such as 255.
            if len(set(stems)) < len(texts) or fit(found) + counts_up <= fit(whole):
                continue
        elif fit(found) < fit(whole) == len(used) and all(re.match(r"\d+ +\w", name) for name in names.values()):
            continue
        for number in texts:
            if number not in found and number > min(found):
                raise jaxpar.InputError(f"Unlike the others, line {number} of {file} lacks a number or a name.")
        return found
    if all(plain_label(name).isdecimal() for name in names.values()):
        return {number: (int(plain_label(name)), plain_label(name)) for number, name in names.items()}
    first, *others = names.values()
    if _HEADING_OR_CLASS.fullmatch(first) and not {"1", "y", "Y"} & set(others if len(first) == 1 else ()):
        warn_once("Taking %r in line %d of %s for a class. If it is a header, remove it.", first, min(texts), file)
    return whole
