"""Reads the examples of each step into a padded batch. A host reads only the rows that its devices will hold."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpar._activity import doing
from jaxpar._errors import InputError, shorten
from jaxpar._trees import PyTree, named_leaves
from jaxpar.data import _collate
from jaxpar.data._collate import Change, narrowed
from jaxpar.data._native import NEVER_SKIPPED, Unsized, native
from jaxpar.data._processes import Processes
from jaxpar.data._schedules import Pick
from jaxpar.data._sources import Arrays, name_of_example, read, why_unreadable
from jaxpar.data._streams import Stream
from jaxpar.data._workers import let_reads_end, ordered_map
from jaxpar.parallel import Batch, Layout, Placement, mark

Collate = Callable[[list[Any]], PyTree]
Workers = int | Processes | None

_SPARES = 8
_SHARED_HANDLE = " ({} threads read at once. If the data shares a file handle or a connection, use workers=1.)"


@dataclass(frozen=True)
class Loaded:
    """This host's part of one step as NumPy arrays, with the `pick` that chose its examples.

    Attributes:
        unreadable: Why each of this host's unreadable examples, by index, was masked.
        changes: The fields whose values didn't fit the devices' types.
    """

    pick: Pick
    batch: Batch
    unreadable: dict[int, str]
    changes: Sequence[Change] = ()

    @property
    def epoch(self) -> int:
        """The step's epoch, counted from 1 as in the logs."""
        return self.pick.epoch + 1

    @property
    def ends_epoch(self) -> bool:
        return self.pick.ends_epoch


def map_on(workers: Workers, fn: Callable[[Any], Any], items: Iterable[Any]) -> Generator[Any, None, None]:
    """Yields `fn(item)` in order, computed by threads or processes."""
    if isinstance(workers, Processes):
        return workers._map(fn, items)
    return ordered_map(fn, items, 1 if workers is None else workers)


