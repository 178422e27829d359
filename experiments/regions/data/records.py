"""One image's labels, from a row of either layout: the original's CSV, or JSON Lines."""

import ast
import difflib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jaxpar
from experiments.shared.folders import canonical
from experiments.shared.tables import Row, read_table

_SIDE = ("lung", "upper lung zone", "mid lung zone", "lower lung zone", "hilar structures", "apical zone")
CHEST_REGIONS = (
    *(f"{side} {part}" for side in ("right", "left") for part in (*_SIDE, "costophrenic angle", "hemidiaphragm")),
    *("trachea", "spine", "right clavicle", "left clavicle", "aortic arch", "mediastinum", "upper mediastinum"),
    *("svc", "cardiac silhouette", "cavoatrial junction", "right atrium", "carina", "abdomen"),
)
_LISTS = ("bbox_coordinates", "bbox_labels", "bbox_phrases", "bbox_phrase_exists", "bbox_is_abnormal")
_COLUMNS = {
    "image": ("image", "mimic_image_file_path"),
    "report": ("report", "reference_report"),
    **{name: (name,) for name in ("regions", "synthetic", *_LISTS)},
}
_REGION_KEYS = ("name", "box", "sentence", "abnormal")
_OTHER_WORDS_FOR_SENTENCE = ("phrase", "text", "caption")

Box = tuple[float, float, float, float]


@dataclass(frozen=True, slots=True)
class Region:
    box: Box | None = None
    sentence: str = ""
    abnormal: bool = False


@dataclass(frozen=True, slots=True)
class Record:
    """An image and its labels.

    Attributes:
        image: The path as the table has it.
        regions: By name or, in the original's layout, by place from 0. None if the table has no labels.
        origin: The file and line, for messages.
    """

    image: str
    regions: dict[Any, Region] | None = None
    report: str | None = None
    synthetic: bool = False
    origin: str = field(default="", compare=False)

    def in_order(self, names: Sequence[str]) -> list[Region]:
        """One entry for each of the model's regions, whatever the image has."""
        regions = self.regions or {}
        if 0 in regions:
            if len(regions) != len(names):
                raise jaxpar.InputError(
                    f"There are {len(regions)} bbox_phrases in {self.origin}, but the model has {len(names)} regions. "
                    "Give each region an entry, with '' for no phrase."
                )
            return list(regions.values())
        if unknown := regions.keys() - set(names):
            raise jaxpar.InputError(
                f"The region {min(unknown)!r} in {self.origin} is not one of the model's {len(names)}. "
                "Correct its name, or train with it in regions.txt."
            )
        return [regions.get(name, Region()) for name in names]


def read_records(file: Path, encoding: str | None = None) -> Iterator[Record]:
    table = read_table(file, [name for names in _COLUMNS.values() for name in names], encoding)
    places = {key: place for key, names in _COLUMNS.items() if (place := table.find(*names)) is not None}
    if "image" not in places:
        raise jaxpar.InputError(
            f"{file} has no column or key named image or mimic_image_file_path. A CSV file needs its header line."
        )
    missing = [name for name in _LISTS if name not in places]
    if 0 < len(missing) < len(_LISTS):
        raise jaxpar.InputError(f"{file} lacks the column {missing[0]}. The original's layout has {', '.join(_LISTS)}.")
    for row in table.rows():
        cells = {key: row.cells[place] for key, place in places.items()}
        if not isinstance(cells["image"], str) or not cells["image"].strip():
            raise jaxpar.InputError(f"There is no image path in {row}.")
        regions = None
        if "regions" in cells:
            regions = _by_name(cells["regions"], row)
        elif not missing:
            regions = _by_place({name: _list(cells[name], name, row) for name in _LISTS}, row)
        yield Record(
            cells["image"].strip(),
            regions,
            _text(cells.get("report"), "report", row) or None,
            _flag(cells.get("synthetic"), "synthetic", row),
            str(row),
        )


