"""Files that name a data set's classes, one on each line."""

import re
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

import jaxpar
from experiments.shared.folders import canonical, visible_entries
from experiments.shared.text_files import read_lines, unquoted

_LABEL = r'"?(?P<label>\d+)(?:\.0*)?"?'
_WITH_MARK = (
    re.compile(rf'{_LABEL} *(?P<mark>[\t,;|:)]) *(?P<name>"[^"]+"|[^\s,;"](?:(?!(?P=mark)).)*)(?:(?P=mark).*)?'),
    re.compile(rf"(?P<name>.+?)\s*[\t,;|:]\s*{_LABEL}"),
)
_WITH_SPACE = re.compile(rf"{_LABEL}\s+(?P<name>.+)"), re.compile(rf"(?P<name>.+?)\s+{_LABEL}")
_HEADING = re.compile(r"(class|label|category)[ _]?names?|names|classes|labels|categories|__ignore__|.*:", re.I)
# R heads unnamed columns with x or V1, and pandas with 0 and 1.
_HEADING_OR_CLASS = re.compile(r'((label|class|category|name|id)\b[\s,;|"]*)+|x|V1|0([\s,;|"]+1)?', re.IGNORECASE)
_ROW_NUMBERS = re.compile(r'(?:"")?([\t,;| ])(?:(?!\1).)+\1.+\n"?\d+"?\1')  # Before two columns, with no heading.


def find_class_list(folders: Iterable[Path], names: Sequence[str]) -> Path | None:
    """Returns the first file with one of `names`, in any letter case, in the first of `folders` that has one."""
    held = ({entry.name.lower(): entry for entry in visible_entries(folder)} for folder in dict.fromkeys(folders))
    return next((files[name] for files in held for name in names if name in files and files[name].is_file()), None)


def read_class_list(
    file: Path, used: Set[str] = frozenset(), encoding: str | None = None, known: Iterable[int] = ()
) -> dict[int, str]:
    """Returns each class's name by its label, in the file's order.

    The lines are all `1 Archery` or `Archery,1`, perhaps under a header; all names, numbered from 0; or all labels.
    The labels or names that are `used` in the data tell `road 7` from `Boeing 737`, and a heading from a class. So do
    the further labels that are `known` to exist.
    """
    texts = {number: text for number, text in enumerate(read_lines(file, encoding), 1) if text.strip()}
    if not texts:
        raise jaxpar.InputError(f"{file} names no class. Put one on each line, or remove the file.")
    classes: dict[int, str] = {}
    seen = set()
    for number, (label, name) in _entries(texts, file, used, {*used, *map(str, known)}).items():
        if label in classes or canonical(name) in seen:
            raise jaxpar.InputError(f"The class in line {number} of {file} repeats an earlier label or name.")
        classes[label] = name
        seen.add(canonical(name))
    return classes


def plain_label(cell: str) -> str:
    """Spells `1`, `01` and `1.0` alike, and likewise the two ways to write an accent."""
    whole = re.fullmatch(r"\+?(\d+)([.,]0*)?([eE]\+00)?", cell)
    return str(int(whole[1])) if whole else canonical(cell)


def _entries(texts: dict[int, str], file: Path, used: Set[str], known: Set[str]) -> dict[int, tuple[int, str]]:
    """Returns the label and the name of each class by the number of its line."""

    def refusal(number: int, fault: str) -> jaxpar.InputError:
        return jaxpar.InputError(
            f"{texts[number]!r} in line {number} of {file} {fault}. Remove any title or header, and write each class "
            "as its label, a comma and its name, like `0,Archery`. Or give bare names the heading `names`."
        )

    if counted := _ROW_NUMBERS.match("\n".join(texts.values())):
        texts = {number: text.partition(counted[1])[2] for number, text in texts.items()}
    texts = {number: text.strip().rstrip(" \t,;") for number, text in texts.items()}
    if has_heading := len(texts) > 1 and bool(counted or _HEADING.fullmatch(unquoted(texts[min(texts)]))):
        del texts[min(texts)]
    names = {number: unquoted(text) for number, text in texts.items()}
    first, used_whole = names[min(names)], used & set(map(plain_label, names.values()))

    for pattern in (*_WITH_MARK, *_WITH_SPACE):
        matches = {number: pattern.fullmatch(text) for number, text in texts.items()}
        found = {number: (int(match["label"]), unquoted(match["name"])) for number, match in matches.items() if match}
        by_spaces = pattern in _WITH_SPACE
        if 2 * len(found) <= len(texts) or (by_spaces and used_whole & {canonical(names[n]) for n in found}):
            continue
        rows = [re.split(r"\s+" if by_spaces else r"[\t,;|]", texts[number]) for number in found]
        if all(len(row) > 2 and sum(unquoted(cell).isdecimal() for cell in row) > 1 for row in rows):
            raise refusal(min(found), "has several numbers, such as a colour or the row's number")
        if by_spaces and not (are_labels := _are_labels(found.values(), len(texts), used)):
            if are_labels is None:
                raise refusal(min(found), "has a number that may be a label or part of a name")
            continue
        for number in sorted(texts.keys() - found.keys()):
            # Above the classes stands a header. If it has a third column, spaces don't tell where a name ends.
            if number > min(found) or (by_spaces and len(texts[number].split()) > 2):
                raise refusal(number, "lacks a number or a name, unlike the other lines")
        if min(texts) not in found or not _HEADING_OR_CLASS.fullmatch(first):
            return found
    # Data that is labelled by number has a 0 whatever the first line is, so it must use a second line too.
    is_class = plain_label(first) in used_whole and (len(used_whole) > 1 or not first.isdecimal())
    are_labels = all(plain_label(name).isdecimal() for name in names.values())
    # A heading of any wording would shift every number, and leave the last one unused.
    are_confirmed = are_labels or not used or {"0", str(len(names) - 1)} <= known
    if not (has_heading or is_class or (are_confirmed and not _HEADING_OR_CLASS.fullmatch(first))):
        raise refusal(min(names), "may be a header or a class")
    if are_labels:
        return {number: (int(plain_label(name)), plain_label(name)) for number, name in names.items()}
    return {number: (place, name) for place, (number, name) in enumerate(names.items())}


def _are_labels(entries: Iterable[tuple[int, str]], count: int, used: Set[str]) -> bool | None:
    """Beside a space, a number may be part of the name, as in `Boeing 737` or `class 1`. None if nothing tells."""
    labels, names = zip(*entries, strict=True)
    if min(labels) <= 1 and sorted(labels)[-2:][0] < len(labels):  # They count up, but for one such as 255.
        return len(set(names)) > 1
    fits = used <= {*map(str, labels), *map(canonical, names)}
    return None if fits == (used <= set(map(str, range(count)))) else fits
