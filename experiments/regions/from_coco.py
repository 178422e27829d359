"""`python -m experiments.regions.from_coco COCO DIR`: COCO's object boxes in the JSON Lines layout.

Each class is a region, whose box is that of its largest object. COCO has no sentence for a box, so the sentences are
synthetic: made from the labels, for the objects that fill at least a fiftieth of their photo.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import tyro

import jaxpar
from experiments.regions.data.splits import NAMES_FILE
from experiments.shared.folders import make_empty_folder
from experiments.shared.text_files import read_text

DESCRIBED_FROM = 0.02
_PLACES = (
    ("top left", "top", "top right"),
    ("left", "centre", "right"),
    ("bottom left", "bottom", "bottom right"),
)


def convert(root: Path, folder: Path) -> None:
    """One table for each of `root/annotations/instances_{train,val}*.json`. The photos stay where they are."""
    tables: dict[str, list[str]] = {}
    names: dict[str, None] = {}
    for split in ("train", "val"):
        for file in sorted(root.glob(f"annotations/instances_{split}*.json"))[-1:]:
            try:
                coco = json.loads(read_text(file))
                classes = {entry["id"]: entry["name"] for entry in coco["categories"]}
                tables[split] = _lines(coco, classes, root.resolve() / file.stem.removeprefix("instances_"))
            except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
                raise jaxpar.InputError(f"{file} is not in COCO's format ({error!r}).") from None
            names |= dict.fromkeys(classes.values())
    if not tables:
        raise jaxpar.InputError(f"{root} has no annotations/instances_train*.json or instances_val*.json.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / NAMES_FILE).write_text("\n".join(names) + "\n", encoding="utf-8")
    for split, lines in tables.items():
        (folder / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")


def _lines(coco: dict[str, Any], classes: dict[int, str], photos: Path) -> list[str]:
    boxes: dict[int, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for annotation in coco["annotations"]:
        if not annotation.get("iscrowd"):
            boxes[annotation["image_id"]][classes[annotation["category_id"]]].append(annotation["bbox"])
    lines = []
    for image in coco["images"]:
        regions = [_region(name, own, image["width"], image["height"]) for name, own in boxes[image["id"]].items()]
        lines.append(json.dumps({"image": str(photos / image["file_name"]), "synthetic": True, "regions": regions}))
    return [line + "\n" for line in lines]


def _region(name: str, boxes: list[list[float]], image_width: int, image_height: int) -> dict[str, Any]:
    left, top, width, height = max(boxes, key=lambda box: box[2] * box[3])
    region: dict[str, Any] = {"name": name, "box": [round(side, 2) for side in (left, top, left + width, top + height)]}
    if width * height >= DESCRIBED_FROM * image_width * image_height:
        row, column = (top + height / 2) / image_height, (left + width / 2) / image_width
        place = _PLACES[min(int(3 * row), 2)][min(int(3 * column), 2)]
        region["sentence"] = f"The {'largest ' * (len(boxes) > 1)}{name} is at the {place}."
    return region


def main(coco: str, folder: Path, /) -> None:
    """Converts COCO, as a folder, an archive or a URL, into a new or empty folder."""
    make_empty_folder(folder)
    try:
        convert(jaxpar.cluster.fetch(coco), folder)
    except jaxpar.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None


if __name__ == "__main__":
    tyro.cli(main)
