"""From the labels that a file spells out to class numbers."""

import logging
import re
import reprlib
import unicodedata
from collections.abc import Collection, Mapping, Sequence

import jaxpar

log = logging.getLogger("jaxpar.experiments")

_FEW_CLASSES = 20


def spelling(label: object) -> str:
    """One spelling for a label, however it was saved: `1`, `1.0` and `"01"` are one class, like `TRUE` and true."""
    text = unicodedata.normalize("NFC", str(label).strip())
    if whole := re.fullmatch(r"([+-]?[0-9]{1,18})(\.0*|,00?)?", unicodedata.normalize("NFKC", text)):
        return str(int(whole[1]))
    if (
        re.fullmatch(r"[+-]?[0-9](\.[0-9]+[eE]\+?|[eE]\+)0?[0-9]", text) and float(text).is_integer()
    ):  # As NumPy saves them.
        return str(int(float(text)))
    return text.lower() if text.lower() in ("true", "false") else text


def is_number(label: str) -> bool:
    return re.fullmatch(r"[+-]?[0-9]+(\.[0-9]*)?", label) is not None


def in_order(labels: Collection[str]) -> list[str]:
    """Numbers by value, words by their letters."""
    return sorted(labels, key=float) if all(map(is_number, labels)) else sorted(labels)


def class_of(label: str, classes: Sequence[str], *, numbered: bool) -> int | None:
    """The class with that name, in any letter case if only one fits.

    Args:
        numbered: Whether a class's number stands for it too, as with a pretrained head.
    """
    if label in classes:
        return classes.index(label)
    alike = [number for number, name in enumerate(classes) if spelling(name).casefold() == label.casefold()]
    if len(alike) == 1:
        return alike[0]
    if numbered and not any(map(is_number, classes)) and label in map(str, range(len(classes))):
        return int(label)
    return None


def listed(classes: Sequence[str]) -> str:
    return ", ".join(map(reprlib.repr, classes[:10])) + (f" and {len(classes) - 10} more" if len(classes) > 10 else "")


def check_training_labels(first_lines: Mapping[str, int], counts: Sequence[int], file: object, is_text: bool) -> None:
    """Refuses labels that can't be classes, and warns of those that look like slips."""
    labels, examples = list(first_lines), sum(counts)
    if len(labels) < 2:
        raise jaxpar.InputError(f"Every example in {file} has the label {listed(labels)}. Training needs two classes.")
    if len(labels) > max(examples / 2, _FEW_CLASSES):
        raise jaxpar.InputError(
            f"{file} has {len(labels)} different labels in {examples} examples ({listed(labels)}), which can't be "
            "classes. Give the right column as --label-column."
        )
    if is_text and counts[0] == 1 and len(labels) > 2 and not is_number(labels[0]):
        raise jaxpar.InputError(
            f"Only the first row, line {first_lines[labels[0]]} of {file}, has the label {labels[0]!r}. If it holds "
            "units, remove it. If that line is a header, give its names as --text-column and --label-column. If it "
            "is an example, put one of a larger class first."
        )
    spellings: dict[str, str] = {}
    for label in labels:
        if (first := spellings.setdefault(label.casefold(), label)) != label:
            raise jaxpar.InputError(
                f"The labels {listed([first, label])} in {file} differ only in letter case (see line "
                f"{first_lines[label]}). Spell them alike if they are one class, and else give one another name."
            )
    if lone := [label for label, count in zip(labels, counts, strict=True) if count == 1]:
        log.warning(
            "In %s, only one example has the label %s (see line %d). Is it a typing mistake, or a row of totals?",
            file,
            listed(lone),
            first_lines[lone[0]],
        )