class Loader:
    """Turns picks into batches, a few steps ahead.

    Args:
        one_shape: Asks that all batches agree in shape, not only the examples within one.
        skip_limit: How many unreadable examples the user allows. With 0, the first is an error.
        wide: Whether 64-bit fields keep their width.
    """

    def __init__(
        self,
        source: Any,
        placement: Placement,
        *,
        seed: int,
        workers: Workers,
        collate: Collate | None,
        one_shape: bool,
        skip_limit: int,
        wide: bool = False,
    ) -> None:
        self._placement, self._collate, self._one_shape, self._wide = placement, collate, one_shape, wide
        self._arrays = source if isinstance(source, Arrays) and not collate else None
        self.files = native(source).files()
        if workers is None or (self._arrays and isinstance(workers, Processes)):
            # Cutting rows from memory is cheaper than handing them between threads, let alone processes.
            workers = 0 if self._arrays and self._arrays.is_in_memory else 1
        self._workers, self._threads = workers, 0 if isinstance(workers, Processes) else workers
        # Processes share no cache. If each takes its own rows of every step, each reads blocks of its own.
        by_rows = self.files and not collate and not isinstance(source, Stream)
        self._parts = workers.count if isinstance(workers, Processes) and by_rows else 1
        hint = _SHARED_HANDLE.format(workers) if self._threads > 1 and not self.files else ""
        source = source.holding({}) if isinstance(source, Stream) else source
        self._reader = Reader(source, seed, collate, skip_limit, wide, hint)
        self._steps = itertools.count()  # Only the very first batch has its small floats compared.

    def pause(self) -> None:
        """Waits for the worker before other code may read the data. Reads overlap only if there are several."""
        if self._threads <= 1:
            with doing("loading a batch", limited=True):
                let_reads_end()

    def name_of(self, index: int) -> str:
        self.pause()
        return name_of_example(self._reader.source, index)

    def batches(self, picks: Iterable[Pick]) -> Generator[Loaded, None, None]:
        self.pause()
        numbered = zip(self._steps, picks, strict=False)
        loading = self._read(numbered) if self._arrays is None else map_on(self._workers, self._cut, numbered)
        with contextlib.closing(loading):
            for count in itertools.count():
                with doing("loading a batch", limited=True, slow=not count):  # The first may open or fetch the files.
                    loaded = next(loading, None)
                if loaded is None:
                    return
                yield loaded

    def _slots(self, pick: Pick) -> tuple[Layout, np.ndarray, np.ndarray]:
        return self._placement.host_slots(len(pick.indices), pick.padded_rows)

    def _cut(self, numbered: tuple[int, Pick]) -> Loaded:
        assert self._arrays is not None
        count, pick = numbered
        layout, rows, valid = self._slots(pick)
        data = self._arrays.rows(pick.indices[rows])
        if self._workers:  # The array may be a memory map, which the workers are there to read.
            data = jax.tree.map(np.asarray, data)
        data, changes = (data, []) if self._arrays.fits else narrowed(data, wide=self._wide, is_first=not count)
        return Loaded(pick, Batch(data, mark(pick.positions[rows], valid), layout), {}, changes)

    def _read(self, numbered: Iterable[tuple[int, Pick]]) -> Generator[Loaded, None, None]:
        begun: deque[Pick] = deque()
        faults: list[Exception] = []

        def tasks() -> Iterator[Task]:
            try:
                for count, pick in numbered:
                    begun.append(pick)
                    # A collate function picks its shape from all the rows, so with one, every host reads them all.
                    rows = np.arange(len(pick.indices)) if self._collate else np.unique(self._slots(pick)[1])
                    for part in np.array_split(rows, self._parts):
                        yield Task(pick, part.tolist(), is_first=not count)
            except Exception as error:  # Picks are made early, and the steps before this one are still good.
                faults.append(error)

        first: tuple[dict[str, tuple[int, ...]], str] | None = None
        with contextlib.closing(map_on(self._workers, self._reader, tasks())) as reading:
            while parts := [part for part in itertools.islice(reading, self._parts) if part]:
                pick = begun.popleft()
                for part in parts:
                    shapes = _collate.shapes_of(part.data, skip_axes=1)
                    where = f"the batch of example {pick.indices[part.rows[0]]}"
                    first = first if first and (self._one_shape or part is not parts[0]) else (shapes, where)
                    _collate.check_alike(shapes, where, *first)
                yield self._padded(pick, parts)
        if faults:
            raise faults[0]

    def _padded(self, pick: Pick, parts: list["Part"]) -> Loaded:
        layout, rows, valid = self._slots(pick)
        failures = {row: reason for part in parts for row, reason in part.failures.items()}
        read_rows, data = np.concatenate([part.rows for part in parts]), parts[0].data
        if len(parts) > 1:
            data = jax.tree.map(lambda *columns: np.concatenate(columns), *(part.data for part in parts))
        # An unreadable row becomes padding: a copy of the next readable one.
        places = np.minimum(np.searchsorted(read_rows, rows), len(read_rows) - 1)
        if not np.array_equal(places, np.arange(len(read_rows))):
            data = jax.tree.map(lambda column: column[places], data)
        marks = mark(pick.positions[read_rows[places]], valid & ~np.isin(rows, list(failures)) if failures else valid)
        unreadable = {int(pick.indices[row]): why for row, why in failures.items()}
        return Loaded(pick, Batch(data, marks, layout), unreadable, [each for part in parts for each in part.changes])


def load_examples(source: Any, pick: Pick, seed: int, collate: Collate | None) -> PyTree:
    """Reads and joins all the examples of one step as a loader would, but with no padding, skipping or narrowing."""
    part = Reader(source, seed, collate, 0, True, "")(Task(pick, list(range(len(pick.indices))), is_first=False))
    assert part is not None
    return part.data


class Task(NamedTuple):
    """The rows of one step that one worker is to read."""

    pick: Pick
    rows: list[int]
    is_first: bool

    def __str__(self) -> str:
        return f"the examples {shorten(self.pick.indices[self.rows])}"


class Part(NamedTuple):
    """The `rows` that could be read, joined into `data`, and why each of the others couldn't."""

    rows: list[int]
    data: PyTree
    changes: Sequence[Change]
    failures: dict[int, str]


