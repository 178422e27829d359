"""From plans to padded batches on the devices. Each host reads only the rows that its devices hold."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar._trees import PyTree
from jaxpar.data import _collate
from jaxpar.data._batch import STRETCH_STEPS, Batch, mark
from jaxpar.data._samplers import Plan
from jaxpar.data._sources import Arrays, read, why_unreadable
from jaxpar.data._workers import ordered_map
from jaxpar.parallel._layout import Layout
from jaxpar.parallel._strategy import Strategy

Collate = Callable[[list[Any]], PyTree]

_SMALL_BATCH_BYTES = 1 << 19  # On one device.


@dataclass(frozen=True)
class Loaded:
    """A batch or a stretch, its plans, and why each of this host's unreadable examples, by index, was masked."""

    plans: Sequence[Plan]
    batch: Batch
    unreadable: dict[int, str]

    @property
    def plan(self) -> Plan:
        return self.plans[-1]


class Loader:
    def __init__(
        self,
        source: Any,
        strategy: Strategy,
        *,
        seed: int,
        workers: int | None,
        collate: Collate | None,
        one_shape: bool,
        skip_limit: int,
        scope: Callable[[], Any],
    ) -> None:
        """
        Args:
            one_shape: Asks that all batches agree in shape, not only the examples within one.
            scope: Batches are placed inside it, which decides whether 64-bit fields keep their width.
        """
        self._source, self._strategy, self._seed, self._scope = source, strategy, seed, scope
        self._collate, self._one_shape, self._skip_limit = collate, one_shape, skip_limit
        self._columns = _collate.as_arrays(source.columns) if isinstance(source, Arrays) and not collate else None
        # Cutting rows from arrays is cheaper than handing them between threads.
        self._workers = workers if workers is not None else 0 if self._columns is not None else 1

    def batches(self, plans: Iterable[Plan]) -> Generator[Loaded, None, None]:
        """Steps are dispatched without waiting, so each batch reaches the devices while earlier steps still run."""
        return self._placed(ordered_map(self._load, plans, self._workers))

    @property
    def can_stretch(self) -> bool:
        """Whether batches are small, cut from arrays, and bound for a CPU, where unused slots cost no transfer."""
        # Between processes, the latency of collectives dwarfs a stretch's gain.
        if self._columns is None or not self._strategy.on_cpu or jax.process_count() > 1:
            return False
        row_bytes = sum(column[:1].nbytes for column in jax.tree.leaves(self._columns))
        return row_bytes * self._strategy.layout.device_slots <= _SMALL_BATCH_BYTES

    def stretches(self, groups: Iterable[Sequence[Plan]]) -> Generator[Loaded, None, None]:
        """One stretch for each group of up to `STRETCH_STEPS` plans."""
        return self._placed(ordered_map(self._load_stretch, groups, self._workers))

    def _placed(self, on_host: Generator[Loaded, None, None]) -> Generator[Loaded, None, None]:
        first: tuple[dict[str, tuple[int, ...]], str] | None = None
        with contextlib.closing(on_host):
            while True:
                with doing("loading a batch", limited=True):
                    loaded = next(on_host, None)
                if loaded is None:
                    return
                if self._one_shape and self._columns is None:
                    shapes = _collate.shapes_of(loaded.batch.data, skip_axes=1)
                    where = f"the batch of example {loaded.plan.indices[0]}"
                    first = first or (shapes, where)
                    _collate.check_alike(shapes, where, *first)
                with self._scope():
                    batch = self._strategy.place_rows(loaded.batch)
                yield Loaded(loaded.plans, batch, loaded.unreadable)

    def _host_rows(self, plan: Plan) -> tuple[Layout, np.ndarray, np.ndarray]:
        layout = self._strategy.layout_for(plan.padded_rows)
        return layout, *layout.fill(len(plan.indices), layout.of_devices(self._strategy.host_devices))

    def _load_stretch(self, plans: Sequence[Plan]) -> Loaded:
        return Loaded(plans, self._cut(plans, STRETCH_STEPS), {})

    def _cut(self, plans: Sequence[Plan], capacity: int) -> Batch:
        """The plans' rows from the arrays, with room on each device for `capacity` steps."""
        steps = []
        for plan in plans:
            layout, rows, valid = self._host_rows(plan)
            steps.append((plan.indices[rows], plan.positions[rows], valid))
        by_device = np.array(steps).reshape(len(plans), 3, -1, layout.device_slots).transpose(1, 2, 0, 3)
        indices, positions, valid = by_device.reshape(3, len(self._strategy.host_devices), -1)
        share = capacity * layout.device_slots
        marks = np.zeros((len(indices), share), np.int32)
        marks[:, : indices.shape[1]] = mark(positions, valid)
        return Batch(jax.tree.map(lambda column: _take(column, indices, share), self._columns), marks.ravel(), layout)

    def _load(self, plan: Plan) -> Loaded:
        if self._columns is not None:
            return Loaded([plan], self._cut([plan], 1), {})
        layout, rows, valid = self._host_rows(plan)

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
        return Loaded([plan], Batch(data, marks, layout), unreadable)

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


def _take(column: np.ndarray, indices: np.ndarray, share: int) -> np.ndarray:
    """`share` slots for each device, starting with its `indices`. Aligned, so that a CPU needs no second copy."""
    size = len(indices) * share * column[:1].nbytes
    # JAX narrows 64-bit fields, unused slots and all, and stray bits there would make it warn of an overflow.
    spare = (np.zeros if column.itemsize >= 8 else np.empty)(size + 64, np.uint8)
    start = -spare.__array_interface__["data"][0] % 64
    slots = spare[start : start + size].view(column.dtype).reshape(len(indices), share, *column.shape[1:])
    for own, wanted in zip(slots[:, : indices.shape[1]], indices, strict=True):
        if column.flags.c_contiguous:
            column.take(wanted, axis=0, out=own, mode="clip")
        else:  # `take` would first copy the whole column.
            own[...] = column[wanted]
    return slots.reshape(len(indices) * share, *column.shape[1:])
