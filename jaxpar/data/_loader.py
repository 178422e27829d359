"""From plans to this host's slots of each padded batch. A host reads only the rows that placement gives it."""

import contextlib
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar._trees import PyTree
from jaxpar.data import _collate
from jaxpar.data._samplers import Plan
from jaxpar.data._sources import Arrays, read, why_unreadable
from jaxpar.data._workers import ordered_map
from jaxpar.parallel._batch import Batch, mark
from jaxpar.parallel._placement import Placement

Collate = Callable[[list[Any]], PyTree]


@dataclass(frozen=True)
class Loaded:
    """A batch of NumPy arrays, its plan, and why each of this host's unreadable examples, by index, was masked."""

    plan: Plan
    batch: Batch
    unreadable: dict[int, str]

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
    ) -> None:
        """`one_shape` asks that all batches agree in shape, not only the examples within one."""
        self._source, self._placement, self._seed = source, placement, seed
        self._collate, self._one_shape, self._skip_limit = collate, one_shape, skip_limit
        self._columns = _collate.as_arrays(source.columns) if isinstance(source, Arrays) and not collate else None
        # Cutting rows from arrays is cheaper than handing them between threads.
        self._workers = workers if workers is not None else 0 if self._columns is not None else 1

    def batches(self, plans: Iterable[Plan]) -> Generator[Loaded, None, None]:
        first: tuple[dict[str, tuple[int, ...]], str] | None = None
        with contextlib.closing(ordered_map(self._load, plans, self._workers)) as loading:
            while True:
                with doing("loading a batch", limited=True):
                    loaded = next(loading, None)
                if loaded is None:
                    return
                if self._one_shape and self._columns is None:
                    shapes = _collate.shapes_of(loaded.batch.data, skip_axes=1)
                    where = f"the batch of example {loaded.plan.indices[0]}"
                    first = first or (shapes, where)
                    _collate.check_alike(shapes, where, *first)
                yield loaded

    def _load(self, plan: Plan) -> Loaded:
        layout, rows, valid = self._placement.host_slots(len(plan.indices), plan.padded_rows)
        if self._columns is not None:
            indices = plan.indices[rows]
            data = jax.tree.map(lambda column: column[indices], self._columns)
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
