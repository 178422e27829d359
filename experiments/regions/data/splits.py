"""Finds the tables of each split, the regions' names and the image files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import jaxpar
from experiments.regions.data.records import CHEST_REGIONS, Record, read_records
from experiments.shared.class_lists import read_class_list
from experiments.shared.folders import below_top_folders, canonical, image_names, visible_entries
from experiments.shared.images import SUFFIXES
from experiments.shared.lists import locate
from experiments.shared.splits import by_name, only_one, report_splits
from experiments.shared.tables import JSON_SUFFIXES

NAMES_FILE = "regions.txt"
_SUFFIXES = (".csv", ".tsv", ".parquet", *JSON_SUFFIXES)


@dataclass(frozen=True)
class Split:
    """Records, the folder that their image paths start from, and the tables that they were read from."""

    records: list[Record]
    folder: Path
    encoding: str | None = None
    tables: Sequence[Path] = ()

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Record:
        return self.records[index]

    @property
    def names(self) -> list[str]:
        return [record.image for record in self.records]

    @cached_property
    def synthetic(self) -> bool:
        return any(record.synthetic for record in self.records)

    def path(self, index: int) -> Path:
        """The original's tables hold absolute paths of another machine. Those are found by their longest ending."""
        return locate(self.records[index].image, self.folder, or_by_name=True)

    def files(self) -> list[Path]:
        return [*self.tables, self.folder / NAMES_FILE, *map(self.path, range(len(self)))]


def split_readers(root: Path, encoding: str | None = None, *, or_images: bool = False) -> dict[str, "partial[Split]"]:
    """Finds "train", "val" and "test". A lone table, or with `or_images` a folder of images, is all "train"."""
    if root.is_file():
        if or_images and root.suffix.lower() in SUFFIXES:
            return {"train": partial(Split, [Record(root.name)], root.parent)}
        return {"train": partial(_read, [root], encoding)}
    if tables := _tables(below_top_folders(root, _tables)):
        report_splits(root, tables, are_lists=True)
        return {split: partial(_read, files, encoding) for split, files in tables.items()}
    if or_images and (names := image_names(root)):
        return {"train": partial(Split, [Record(name) for name in names], root)}
    raise jaxpar.InputError(
        f"{root} has no table named train, valid or test, as .csv, .jsonl or .parquet{', and no image' * or_images}."
    )


def region_names(train: Split) -> list[str]:
    """Those of `regions.txt`; else the 29 of the chest, if they fit; else the training data's, as they first occur."""
    listed = train.folder / NAMES_FILE
    keys = list({key: None for record in train.records for key in record.regions or ()})
    if listed.is_file():
        names = read_class_list(listed, set(map(str, keys)), train.encoding).values()
        return [canonical(" ".join(name.split())) for name in names]
    if not keys:
        raise jaxpar.InputError(f"No training image in {train.folder} has a region. There is nothing to learn.")
    if keys == list(range(len(CHEST_REGIONS))) or set(keys) <= set(CHEST_REGIONS):
        return list(CHEST_REGIONS)
    return [key if isinstance(key, str) else f"region {key + 1}" for key in keys]


def _tables(folder: Path) -> dict[str, list[Path]]:
    """A split may have numbered parts: the original scores `test.csv` and `test-2.csv` together."""
    tables = by_name(file for file in visible_entries(folder) if file.suffix.lower() in _SUFFIXES)
    found = {}
    for split, files in tables.items():
        parts: dict[int, list[Path]] = {}
        for file in files:
            if numbered := re.fullmatch(r"[a-z]+(?:[-_](\d+))?", file.stem.lower()):
                parts.setdefault(int(numbered[1] or -1), []).append(file)
        if parts:
            found[split] = [only_one(parts[number], split, "Keep one") for number in sorted(parts)]
    return found


def _read(files: Sequence[Path], encoding: str | None) -> Split:
    records = [record for file in files for record in read_records(file, encoding)]
    if not records:
        raise jaxpar.InputError(f"{files[0]} has a header but no rows.")
    return Split(records, files[0].parent, encoding, files)
