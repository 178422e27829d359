"""The splits of a corpus for a language model. If it has none, its last records are held out."""

from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import jaxpar
from experiments.shared.splits import SPLIT_NAMES, fingerprint, report_splits, shard_splits

_MOST_HELD_OUT = 1000


class Corpus:
    """Finds the files that end in `suffixes`. `read` turns those of one split into records. Only `splits` are used."""

    def __init__(
        self,
        location: str,
        suffixes: tuple[str, ...],
        read: Callable[[Any], Any],
        val: str | None = None,
        splits: Collection[str] = SPLIT_NAMES,
    ) -> None:
        self._location, self._read = location, read
        found = shard_splits(location, suffixes, val)
        self._files = {split: _without_notes(found[split]) for split in splits if split in found}
        if not found:
            raise jaxpar.InputError(f"{location} is not, and holds no, file ending in {', '.join(suffixes)}.")
        report_splits(Path(location).expanduser(), self._files)

    @cached_property
    def all_training(self) -> Any:
        if "train" not in self._files:
            raise jaxpar.InputError(f"{self._location} has no train split, only {' and '.join(self._files)}.")
        return self._open(self._files["train"])

    @property
    def _held_out(self) -> int:
        """Data with no other split gives up its last documents."""
        if list(self._files) != ["train"]:
            return 0
        if len(self.all_training) < 2:
            raise jaxpar.InputError(f"{self._location} has too few documents to hold some out. Give --val-data.")
        return min(-(-len(self.all_training) // 10), _MOST_HELD_OUT)

    def train(self) -> Any:
        return self.all_training[: -self._held_out] if self._held_out else self.all_training

    def val(self) -> Any:
        if self._held_out:
            return self.all_training[-self._held_out :]
        return self._open(self._files["val"]) if "val" in self._files else None

    @property
    def digest(self) -> str:
        """Recognises the training documents, wherever they have been moved."""
        documents = self.all_training
        return fingerprint([str(len(documents)), *(repr(documents[index]) for index in (0, -1))])

    def test(self, trained_on: str | None) -> Any:
        """`trained_on` is the `digest` of a run's data."""
        if trained_on and list(self._files) == ["train"] and trained_on == self.digest:
            return self.val()
        return self._open(next(self._files[split] for split in ("test", "val", "train") if split in self._files))

    def _open(self, files: Any) -> Any:
        if not len(found := self._read(files)):
            raise jaxpar.InputError(f"{files[0] if isinstance(files, list) else files} holds no documents.")
        return found


def _without_notes(files: Any) -> Any:
    """Beside files of other formats, one in JSON describes them."""
    return ([file for file in files if file.suffix.lower() != ".json"] or files) if isinstance(files, list) else files
