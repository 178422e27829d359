"""From plans to this host's slots of each padded batch. A host reads only the rows that placement gives it."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar._trees import PyTree
from jaxpar.data import _collate
from jaxpar.data._samplers import Plan
from jaxpar.data._sources import Arrays, name_of_example, read, why_unreadable
from jaxpar.data._values import Change, narrowed
from jaxpar.data._workers import let_reads_end, ordered_map
from jaxpar.parallel._batch import Batch, mark
from jaxpar.parallel._placement import Placement

Collate = Callable[[list[Any]], PyTree]

_SHARED_HANDLE = " ({} threads read at once. If the data shares a file handle or a connection, use workers=1.)"


@dataclass(frozen=True)
class Loaded:
    """A batch of NumPy arrays, and its plan.

    Attributes:
        unreadable: Why each of this host's unreadable examples, by index, was masked.
        changes: The fields whose values didn't fit the devices' types.
    """

    plan: Plan
    batch: Batch
    unreadable: dict[int, str]
    changes: Sequence[Change] = ()

    @property
    def epoch(self) -> int:
        """Counted from 1, as in the logs."""
        return self.plan.epoch + 1

    @property
    def ends_epoch(self) -> bool:
        return self.plan.ends_epoch


class Loader:
    def __init__(
        self,
        source: Any,
        placement: Placement,
        *,
        seed: int,
        workers: int | None,
        collate: Collate | None,
        one_shape: bool,
        skip_limit: int,
        wide: bool = False,
    ) -> None:
        """
        Args:
            one_shape: Asks that all batches agree in shape, not only the examples within one.
            wide: Whether 64-bit fields keep their width.
        """
        self._source, self._placement, self._seed, self._wide = source, placement, seed, wide
        self._collate, self._one_shape, self._skip_limit = collate, one_shape, skip_limit
        self._arrays = source if isinstance(source, Arrays) and not collate else None
        # Cutting rows from memory is cheaper than handing them between threads.
        self._workers = workers if workers is not None else 0 if self._arrays and self._arrays.is_in_memory else 1
        self._has_loaded = False

    def pause(self) -> None:
        """Call it before other code may read the data: unless the user asked for several, reads never overlap."""
        if self._workers <= 1:
            with doing("loading a batch", limited=True):
                let_reads_end()

    def name_of(self, index: int) -> str:
        self.pause()
        return name_of_example(self._source, index)

    def batches(self, plans: Iterable[Plan]) -> Generator[Loaded, None, None]:
        first: tuple[dict[str, tuple[int, ...]], str] | None = None
        self.pause()
        with contextlib.closing(ordered_map(self._load_narrowed, plans, self._workers)) as loading:
            while True:
                with doing("loading a batch", limited=True):
                    loaded = next(loading, None)
                if loaded is None:
                    return
                if self._one_shape and self._arrays is None:
                    shapes = _collate.shapes_of(loaded.batch.data, skip_axes=1)
                    where = f"the batch of example {loaded.plan.indices[0]}"
                    first = first or (shapes, where)
                    _collate.check_alike(shapes, where, *first)
                yield loaded

    def _load_narrowed(self, plan: Plan) -> Loaded:
        loaded = self._load(plan)
        data, changes = narrowed(loaded.batch.data, wide=self._wide, thorough=not self._has_loaded)
        self._has_loaded = True
        if data is loaded.batch.data:
            return loaded
        return Loaded(plan, replace(loaded.batch, data=data), loaded.unreadable, changes)

    def _load(self, plan: Plan) -> Loaded:
        layout, rows, valid = self._placement.host_slots(len(plan.indices), plan.padded_rows)
        if self._arrays is not None:
            data = self._arrays.rows(plan.indices[rows])
            return Loaded(plan, Batch(data, mark(plan.positions[rows], valid), layout), {})

        # A collate function picks its shape from all the rows, so with one, every host has to read them all.
        examples, failures = self._read_rows(plan, range(len(plan.indices)) if self._collate else np.unique(rows))
        unreadable = {int(plan.indices[row]): reason for row, reason in failures.items()}
        if not examples:
            examples = {int(rows[0]): self._stand_in(plan, unreadable)}
        read_rows = np.array(list(examples))
        if self._collate:
            data = _collate.checked(self._collate(list(examples.values())), len(examples))
        else:
            data = _collate.stack(list(examples.values()), plan.indices[read_rows].tolist())
        # An unreadable row becomes padding: a copy of the next readable one.
        places = np.minimum(np.searchsorted(read_rows, rows), len(read_rows) - 1)
        if not np.array_equal(places, np.arange(len(read_rows))):
            data = jax.tree.map(lambda column: column[places], data)
        marks = mark(plan.positions[read_rows[places]], valid & ~np.isin(rows, list(failures)))
        return Loaded(plan, Batch(data, marks, layout), unreadable)

    def _read_rows(self, plan: Plan, rows: Iterable[int]) -> tuple[dict[int, Any], dict[int, str]]:
        examples, failures = {}, {}
        for row in map(int, rows):
            index = int(plan.indices[row])
            try:
                examples[row] = read(self._source, index, (self._seed, plan.epoch, int(plan.positions[row])))
            except Exception as error:
                failures[row] = why_unreadable(self._source, index, error)
                if self._workers > 1:
                    failures[row] += _SHARED_HANDLE.format(self._workers)
                if not self._skip_limit:
                    raise InputError(
                        f"{failures[row]}\nRepair or remove it, or set a skip limit: "
                        "Trainer(tolerance=jaxpar.Tolerance(unreadable_examples=N))."
                    ) from error
        return examples, failures

    def _stand_in(self, plan: Plan, unreadable: dict[int, str]) -> Any:
        """Any readable example, to fill a host's slots when none of its own can be read."""
        spare = [*map(int, plan.indices), *range(min(len(self._source), self._skip_limit + 1))]
        for index in spare:
            if index not in unreadable:
                with contextlib.suppress(Exception):
                    return read(self._source, index, (self._seed, plan.epoch, 0))
        raise InputError(f"No readable example was found within the skip limit. {next(iter(unreadable.values()))}")
