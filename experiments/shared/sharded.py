"""Finds the splits of a data set that `jaxpar.data.shards` reads in place."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from experiments.shared.class_folders import SPLIT_NAMES

SPLIT_WORDS = {**SPLIT_NAMES, "val": (*SPLIT_NAMES["val"], "dev")}


def is_pattern(location: str) -> bool:
    """Whether only `shards` can tell which files are meant: a glob, a range, or an address in a bucket."""
    marks = re.search(r"^(s3|gs)://|\*|\{\d+\.\.\d+\}", location)
    return bool(marks) and not Path(location).expanduser().exists()


def shard_splits(location: str, suffixes: Collection[str], val: str | None = None) -> dict[str, Any]:
    """What to give `shards` for each split; nothing if `location` holds no file with one of `suffixes`.

    In a local folder, a file's split is named in its path, as in `train-00001.parquet` or `val/0.tar`. Everything
    else counts as the training split. `val` replaces the validation split.
    """
    ending = re.compile(rf"({'|'.join(map(re.escape, suffixes))})(-\d+-of-\d+)?$", re.IGNORECASE)
    root = Path(location).expanduser()
    splits: dict[str, Any] = {}
    if is_pattern(location) or (ending.search(location.partition("?")[0]) and not root.is_dir()):
        splits["train"] = location
    elif root.is_dir():
        paths = (Path(folder, name) for folder, _, names in os.walk(root) for name in names if ending.search(name))
        files = sorted(path for path in paths if not any(part[0] in "._" for part in path.relative_to(root).parts))
        for file in files:
            words = set(re.split(r"[^a-z]+", str(file.relative_to(root)).lower()))
            split = next((split for split, names in SPLIT_WORDS.items() if words.intersection(names)), "train")
            splits.setdefault(split, []).append(file)
    return splits | {"val": val} if splits and val else splits