def _by_name(entries: Any, row: Row) -> dict[Any, Region] | None:
    if entries is None:
        return None
    regions: dict[Any, Region] = {}
    for entry in _list(entries, "regions", row):
        fields = {str(key).strip().lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}
        name = canonical(_text(fields.get("name"), "A region's name", row))
        if not name:
            raise _fault("A region", entry, row, "an object with a name")
        for key in fields.keys() - set(_REGION_KEYS):
            # Other keys are left alone, but one that stands in for a label would silently lose it.
            meant = (
                ["sentence"] if key in _OTHER_WORDS_FOR_SENTENCE else difflib.get_close_matches(key, _REGION_KEYS, 1)
            )
            if meant and meant[0] not in fields:
                raise jaxpar.InputError(f"A region in {row} has the key {key!r}. Rename it to {meant[0]!r}.")
        if "box" not in fields and (unknown := fields.keys() - set(_REGION_KEYS)):
            raise jaxpar.InputError(
                f"A region in {row} has the key {min(unknown)!r} but no 'box'. Rename the key that holds its corners, "
                'or give "box": null.'
            )
        if name in regions:
            raise jaxpar.InputError(f"The region {name!r} is twice in {row}. An image has each region at most once.")
        regions[name] = Region(
            None if fields.get("box") is None else _box(fields["box"], row),
            _text(fields.get("sentence"), "A sentence", row),
            _flag(fields.get("abnormal"), "abnormal", row),
        )
    return regions


def _by_place(lists: dict[str, list[Any]], row: Row) -> dict[Any, Region]:
    coordinates, labels, phrases, exists, abnormal = lists.values()
    for first, second in (_LISTS[:2], _LISTS[2:4], _LISTS[2::2]):
        if len(lists[first]) != len(lists[second]):
            raise jaxpar.InputError(
                f"{first} has {len(lists[first])} entries in {row}, but {second} has {len(lists[second])}. "
                "They must be equally long."
            )
    if any(label not in range(1, len(phrases) + 1) for label in labels) or len(set(labels)) < len(labels):
        raise _fault("bbox_labels", labels, row, f"distinct numbers from 1 to {len(phrases)}")
    boxes = {label - 1: _box(box, row) for label, box in zip(labels, coordinates, strict=True)}
    return {
        place: Region(
            boxes.get(place),
            _text(phrases[place], "A phrase", row) if _flag(exists[place], "bbox_phrase_exists", row) else "",
            _flag(abnormal[place], "bbox_is_abnormal", row),
        )
        for place in range(len(phrases))
    }


def _list(value: Any, what: str, row: Row) -> list[Any]:
    """The original writes Python literals. JSON is tried first, as it is many times quicker where it fits."""
    for parse in (json.loads, ast.literal_eval):
        if isinstance(value, str):
            try:
                value = parse(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if not isinstance(value, list | tuple):
        raise _fault(what, value, row, "a list in square brackets")
    return list(value)


def _box(value: Any, row: Row) -> Box:
    try:
        left, top, right, bottom = map(float, value if isinstance(value, list | tuple) else ())
        if math.isfinite(left + top + right + bottom) and left <= right and top <= bottom:
            return left, top, right, bottom
    except (ValueError, TypeError, OverflowError):
        pass
    raise _fault("A box", value, row, "two corners, [x1, y1, x2, y2], with x1 <= x2 and y1 <= y2")


def _text(value: Any, what: str, row: Row) -> str:
    if value is not None and not isinstance(value, str):
        raise _fault(what, value, row, "text")
    # JSON can spell half a surrogate pair, which no tokenizer or file accepts.
    return " ".join((value or "").encode(errors="replace").decode().split())


def _flag(value: Any, what: str, row: Row) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "1", "1.0", "false", "0", "0.0", "none", ""):
        raise _fault(what, value, row, "true or false")
    return word in ("true", "1", "1.0")


def _fault(what: str, value: Any, row: Row, expected: str) -> jaxpar.InputError:
    return jaxpar.InputError(f"{what} in {row} is {value!r:.80}, but must be {expected}.")
