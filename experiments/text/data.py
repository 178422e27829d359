"""The files of a data set, their examples, and batches of them."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxpar
from experiments.shared.class_folders import subfolders, visible_entries
from experiments.shared.config import holds_results
from experiments.shared.settings import flag
from experiments.shared.sharded import SPLIT_WORDS, is_pattern
from experiments.shared.tables import TABLE_SUFFIXES
from experiments.text import labels
from experiments.text.cache import Tokenised
from experiments.text.settings import TextSettings
from experiments.text.sharded import TableFile, find_shards

log = logging.getLogger("jaxpar.experiments")

_ROW_MULTIPLE = 4  # Not the device count, on which a step's examples must not depend.


def find_tables(location: str, val: str | None) -> Mapping[str, TableFile]:
    """By split. A folder's own tables go before any shards beside them."""
    root = Path(location) if is_pattern(location) else jaxpar.cluster.fetch(location)
    has_tables = root.is_dir() and any(re.match(r"[^\d]+\.(tsv|csv|jsonl)$", entry.name) for entry in root.iterdir())
    if not has_tables and (shards := find_shards(location if is_pattern(location) else root, val)):
        return shards
    if val:
        raise jaxpar.InputError(f"--val-data is for shards, but {location} holds none. Put a dev file in its folder.")
    return find_files(root)


def find_files(root: Path) -> dict[str, Path]:
    """By split, the files named like `train.tsv` or `dev_matched.tsv`. A lone file counts as the training split."""
    if not root.is_dir():
        return {"train": root}
    tables = [entry for entry in visible_entries(root) if entry.suffix.lower() in TABLE_SUFFIXES and entry.is_file()]
    found: dict[str, Path] = {}
    for split, words in SPLIT_WORDS.items():
        named = [file for file in tables if set(re.split(r"[^a-z]+", file.stem.lower())).intersection(words)]
        if named := [file for file in named if file not in found.values()]:
            found[split] = min(named, key=lambda file: len(file.stem))
            if others := [file.name for file in named if file != found[split]]:
                log.warning("Only %s is read for %s, not %s.", found[split], split, ", ".join(others))
    tables = [file for file in tables if file.stem.lower() not in ("readme", "license")]
    if found or len(tables) == 1:
        return found or {"train": tables[0]}
    if not tables and len(below := subfolders(root)) == 1:
        return find_files(below[0])
    raise jaxpar.InputError(
        f"{root} has no table named train, dev or test (ending in {', '.join(TABLE_SUFFIXES)}). "
        "Rename the files, or give one of them as --data."
    )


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
