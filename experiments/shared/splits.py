"""Which of the data's splits trains, validates and tests. Checkpoints are never ranked on a test split."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar

import jaxpar
from experiments.shared.holdout import fingerprint, hold_out

HELD_OUT_SHARE = 0.1


class Named(Protocol):
    def __len__(self) -> int: ...

    @property
    def names(self) -> Iterable[str]: ...


T = TypeVar("T", bound=Named)


class Subset:
    """Some rows of a source."""

    def __init__(self, source: Any, rows: Sequence[int]) -> None:
        self._source, self._rows = source, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._source[self._rows[index]]

    def describe(self, index: int) -> str:
        return str(self._source.describe(self._rows[index]))


class Splits(Generic[T]):
    """A split is listed only when it is asked for, so `eval` needs no training files.

    Data with nothing but a training split has a tenth of it held out, for validation and for the final metrics.

    Args:
        readers: By "train", "val" and "test".
        examples: Makes a source of a split.
    """

    def __init__(self, origin: object, readers: Mapping[str, Callable[[], T]], examples: Callable[[T], Any]) -> None:
        self._origin, self._readers, self._examples = origin, readers, examples
        self._read: dict[str, T] = {}
        self._unsplit = list(readers) == ["train"]
        self.validates = self._unsplit or "val" in readers

    def __getitem__(self, split: str) -> T:
        if split not in self._readers:
            raise jaxpar.InputError(f"{self._origin} has no {split} split, only {' and '.join(self._readers)}.")
        if split not in self._read:
            self._read[split] = self._readers[split]()
        return self._read[split]

    @property
    def last(self) -> T:
        """The test split, else the validation split, else all the data."""
        return self[next(split for split in ("test", "val", "train") if split in self._readers)]

    def facts(self) -> dict[str, str]:
        """What `test` needs to recognise the run's own unsplit data."""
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
        return hold_out(len(self["train"]), HELD_OUT_SHARE)