@dataclass(frozen=True)
class Reader:
    """Reads and joins the rows of a task. It runs in the workers, and is all that a process is sent."""

    source: Any
    seed: int
    collate: Collate | None
    skip_limit: int
    wide: bool
    hint: str
    fields_of_numbers: set[str] = field(default_factory=set)

    def __call__(self, task: Task) -> Part | None:
        if not task.rows:
            return None
        pick, source = task.pick, self.source
        indices, positions = pick.indices.tolist(), pick.positions.tolist()
        if pick.examples is not None:
            source = source.holding(dict(zip(indices, pick.examples, strict=True)))
        native(source).fetch(pick.indices[task.rows])
        examples: dict[int, Any] = {}
        failures: dict[int, str] = {}

        def skip(row: int, error: Exception, hint: str = "") -> None:
            failures[row] = why_unreadable(source, indices[row], error) + hint
            examples.pop(row, None)
            if not self.skip_limit:
                raise InputError(
                    f"{failures[row]}\nRepair or remove it, or set a skip limit: "
                    "Trainer(tolerance=jaxpar.Tolerance(unreadable_examples=N))."
                ) from error

        for row in task.rows:
            try:
                examples[row] = read(source, indices[row], (self.seed, pick.epoch, positions[row]))
            except NEVER_SKIPPED:
                raise
            except Exception as error:
                skip(row, error, self.hint)
        data = _collate.plain_columns(list(examples.values())) if examples and not self.collate else None
        if data is None and not self.collate:
            examples = {row: _collate.as_arrays(example) for row, example in examples.items()}
            for row, name in self._missing_values(examples, source, pick):
                skip(row, ValueError(f"{name!r} is null or not a number, unlike in other examples"))
        if not examples:
            examples = {task.rows[0]: self._stand_in(source, pick, failures)}
        rows, values = list(examples), list(examples.values())
        if self.collate:
            data = _collate.checked(self.collate(values), len(values))
        elif data is None:
            data = _collate.stacked(values, lambda number: name_of_example(source, indices[rows[number]]))
        return Part(rows, *narrowed(data, wide=self.wide, is_first=task.is_first), failures)

    def _missing_values(self, examples: dict[int, Any], source: Any, pick: Pick) -> list[tuple[int, str]]:
        """Finds the rows that have no numbers in a field where other examples do, with that field's name."""
        if not (gaps := [(row, name) for row, example in examples.items() for name in _collate.gaps_in(example)]):
            return []
        known = self.fields_of_numbers
        if not known:  # This host's few rows might all lack the value, so look at some others too.
            others = itertools.islice(self._spares(source, pick, _SPARES, set()), _SPARES)
            known |= {name for other in others for name in named_leaves(_collate.as_arrays(other))}
        known |= {name for example in examples.values() for name in named_leaves(example)}
        found = [(row, gap) for row, gap in gaps if any(f"{name}/".startswith(f"{gap}/") for name in known.copy())]
        return list(dict(found).items())

    def _spares(self, source: Any, pick: Pick, count: int, unreadable: set[int]) -> Iterator[Any]:
        """Yields those that can be read of the step's examples, and then of the data's first `count`."""
        first = range(count if isinstance(source, Unsized) else min(len(source), count))
        for index in dict.fromkeys([*pick.indices.tolist(), *first]):
            if index not in unreadable:
                with contextlib.suppress(Exception):
                    yield read(source, index, (self.seed, pick.epoch, 0))

    def _stand_in(self, source: Any, pick: Pick, failures: dict[int, str]) -> Any:
        """Returns any readable example, to fill the slots when none of their own can be read."""
        for example in self._spares(source, pick, self.skip_limit + 1, {int(pick.indices[row]) for row in failures}):
            if self.collate:
                return example
            if not self._missing_values({0: (arrays := _collate.as_arrays(example))}, source, pick):
                return arrays
        raise InputError(f"No readable example was found within the skip limit. {next(iter(failures.values()))}")
