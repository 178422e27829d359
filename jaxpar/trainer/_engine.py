"""What `fit`, `evaluate` and `predict` all work with: the state, the steps that take it, and how data is loaded."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from jaxpar import cluster
from jaxpar._activity import waiting_for
from jaxpar._errors import InputError
from jaxpar.auto import Estimate, explaining
from jaxpar.data import Collate, Loaded, Loader, Schedule, StreamSchedule, map_on, native, schedule_for
from jaxpar.parallel import Batch, Placement, layout_of, with_count
from jaxpar.steps import Call, Reviewer, Steps, TrainState
from jaxpar.trainer._room import NoRoom, Room
from jaxpar.trainer._tolerance import Tolerance, Unreadable

_log = logging.getLogger("jaxpar")


class Engine:
    """Holds the train state, and makes the loaders and schedules that feed its steps.

    Attributes:
        between_batches: Is called after each batch of an evaluation or a prediction, and may raise to end it.
        state_is_lent: Whether the user may hold the state, so that moving it would leave two on the devices.
    """

    def __init__(
        self, steps: Steps, state: TrainState, room: Room, tolerance: Tolerance, workers: Any, quiet: bool
    ) -> None:
        self.steps, self.room, self.tolerance, self.workers, self.quiet = steps, room, tolerance, workers, quiet
        self.precision, self.seed, self.state_is_lent = steps.forward.precision, steps.forward.options.seed, False
        self.between_batches: Callable[[], None] = lambda: None
        self._state, self._has_own_loop = state, False
        self._changed_fields: set[tuple[Any, ...]] = set()
        self._needs_count: dict[tuple[Any, ...], bool] = {}
        self._step: int | None = 0
        self._unfinished: StreamSchedule | None = None

    @property
    def placement(self) -> Placement:
        return self.steps.forward.placement

    @property
    def reviewer(self) -> Reviewer:
        return self.steps.forward.reviewer

    @property
    def state(self) -> TrainState:
        return self._state

    @state.setter
    def state(self, state: TrainState) -> None:
        self._state, self._step = state, None

    @property
    def step(self) -> int:
        """The state's step. The host counts along, so that asking doesn't wait for the devices."""
        if self._step is None:
            self._step = int(np.asarray(self._state.step))
        return self._step

    def advance(self, state: TrainState, steps: int = 0) -> None:
        """Takes a state that is known to be `steps` further."""
        self._state, self._step = state, None if self._step is None else self._step + steps

    def replace_state(self, read: Callable[[], TrainState]) -> None:
        self.state = self.state.shapes()  # Frees the devices' memory for the next.
        self.state = read()

    def lacks_room(self, batch: Batch) -> bool:
        """Whether it is yet to be seen that the train step fits such a host's batch."""
        return self.room.limit is not None and not self.room.has_fitted(self.shapes_of(batch))

    def make_room(self, batch: Batch, *, may_move: bool = True) -> None:
        """Takes train steps that fit such a host's batch, and moves the state to where they want it."""
        with self.precision.scope():
            trial, news = self.room.chosen(self.steps, self._state.shapes(), self.shapes_of(batch), may_move=may_move)
            if news:
                self.say("%s", news)
            if trial.steps is not self.steps:
                arrays, structure = jax.tree.flatten(self._state)
                self.steps, self._state = trial.steps, trial.state  # So that only one array is in both places.
                with waiting_for("the weights to move"):
                    for place, wanted in enumerate(jax.tree.leaves(trial.state)):
                        arrays[place] = jax.block_until_ready(jax.device_put(arrays[place], wanted.sharding))
                self._state = jax.tree.unflatten(structure, arrays)

    def _make_room_for_own_loop(self, batch: Batch) -> None:
        """Such a loop may only evaluate, perhaps on other fields, so nothing is refused."""
        self._has_own_loop, shapes = True, self.shapes_of(batch)
        with self.precision.scope(), contextlib.suppress(NoRoom):
            if not any(self.reviewer.survey(call, self._state, shapes).error for call in self.steps.calls):
                self.make_room(batch, may_move=not any(cluster.gather(self.state_is_lent)))

    def explaining(self, calls: Sequence[Call], latest: Callable[[], Batch | None]) -> AbstractContextManager[None]:
        """Goes around steps with these functions, and explains a lack of memory. `latest` gives a host's batch."""

        def estimate() -> Estimate:
            batch = None if (on_host := latest()) is None else self.shapes_of(on_host)
            with self.precision.scope():
                return Estimate(self.steps.forward, self._state.shapes(), batch, calls, self.room.description.options)

        return explaining(estimate)

    def say(self, message: str, *args: Any) -> None:
        _log.log(logging.DEBUG if self.quiet else logging.INFO, message, *args)

    def schedule(self, source: Any, batch_size: int | None = None, **order: Any) -> Schedule:
        """Decides which examples form each step. All hosts must call it."""
        native(source).prepare(functools.partial(map_on, self.workers))
        return schedule_for(source, int(batch_size or self.placement.layout.batch_size), self.seed, **order)

    def training_schedule(self, source: Any, **order: Any) -> Schedule:
        """Like `schedule`, but an iterator that is given again keeps its old one, which has read ahead in it."""
        schedule = self.schedule(source, **order)
        if isinstance(schedule, StreamSchedule) and isinstance(schedule.iterable, Iterator):
            if self._unfinished is None or self._unfinished.iterable is not schedule.iterable:
                self._unfinished = schedule
            return self._unfinished
        return schedule

    def loader(self, source: Any, schedule: Schedule, collate: Collate | None, seed: int | None = None) -> Loader:
        with self.precision.scope():
            wide = jax.config.values["jax_enable_x64"]
        return Loader(
            source,
            self.placement,
            seed=self.seed if seed is None else seed,
            workers=self.workers,
            collate=collate,
            one_shape=collate is None and schedule.sampler is None,
            skip_limit=self.tolerance.unreadable_examples,
            wide=wide,
        )

    def place(self, batch: Batch) -> Batch:
        with self.precision.scope():  # It decides whether 64-bit fields keep their width.
            return self.placement.place_rows(batch)

    def shapes_of(self, batch: Batch) -> Batch:
        """What `place` would make of a host's batch, without the values."""
        with self.precision.scope():
            shapes = self.placement.batch_shapes(batch.data, layout_of(batch).batch_size)
        return dataclasses.replace(batch, data=shapes.data, _marks=shapes._marks)

    def placed_batches(self, loader: Loader, schedule: Schedule, epoch: int, unreadable: Unreadable) -> Iterator[Batch]:
        with contextlib.closing(loader.batches(schedule.picks(epoch, until_epoch=epoch + 1))) as batches:
            for loaded in batches:
                unreadable.add(loaded.unreadable)
                self.check_values(self.steps.calls, loaded)
                batch = self.counted([*self.steps.calls, *self.steps.eval_calls], loaded).batch
                if not self._has_own_loop and self.lacks_room(batch):
                    self._make_room_for_own_loop(batch)
                yield self.place(batch)
        unreadable.share()

    def needs_count(self, calls: Sequence[Call], loaded: Loaded) -> bool:
        """Whether these functions must be told how many rows of such a batch are real."""
        key = *calls, *[(field.shape, field.dtype) for field in jax.tree.leaves(loaded.batch)]
        if key not in self._needs_count:
            with self.precision.scope(), waiting_for("a step"):
                self._needs_count[key] = self.reviewer.needs_count(calls, self._state, loaded.batch)
        return self._needs_count[key]

    def counted(self, calls: Sequence[Call], loaded: Loaded) -> Loaded:
        """Adds the number of real rows to a batch, if the functions need it. All hosts must call it."""
        if not self.needs_count(calls, loaded):
            return loaded
        real = sum(cluster.gather(int(loaded.batch.valid.sum()))) if self.tolerance.unreadable_examples else None
        return dataclasses.replace(loaded, batch=with_count(loaded.batch, len(loaded.pick.indices), real))

    def rehearse(self, calls: Sequence[Call], loaded: Loaded, row_counts: set[int]) -> None:
        """Raises now if these functions would be refused on the shortest of the batches to come."""
        rows = min(row_counts, default=0)
        if self.needs_count(calls, loaded) and 0 < rows < loaded.pick.padded_rows:
            with self.precision.scope(), waiting_for("a step"):
                for call in calls:
                    self.reviewer.needs_whole_batch(call, self._state, with_count(loaded.batch, rows))

    def reads(self, calls: Sequence[Call], loaded: Loaded, field: str) -> bool:
        with self.precision.scope():
            return any(self.reviewer.survey(call, self._state, loaded.batch).reads(field) for call in calls)

    def check_values(self, calls: Sequence[Call], loaded: Loaded) -> None:
        """Refuses a token id beyond the model's vocabulary, and a field that was spoilt on its way to the devices."""
        self.reviewer.check_ids(calls, self._state, loaded.batch)
        for change in loaded.changes:
            if (*calls, change.field) not in self._changed_fields and self.reads(calls, loaded, change.field):
                raise InputError(change.message)
            self._changed_fields.add((*calls, change.field))
