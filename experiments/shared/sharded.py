"""Finds the splits among a data set's files. Each file is read, named as left out, or refused."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jaxpar
from experiments.shared.class_folders import SPLIT_NAMES

log = logging.getLogger("jaxpar.experiments")

SPLIT_WORDS = {**SPLIT_NAMES, "val": (*SPLIT_NAMES["val"], "dev")}
_NOTES = re.compile(r"readme|licen[cs]e|copying|notice|changelog|citation|requirements", re.IGNORECASE)
# What public sets keep beside their splits.
_BESIDE = re.compile(r"unsup|unlabel|sample_?submission|(labels|classes|vocab|merges)\.|.*\.json$", re.IGNORECASE)


def is_pattern(location: str) -> bool:
    """Whether only `shards` can tell which files are meant: a glob, a range, or an address in a bucket."""
    marks = re.search(r"^(s3|gs)://|\*|\{\d+\.\.\d+\}", location)
    return bool(marks) and not Path(location).expanduser().exists()


def shard_splits(location: str, suffixes: Collection[str], val: str | None = None) -> dict[str, Any]:
    """What to give `shards` for each split; nothing if `location` holds no file with one of `suffixes`.

    A glob or one file is the training split. `val` replaces the validation split.
    """
    root = Path(location).expanduser()
    splits: dict[str, Any] = {}
    if is_pattern(location) or (has_suffix(location.partition("?")[0], suffixes) and not root.is_dir()):
        splits = {"train": location}
    elif root.is_dir():
        splits = by_split(files_below(root, suffixes), root)
    return splits | {"val": val} if splits and val else splits


def has_suffix(name: str, suffixes: Collection[str]) -> bool:
    return re.sub(r"-\d+-of-\d+$", "", name.lower()).endswith(tuple(suffixes))


def files_below(root: Path, suffixes: Collection[str]) -> list[Path]:
    paths = (Path(folder, name) for folder, _, names in os.walk(root) for name in names if has_suffix(name, suffixes))
    return sorted(path for path in paths if not any(part[0] in "._" for part in path.relative_to(root).parts))


def by_split(files: Sequence[Path], root: Path) -> dict[str, list[Path]]:
    """A file's split is named in its path, as in `train-00001.parquet` or `val/0.tar`.

    If none is named the training split, those that name no split are.
    """
    notes = [file for file in files if _NOTES.fullmatch(file.stem)]
    named = {file: _split_of(file, root) for file in files if file not in notes}
    beside = {file for file, split in named.items() if not split and any(map(_BESIDE.match, _parts(file, root)))}
    has_training = any(split in ("train", None) for file, split in named.items() if file not in beside)
    left_out = {*notes, *(beside if has_training else ())}
    splits: dict[str | None, list[Path]] = {}
    for file in (file for file in named if file not in left_out):
        splits.setdefault(named[file], []).append(file)
    if None in splits and "train" in splits:
        raise jaxpar.InputError(
            f"{splits[None][0]} names no split, but {splits['train'][0].name} does. Put train, val or test into its "
            "name, or move it out of the folder."
        )
    report_unread(sorted(left_out), root)
    return {split or "train": found for split, found in splits.items()}


def report_unread(files: Sequence[Path], root: object) -> None:
    if files:
        log.info("%d file(s) in %s are left out: %s.", len(files), root, ", ".join(file.name for file in files[:10]))


def _parts(file: Path, root: Path) -> tuple[str, ...]:
    return file.relative_to(root).parts


def _split_of(file: Path, root: Path) -> str | None:
    """A name with several splits, such as `train_test_split`, leaves the choice to the rest of the path."""
    words = (set(re.split(r"[^a-z]+", part.lower())) for part in _parts(file, root))
    parts = [{split for split, names in SPLIT_WORDS.items() if each.intersection(names)} for each in words]
    splits = set().union(*(part for part in parts if len(part) == 1)) or set().union(*parts)
    if len(splits) > 1:
        raise jaxpar.InputError(
            f"The path of {file} names the splits {' and '.join(sorted(splits))}. Rename it, so that it names one."
        )
    return splits.pop() if splits else None
