"""Schedules, which lead from a step's number to its examples. For data with a length, that number is all the state."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxpar._errors import InputError, shorten
from jaxpar.data._native import Unsized, native
from jaxpar.data._order import Blocks, Permutation, StrandOrder

_MOST_ROWS = 1 << 22  # A batch may be larger only if the data has that many examples.

Sampler = Callable[[int, int], Iterable[Any]]
"""`sampler(seed, epoch)` gives one array of example indices per step.

Steps are padded to `batch_size` rows, unless the sampler has a method `padded_rows(indices)` that asks for fewer.
"""


@dataclass(frozen=True)
class Pick:
    """The examples that a schedule has picked for one step, before they are read.

    Attributes:
        indices: The index in the data of each real row.
        positions: Each row's place in the epoch. With the seed and the epoch, it decides the row's random draws.
        padded_rows: The number of rows that the step is padded to.
        number: The step's place in its epoch, from 0.
        epoch_steps: The number of steps in the epoch, or None until that is known.
        examples: The items of a stream, which can't be looked up by index.
        resume: What a stream needs in order to go on after this step, as JSON.
    """

    indices: np.ndarray
    positions: np.ndarray
    padded_rows: int
    epoch: int
    number: int
    epoch_steps: int | None
    examples: list[Any] | None = None
    resume: Mapping[str, Any] = field(default_factory=dict)

    @property
    def ends_epoch(self) -> bool:
        return self.number + 1 == self.epoch_steps

    @property
    def following(self) -> tuple[int, int]:
        """The next step's epoch and number."""
        return (self.epoch + 1, 0) if self.ends_epoch else (self.epoch, self.number + 1)


class _EvenBatches(Sequence[np.ndarray]):
    """An epoch cut into steps of one size, each of which is computed when it is asked for."""

    def __init__(self, length: int, batch_size: int, drop_last: bool, order: Permutation | StrandOrder | None) -> None:
        self._length, self._batch_size, self._order = length, batch_size, order
        self._steps = length // batch_size if drop_last else -(-length // batch_size)

    def __len__(self) -> int:
        return self._steps

    def __getitem__(self, number: Any) -> Any:
        start = range(self._steps)[number] * self._batch_size
        stop = min(start + self._batch_size, self._length)
        return np.arange(start, stop) if self._order is None else self._order.between(start, stop)


@dataclass
class Schedule(ABC):
    """The steps of every epoch. A sampler overrides `shuffle` and `drop_last`."""

    length: int | None
    batch_size: int
    seed: int
    shuffle: bool = False
    drop_last: bool = False
    sampler: Sampler | None = None

    is_endless = False

    @abstractmethod
    def describe(self) -> str: ...

    def epoch_steps(self, epoch: int) -> int | None:
        return None

    def row_counts(self, epoch: int) -> set[int]:
        """Returns the numbers of rows that the epoch's steps have, or nothing if only reading the data would tell."""
        return set()

    @abstractmethod
    def locate(self, step: int, stored: Mapping[str, Any] | None = None) -> tuple[int, int]:
        """Returns the epoch of a step counted from the start of the run, and its place in that epoch.

        `stored` is a feed's last position, which spares an iterable the replay and a sampler its earlier epochs.
        """

    @abstractmethod
    def picks(self, epoch: int, number: int = 0, *, until_epoch: int | None = None) -> Iterator[Pick]:
        """Yields training steps from the given place on. No two rows share a position, even with the same example."""

    @abstractmethod
    def single_pass(self) -> Iterator[Pick]:
        """Yields each example once. Its position is its index, so its draws don't depend on the batch size."""


def schedule_for(
    source: Any,
    batch_size: int,
    seed: int,
    *,
    shuffle: bool = False,
    drop_last: bool = False,
    sampler: Sampler | None = None,
) -> Schedule:
    length = None if isinstance(source, Unsized) else len(source)
    if batch_size > max(length or 0, _MOST_ROWS):
        raise InputError(
            f"batch_size={batch_size:,} is too large: every step is padded to that many rows. Lower it"
            + (f". For all the data in one step, pass {length}." if length else ".")
        )
    if length is None:
        if sampler is not None:
            raise InputError("A sampler needs data with a length, which a mixture or an iterable lacks. Leave it out.")
        return source.schedule(batch_size, seed, shuffle, drop_last)
    if not length:
        raise InputError("The data is empty: it has no examples. Check its path and any filter or split.")
    return _SizedSchedule(native(source).blocks(), length, batch_size, seed, shuffle, drop_last, sampler)


