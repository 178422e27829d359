"""Gives steps to the devices without waiting for them, and reads their results a little later."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax

from jaxpar._activity import reach_step, waiting_for
from jaxpar.backend import FlopMeter
from jaxpar.data import Loaded
from jaxpar.metrics import Totals
from jaxpar.parallel import Batch, form_of
from jaxpar.report import COMPILING, STEPPING, WAITING, Stopwatch
from jaxpar.steps import TrainState
from jaxpar.trainer._engine import Engine

Work = TypeVar("Work")

_RUN_AHEAD = 2
_LONGEST_HOLD_SECONDS = 1.0


class InFlight(Generic[Work]):
    """Results of dispatched steps, read a few dispatches late.

    By then they are ready, so reading doesn't leave the devices idle, and the host can't run far enough ahead to pile
    up batches in memory.
    """

    def __init__(self, what: str, read: Callable[[Work, Any], None]) -> None:
        self._what, self._read = what, read
        self._queue: deque[tuple[Work, Any]] = deque()

    def add(self, work: Work, result: Any) -> None:
        self._queue.append((work, result))
        self._newest = jax.tree.leaves(result)[0]
        self.drain(keep=_RUN_AHEAD)

    @property
    def is_idle(self) -> bool:
        """Whether the devices have finished all that they were given."""
        return not self._queue or self._newest.is_ready()

    def drain(self, keep: int = 0) -> None:
        while len(self._queue) > keep:
            work, result = self._queue.popleft()
            with waiting_for(self._what):
                for leaf in jax.tree.leaves(result):
                    leaf.block_until_ready()
            self._read(work, result)


class TrainQueue:
    """Takes a `fit`'s batches and moves the engine's state on. Call `flush` before anything else uses that state."""

    def __init__(self, engine: Engine, watch: Stopwatch, read: Callable[[list[Loaded], Totals], None]) -> None:
        self._engine, self._watch = engine, watch
        self._running = InFlight("a train step", read)
        self._held: list[Loaded] = []
        self._held_since = 0.0
        self._form: Any = None
        self._stretch: dict[Any, int] = {}
        self._compiled: set[Any] = set()
        self.latest: Totals | None = None
        self.newest: Batch | None = None
        self.flops = FlopMeter(engine.placement.devices)
        reach_step(engine.step)

    def rehearse(self, loaded: Loaded, row_counts: set[int]) -> None:
        """Traces the losses for such batches unless that was done before, and counts the time as compiling."""
        self._charge_loading()
        self._engine.rehearse(self._engine.steps.calls, loaded, row_counts)
        self._watch.charge(COMPILING)

    def add(self, loaded: Loaded) -> None:
        self._engine.check_values(self._engine.steps.calls, loaded)
        self.newest = loaded.batch
        # A form with a count never matches, so each such batch gets one.
        if (form := form_of(loaded.batch)) != self._form:
            self.rehearse(loaded, set())
            form = form_of((loaded := self._engine.counted(self._engine.steps.calls, loaded)).batch)
        if form != self._form:
            self.flush()
            if self._engine.lacks_room(loaded.batch):
                self._running.drain()
                self._watch.charge(WAITING)
                self._engine.make_room(loaded.batch)
                self._watch.charge(COMPILING)
            if form not in self._stretch:
                self._watch.charge(WAITING)
                with waiting_for("a train step"), self._engine.precision.scope():
                    self._stretch[form] = self._engine.steps.dispatcher.room(self._engine.state, loaded.batch)
                self._watch.charge(COMPILING)
            self._form = form
        if not self._held:
            self._held_since = time.monotonic()
        self._held.append(loaded)
        reach_step(self._engine.step + len(self._held))
        if len(self._held) == self._stretch[form] or time.monotonic() - self._held_since > _LONGEST_HOLD_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Hands all batches to the devices."""
        held, self._held = self._held, []
        if not held:
            return
        state: TrainState = self._engine.state
        self._charge_loading()
        with waiting_for("a train step"), self._engine.precision.scope():
            state, self.latest = self._engine.steps.dispatcher.run(
                state, [each.batch for each in held], self._stretch[self._form]
            )
        self._engine.advance(state, len(held))
        step, place = self._engine.steps.train, self._engine.place
        self.flops.add(self._form, len(held), lambda: step.trace(state, place(held[0].batch)).jaxpr)
        if self._form not in self._compiled:
            self._compiled.add(self._form)
            self._watch.charge(COMPILING)
        self._running.add(held, self.latest)
        self._watch.charge(STEPPING)

    def _charge_loading(self) -> None:
        """Loading costs nothing while the devices are still busy."""
        self._watch.charge(WAITING if self._running.is_idle else STEPPING)

    def finish(self) -> None:
        """Waits for all steps, and reads their results."""
        self.flush()
        self._running.drain()
        self._watch.charge(STEPPING)
