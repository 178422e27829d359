"""Which files are of which split, and which split trains, validates and tests.

A file or a folder names its split with a word of `SPLIT_NAMES`. Nothing else decides one, and a reader ends by calling
`report_splits`, so that each file is either used or named. Checkpoints are never ranked on a test split.
"""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

import jaxpar
from experiments.shared.folders import has_images, report_unused, subfolders

_say_once = cache(logging.getLogger("jaxpar.experiments").info)

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
_SPLIT_OF = {word: split for split, words in SPLIT_NAMES.items() for word in words}
_NOTES = re.compile(r"readme|licen[cs]e|copying|notice|changelog|citation|requirements", re.IGNORECASE)
# What public sets keep beside their splits.
_BESIDE = re.compile(
    r"unsup|unlabel|eval(uation)?(?![a-z])|sample_?submission|(labels|classes|vocab|merges)\.|.*\.json$", re.IGNORECASE
)

T = TypeVar("T", bound=Any)


def splits_named(name: str) -> set[str]:
    """Returns the splits that a name such as `val_10.list`, `train-00001.parquet` or `testlist01.txt` has words for."""
    words = {re.sub(r"(list|set|data)$", "", word) for word in re.split(r"[^a-z]+", name.lower())}
    return {_SPLIT_OF[word] for word in words & _SPLIT_OF.keys()}