class _SizedSchedule(Schedule):
    length: int

    def __init__(self, blocks: Blocks | None, *settings: Any) -> None:
        super().__init__(*settings)
        self._blocks = blocks
        # A sampler may take minutes, so it is asked once for an epoch.
        self._sampled = functools.lru_cache(maxsize=1)(functools.partial(_sample, self.sampler, self.seed))
        self._counts: dict[int, int] = {}
        self._row_counts: dict[int, set[int]] = {}

    def describe(self) -> str:
        return f"{self.length} examples"

    def epoch_steps(self, epoch: int) -> int:
        if epoch not in self._counts:
            steps = self._steps(epoch, None)
            seen = steps if isinstance(steps, list) else (steps[0], steps[len(steps) - 1])  # Others are made on demand.
            self._counts[epoch], self._row_counts[epoch] = len(steps), set(map(np.size, seen))
        return self._counts[epoch]

    def row_counts(self, epoch: int) -> set[int]:
        self.epoch_steps(epoch)
        return self._row_counts[epoch]

    def _order(self, epoch: int) -> Permutation | StrandOrder | None:
        if not self.shuffle or self.sampler is not None:
            return None
        if self._blocks:
            return StrandOrder(self._blocks, self.seed, epoch, self.batch_size)
        return Permutation(self.length, self.seed, epoch)

    def _steps(self, epoch: int, order: Permutation | StrandOrder | None) -> Sequence[Any]:
        if self.sampler is None:
            if self.drop_last and self.length < self.batch_size:
                raise InputError(
                    f"drop_last leaves no step: the data has {self.length} examples and batch_size is "
                    f"{self.batch_size}. Lower the batch size or keep the last batch."
                )
            return _EvenBatches(self.length, self.batch_size, self.drop_last, order)
        return self._sampled(epoch)

    def locate(self, step: int, stored: Mapping[str, Any] | None = None) -> tuple[int, int]:
        if self.sampler is None:
            return divmod(step, self.epoch_steps(0))
        epoch = 0
        # A position that was counted in epochs of another length says nothing about this sampler's.
        if stored and stored["step"] <= step and stored.get("first_epoch_steps") == self.epoch_steps(0):
            epoch, step = stored["epoch"], stored["number"] + step - stored["step"]
        while step and step >= (steps := self.epoch_steps(epoch)):
            epoch, step = epoch + 1, step - steps
        return epoch, step

    def picks(self, epoch: int, number: int = 0, *, until_epoch: int | None = None) -> Iterator[Pick]:
        for current in itertools.count(epoch) if until_epoch is None else range(epoch, until_epoch):
            steps = self._steps(current, self._order(current))
            for place in range(number if current == epoch else 0, len(steps)):
                indices = self._checked(steps[place], current, place)
                positions = place * self.batch_size + np.arange(len(indices))
                yield Pick(indices, positions, self._padded_rows(indices), current, place, len(steps))

    def single_pass(self) -> Iterator[Pick]:
        steps = self._steps(0, StrandOrder(self._blocks, None, 0, self.batch_size) if self._blocks else None)
        if self.sampler is not None:
            self._check_each_once(steps)
        every = (self._checked(steps[place], 0, place) for place in range(len(steps)))
        return (Pick(rows, rows, self._padded_rows(rows), 0, place, len(steps)) for place, rows in enumerate(every))

    def _padded_rows(self, indices: np.ndarray) -> int:
        choose = getattr(self.sampler, "padded_rows", None)
        if choose is None:
            return self.batch_size
        rows = int(choose(indices))
        if not len(indices) <= rows <= self.batch_size:
            raise InputError(
                f"The sampler's padded_rows gave {rows} for a step of {len(indices)} examples. "
                f"It must be from {len(indices)} to batch_size ({self.batch_size})."
            )
        return rows

    def _check_each_once(self, steps: Sequence[Any]) -> None:
        visits = np.zeros(self.length, np.int32)
        for place in range(len(steps)):
            np.add.at(visits, self._checked(steps[place], 0, place), 1)
        for wrong, fault in ((visits == 0, "leaves out"), (visits > 1, "repeats")):
            if wrong.any():
                raise InputError(
                    f"The sampler {fault} the example(s) {shorten(np.flatnonzero(wrong))}. Evaluation and prediction "
                    "need each example once; to use a subset, pass that subset as the data."
                )

    def _checked(self, step: Any, epoch: int, place: int) -> np.ndarray:
        if self.sampler is None:
            return step
        indices = np.asarray(step)
        where = f"Step {place} of the sampler's epoch {epoch}"
        if indices.ndim != 1 or not 0 < len(indices) <= self.batch_size:
            raise InputError(
                f"{where} has shape {indices.shape}. A step is a list of 1 to batch_size ({self.batch_size}) indices."
            )
        if indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= self.length:
            raise InputError(
                f"{where} holds {indices.dtype} values from {indices.min()} to {indices.max()}. "
                f"Indices are integers from 0 to {self.length - 1}."
            )
        return indices.astype(np.int64)


def _sample(sampler: Any, seed: int, epoch: int) -> Sequence[Any]:
    steps = sampler(seed, epoch)
    if not (hasattr(steps, "__len__") and hasattr(steps, "__getitem__")):
        steps = list(steps)
    if not len(steps):
        raise InputError(f"The sampler gave no step for epoch {epoch}. It must give at least one index array.")
    return steps
