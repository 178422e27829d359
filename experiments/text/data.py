"""The files of a data set, their examples, and batches of them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxpar
from experiments.shared.config import holds_results
from experiments.shared.folders import subfolders, visible_entries
from experiments.shared.settings import flag
from experiments.shared.splits import (
    SPLIT_NAMES,
    by_path,
    files_below,
    has_suffix,
    is_pattern,
    only_one,
    report_splits,
    shard_splits,
)
from experiments.shared.tables import TABLE_SUFFIXES
from experiments.text import labels
from experiments.text.cache import Tokenised
from experiments.text.settings import TextSettings
from experiments.text.sharded import SHARD_SUFFIXES, Shards, TableFile

_ROW_MULTIPLE = 4  # Not the device count, on which a step's examples must not depend.


def find_tables(location: str, val: str | None) -> Mapping[str, TableFile]:
    """Finds each split's table or shards. A lone file counts as the training split."""
    root = Path(location) if is_pattern(location) else jaxpar.cluster.fetch(location)
    found: dict[str, Any]  # A path is a table, and a list or a text is for `shards`.
    if root.is_dir():
        found = find_files(root)
    else:
        found = shard_splits(location if is_pattern(location) else str(root), SHARD_SUFFIXES) or {"train": root}
    if val and all(isinstance(each, Path) for each in found.values()):
        raise jaxpar.InputError(f"--val-data is for shards, but {location} holds none. Put a dev file in its folder.")
    found |= {"val": val} if val else {}
    found = {split: found[split] for split in SPLIT_NAMES if split in found}
    report_splits(root, found)
    return {split: files if isinstance(files, Path) else Shards(files) for split, files in found.items()}


def find_files(root: Path) -> dict[str, Path | list[Path]]:
    """Finds a table in the folder itself, such as `dev.tsv`, or a list of shards at any depth, for each split."""
    tables = [entry for entry in visible_entries(root) if entry.suffix.lower() in TABLE_SUFFIXES and entry.is_file()]
    lines = files_below(root, (".jsonl",))
    are_numbered = len(set(map(_unnumbered, lines))) < len(lines)
    files = sorted({*tables, *files_below(root, SHARD_SUFFIXES), *(lines if are_numbered else ())})
    if not (splits := by_path(files, root)) and len(below := subfolders(root)) == 1:
        return find_files(below[0])
    if not splits:
        raise jaxpar.InputError(
            f"{root} has no table named train, dev or test (ending in {', '.join(TABLE_SUFFIXES)}). "
            "Rename the files, or give one of them as --data."
        )
    return {split: _table_of(split, splits[split], are_numbered) for split in SPLIT_NAMES if split in splits}


def _table_of(split: str, files: list[Path], lines_are_shards: bool) -> Path | list[Path]:
    tables = [file for file in files if not has_suffix(file.name, SHARD_SUFFIXES)]
    lines = [file for file in tables if file.suffix.lower() == ".jsonl"]
    if not tables or (lines_are_shards and lines == files and len(set(map(_unnumbered, lines))) == 1):
        return files
    fix = "Join them into one table, or move one out of the folder"
    chosen = only_one(files, split, fix)
    # Beside `train.tsv`, a longer name with another ending is its source, as in GLUE. With its own, it is more data.
    if split == "train" and (more := [file for file in files if file != chosen and file.suffix == chosen.suffix]):
        raise jaxpar.InputError(f"{chosen} and {more[0]} both look like the train split. {fix}.")
    return chosen if chosen in tables else [chosen]


def _unnumbered(file: Path) -> str:
    return re.sub(r"\d+", "", str(file))


class Example(NamedTuple):
    ids: np.ndarray
    first_length: int
    label: int


class Examples:
    """A tokenised file, with its labels as numbers of `classes`. With no classes, every label is 0."""

    def __init__(self, tokenised: Tokenised, classes: Sequence[str] | None = None, *, numbered: bool = False) -> None:
        self._tokenised = tokenised
        self._classes = [] if classes else [0]
        for label, line in tokenised.labels.items() if classes else ():
            number = labels.class_of(label, classes or (), numbered=numbered)
            if number is None:
                raise jaxpar.InputError(
                    f"The label {labels.listed([label])} in line {line} of {tokenised.file} is not one that the model "
                    f"was trained on: {labels.listed(classes or ())}. Correct it, or train with examples of it."
                )
            self._classes.append(number)

    def __len__(self) -> int:
        return len(self._tokenised)

    def __getitem__(self, index: int) -> Example:
        start, length, first_length, label = self._tokenised.rows[index].item()
        return Example(self._tokenised.ids[start : start + length], first_length, self._classes[label])

    def describe(self, index: int) -> str:
        return str(self._tokenised.file)


def batching(examples: Any, settings: TextSettings, *, training: bool) -> dict[str, Any]:
    """The `sampler` and the `collate` function for `fit`, `evaluate` or `predict`."""
    lengths = np.array([len(examples[index].ids) for index in range(len(examples))])
    if lengths.max() > settings.token_budget:
        raise jaxpar.InputError(
            f"An example has {lengths.max()} tokens, more than the --token-budget of {settings.token_budget} for a "
            "whole step. Raise that, or lower --max-length."
        )
    sampler = jaxpar.data.TokenBudgetSampler(
        lengths,
        max_tokens=settings.token_budget,
        max_rows=settings.batch_size,
        buckets=settings.buckets,
        row_multiple=_ROW_MULTIPLE,
        pool=settings.pool if training else None,
        shuffle=training,
    )

    def collate(batch: list[Example]) -> dict[str, np.ndarray]:
        lengths = np.array([len(example.ids) for example in batch], np.int32)
        ids = np.zeros((len(batch), sampler.padded_length(lengths.max())), np.int32)
        ids[np.arange(ids.shape[1]) < lengths[:, None]] = np.concatenate([example.ids for example in batch])
        return {
            "ids": ids,
            "length": lengths,
            "first_length": np.array([example.first_length for example in batch], np.int32),
            "label": np.array([example.label for example in batch], np.int32),
        }

    return {"sampler": sampler, "collate": collate}


def require_same_batches(settings: TextSettings) -> None:
    """A run finds its place by counting steps, so with other batches it would skip or repeat examples."""
    if settings.out is None or not holds_results(settings.out):
        return
    saved = jaxpar.read_config(settings.out)["metadata"]["settings"]
    for name in ("token_budget", "buckets", "pool", "max_length"):
        if saved[name] != getattr(settings, name):
            raise jaxpar.InputError(
                f"The run in {settings.out} has {flag(name)} {saved[name]}, and can't resume with "
                f"{getattr(settings, name)}. Give the same value, or another --out. --accumulate saves memory too."
            )