def by_name(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Sorts those of `paths` whose own name has exactly one split into that split."""
    named = [(path, splits_named(path.name)) for path in paths]
    return {split: found for split in SPLIT_NAMES if (found := [path for path, its in named if its == {split}])}


def only_one(paths: Sequence[Path], split: str, fix: str) -> Path:
    """Of several for a split, returns the one named just for it. UCF101's `trainlist01` and `dev_matched` count."""
    plain = [path for path in paths if re.sub(r"[_-]?list(01)?$|_matched$", "", path.stem.lower()) in _SPLIT_OF]
    if len(found := plain or paths) > 1:
        raise jaxpar.InputError(f"{found[0]} and {found[1]} both look like the {split} split. {fix}.")
    return found[0]


def split_folders(root: Path) -> dict[str, Path]:
    """Finds the splits' folders. Names like `seg_train` count only in a set, since a class may be a `bullet train`."""
    folders = subfolders(root)
    found = by_name(folder for folder in folders if folder.name.lower() in _SPLIT_OF)
    nested = by_name(x for x in folders if splits_named(x.name) and subfolders(x) and not has_images(x))
    found = nested | found if "train" in nested and len(nested | found) > 1 else found
    return {split: only_one(found[split], split, "Keep one") for split in SPLIT_NAMES if split in found}


def class_splits(root: Path) -> dict[str, Path]:
    """Finds the folder that holds each split's class folders. With no split folders, all of `root` is for training."""
    splits = split_folders(root)
    others = [folder for folder in subfolders(root) if folder not in splits.values()]
    # Among other folders of images, "train" is the vehicle, as in CIFAR-100.
    is_a_class = not any(map(subfolders, splits.values())) and any(map(has_images, others))
    return {"train": root} if is_a_class or not splits else splits


def is_pattern(location: str) -> bool:
    """Whether only `shards` can tell which files are meant: a glob, a range, or an address in a bucket."""
    return bool(re.search(r"^(s3|gs)://|\*|\{\d+\.\.\d+\}", location)) and not Path(location).expanduser().exists()


def shard_splits(location: str, suffixes: Collection[str], val: str | None = None) -> dict[str, Any]:
    """Finds what to give `shards` for each split. A glob or one file is for training, and `val` for validation."""
    root = Path(location).expanduser()
    splits: dict[str, Any] = by_path(files_below(root, suffixes), root) if root.is_dir() else {}
    if is_pattern(location) or (has_suffix(location.partition("?")[0], suffixes) and not root.is_dir()):
        splits = {"train": location}
    return splits | {"val": val} if splits and val else splits


def has_suffix(name: str, suffixes: Collection[str]) -> bool:
    return re.sub(r"-\d+-of-\d+$", "", name.lower()).endswith(tuple(suffixes))


def files_below(root: Path, suffixes: Collection[str]) -> list[Path]:
    """Follows links, unless they lead back up. `shards` can't see a table's log in a list, so that is refused here."""
    paths: list[Path] = []
    for name, folders, names in os.walk(root, followlinks=True):
        folder = Path(name)
        if {"_delta_log", ".hoodie"} & set(folders) or any(folder.glob("metadata/*.metadata.json")):
            raise jaxpar.InputError(
                f"{folder} is a Delta, Hudi or Iceberg table, which also keeps the files that were removed from it. "
                "Export its rows as Parquet."
            )
        real = folder.resolve()
        folders[:] = [x for x in folders if x[0] not in "._" and not real.is_relative_to((folder / x).resolve())]
        paths += [folder / x for x in names if x[0] not in "._" and has_suffix(x, suffixes)]
    return sorted(paths)


def by_path(files: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """Sorts files by the split in their path, as in `val/0.tar`. If none has `train`, those with no split are that."""
    splits: dict[str, list[Path]] = {}
    for file in files:
        if _NOTES.fullmatch(re.split(r"[._-]", file.name)[0] if file.suffix.lower() == ".txt" else file.stem):
            continue
        parts = file.relative_to(root).parts
        named = list(map(splits_named, parts))
        # A name with several splits, such as `train_test_split`, leaves the choice to the rest of the path.
        found = sorted(set().union(*(each for each in named if len(each) == 1)) or set().union(*named))
        if len(found) > 1:
            raise jaxpar.InputError(f"The path of {file} names the splits {' and '.join(found)}. Make it name one.")
        splits.setdefault(found[0] if found else "beside" if any(map(_BESIDE.match, parts)) else "", []).append(file)
    for split, own in splits.items():  # A file is read once, whatever links lead to it.
        splits[split] = sorted({file.resolve(): file for file in own}.values())
    beside, unnamed = splits.pop("beside", []), splits.pop("", [])
    if unnamed and "train" in splits:
        raise jaxpar.InputError(
            f"{unnamed[0]} names no split, but {splits['train'][0].name} does. Put train, val or test into its name, "
            "or move it out of the folder."
        )
    return {"train": unnamed or beside} | splits if unnamed or beside else splits


def report_splits(root: Path, splits: Mapping[str, Any], *, are_lists: bool = False) -> None:
    """Logs the path, the paths or the glob of each split, and names whatever else is in `root`.

    If the files `are_lists` of other files, call `report_unused` once those are known.
    """
    lists = {split: found if isinstance(found, list) else [found] for split, found in splits.items()}
    for split, found in lists.items():
        split = "data" if list(lists) == ["train"] else split  # `eval` and `predict` read all of it.
        shown = [str(each).partition("?")[0] if "://" in str(each) else str(each) for each in found[:3]]  # No secrets.
        _say_once(f"{split}: {', '.join(shown)}" + f" and {len(found) - 3} more files" * (len(found) > 3))
    if not are_lists:
        report_unused(root, (Path(each) for found in lists.values() for each in found))


def hold_out(count: int, fraction: float) -> tuple[list[int], list[int]]:
    """Divides rows into those to train on and those to validate on. No seed changes them, so runs can be compared."""
    held = min(max(round(count * fraction), 1), count - 1) if fraction else 0
    order = np.random.RandomState(0).permutation(count)  # NumPy never changes this generator's stream.
    return sorted(order[held:].tolist()), sorted(order[:held].tolist())


def fingerprint(names: Iterable[str]) -> str:
    """Recognises a split by its examples' names, wherever its folder has been moved."""
    return hashlib.sha256("\n".join(names).encode(errors="surrogateescape")).hexdigest()[:16]


class Subset:
    """A data source made of some rows of another."""

    def __init__(self, source: Any, rows: Sequence[int]) -> None:
        self._source, self._rows = source, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._source[self._rows[index]]

    def describe(self, index: int) -> str:
        return str(self._source.describe(self._rows[index]))


class Splits(Generic[T]):
    """The data's splits. Each is read only when it is asked for, so `eval` needs no training files.

    `readers` read "train", "val" and "test" into something with a length and `names`, of which `examples` makes a data
    source. If there is only a training split, a tenth of it is held out, for validation and for the final metrics.
    """

    def __init__(self, origin: object, readers: Mapping[str, Callable[[], T]], examples: Callable[[T], Any]) -> None:
        self._origin, self._examples = origin, examples
        self._readers = {split: cache(read) for split, read in readers.items()}
        self.names, self._unsplit = list(readers), list(readers) == ["train"]
        self.validates = self._unsplit or "val" in readers

    def __getitem__(self, split: str) -> T:
        if split not in self._readers:
            raise jaxpar.InputError(f"{self._origin} has no {split} split, only {' and '.join(self._readers)}.")
        return self._readers[split]()

    @property
    def last(self) -> T:
        """The test split, else the validation split, else all the data."""
        return self[next(split for split in ("test", "val", "train") if split in self._readers)]

    def facts(self) -> dict[str, str]:
        """Returns what `test` needs to recognise the run's own data, if that has no splits."""
        if self._unsplit and len(self["train"]) < 2:
            raise jaxpar.InputError(f"{self._origin} holds one example. Training and validation need one each.")
        return {"files": fingerprint(self["train"].names)} if self._unsplit else {}

    def train(self) -> Any:
        examples = self._examples(self["train"])
        return Subset(examples, self._held_out[0]) if self._unsplit else examples

    def val(self) -> Any:
        if self._unsplit:
            return Subset(self._examples(self["train"]), self._held_out[1])
        return self._examples(self["val"]) if self.validates else None

    def test(self, facts: Mapping[str, Any]) -> Any:
        is_own = self._unsplit and "files" in facts and fingerprint(self["train"].names) == facts["files"]
        return self.val() if is_own else self._examples(self.last)

    @cached_property
    def _held_out(self) -> tuple[list[int], list[int]]:
        _say_once("val: a tenth of the training split, which is held out")
        return hold_out(len(self["train"]), 0.1)
