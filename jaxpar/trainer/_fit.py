"""The training loop: the feed's batches go to the steps, and what is due after each step is done."""

import contextlib
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxpar import cluster
from jaxpar._activity import doing
from jaxpar._errors import InputError, NonFiniteError
from jaxpar.cluster import Ballot, Preempted, StopSignals, agree, leave_after
from jaxpar.data import Feed, agree_on_batch
from jaxpar.report import (
    CALLBACKS,
    SAVING,
    STEPPING,
    VALIDATING,
    Callbacks,
    Logbook,
    Logs,
    Profile,
    ProgressReport,
    Stopwatch,
    describe_time,
)
from jaxpar.runs import Score
from jaxpar.trainer._engine import Engine
from jaxpar.trainer._journal import Journal, StepLogs
from jaxpar.trainer._queue import TrainQueue
from jaxpar.trainer._run import Fingerprints, Run
from jaxpar.trainer._skips import Skips
from jaxpar.trainer._validation import Timetable, Validation

_QUICK_VALIDATION_SECONDS = 2.0
_MOST_EQUAL_ROLLBACKS = 10
_ALLOW = "To skip fewer than N such steps in a row, use Trainer(tolerance=jaxpar.Tolerance(non_finite_steps=N))."
_log = logging.getLogger("jaxpar")


class _RolledBack(Exception):
    """A callback has restored a checkpoint, so the batches that were coming are no longer the next."""


def progress_of(journal: Journal, callbacks: Callbacks) -> dict[str, Any]:
    """All that a checkpoint holds beside the train state."""
    return {**journal.stored(), "callbacks": callbacks.state()}


@dataclass
class Fit:
    """One call of `Trainer.fit`.

    Attributes:
        run: None for a trainer with no run folder.
        new_feed: Makes a feed that starts at the engine's step.
        provisional: The step of the last save, if that was made before its validation and callbacks.
    """

    engine: Engine
    journal: Journal
    run: Run | None
    logbook: Logbook
    callbacks: Callbacks
    timetable: Timetable
    validate: Validation | None
    new_feed: Callable[[], Feed]
    profile: Profile | None

    def __post_init__(self) -> None:
        self.feed, self.stop_asked = self.new_feed(), False
        self._signals, self._ballot, self._watch = StopSignals(), Ballot(), Stopwatch()
        self._queue = TrainQueue(self.engine, self._watch, self.journal.add)
        self._rollbacks: Counter[tuple[int, int]] = Counter()
        self._rolled_back = False
        self._validation_seconds = math.inf
        self._saved_on_request: int | None = None
        self.provisional: int | None = None

    def __call__(self, fingerprints: Fingerprints) -> None:
        settings = {**self.feed.identity, "validation": self.validate is not None, **vars(self.timetable)}
        agree({"step": self.engine.step, **{name.replace("_", " "): value for name, value in settings.items()}})
        with self._signals:
            with self.run.claimed(settings, fingerprints) if self.run else contextlib.nullcontext():
                self.journal.follow(self.feed)
                self._go_past_fault()
                if self.feed.is_over and self.run:
                    self.run.refuse_changes(validates=bool(self.journal.pending))
                if self.feed.is_over and not self.journal.pending:
                    self._end_at_once()
                else:
                    self._go()
                    if self.run and any(map(self.callbacks.has, ("on_start", "on_step", "on_eval", "on_epoch"))):
                        self.run.note_data(fingerprints)
            signal = self._signal()
        if signal:
            kept = "The run is saved; the same command continues it." if self.run else "Nothing is saved without out."
            _log.warning("Interrupted at step %d. %s", self.engine.step, kept)
            leave_after(signal)

    def _go_past_fault(self) -> None:
        """A run whose last steps were refused mustn't pass for finished when it is started again."""
        if self.journal.fault and self.feed.is_over and self.engine.tolerance.non_finite_steps == 1:
            raise NonFiniteError(
                f"The run has no step left, and it ended with an error. {self.journal.fault} To take those steps "
                f"again, restore an earlier checkpoint or start a new run. {_ALLOW}"
            )
        self.journal.forgive()

    def _stop_at_fault(self) -> None:
        """A step's result is read a few steps late. All steps so far are kept, and no older checkpoint makes room."""
        if not self.journal.fault:
            return
        self._save(None, provisional=True, wait=True)
        cluster.barrier()  # One host's error ends the others, so rank 0 must have made the checkpoint final.
        kept = "is saved" if self.run else "has stopped"
        skipped = int(np.asarray(self.engine.state.skipped))
        raise NonFiniteError(
            f"{self.journal.fault} The run {kept} at step {self.engine.step}, with {skipped} step(s) skipped. {_ALLOW}"
        )

    def _end_at_once(self) -> None:
        is_stored = self.run is not None and self.run.newest is not None
        level = logging.INFO if not self.engine.quiet else logging.WARNING if is_stored else logging.DEBUG
        steps = self.engine.step, self.feed.epoch
        _log.log(level, "Nothing to train: the run has already taken %d steps (%d epochs).", *steps)
        if is_stored and self.logbook.write_page(None):  # A kill had left the page unwritten.
            self.logbook.begin()
            self.logbook.end(interrupted=False)

    def _go(self) -> None:
        interrupted = True
        try:
            if has_begun := self._begin():
                self._train_through_rollbacks()
                self.feed.pause()
            interrupted = bool(self._signal())
            place = {"step": self.engine.step, "epoch": self.journal.epoch}
            self._call("on_end", {**place, "interrupted": float(interrupted)}, follows_rollback=False)
            self.logbook.deliver(self.callbacks.call)
        finally:
            self.logbook.end(interrupted=interrupted)
        if has_begun:
            self.logbook.write_page(self._watch.seconds)
            self.engine.say("Time: %s.", describe_time(self._watch.seconds))
            self._watch.warn_if_starved()

    def _begin(self) -> bool:
        """Returns whether to train."""
        placement = self.engine.placement
        self._call("on_start", {"step": self.engine.step, "epoch": self.feed.epoch}, follows_rollback=False)
        if self._ballot.count(self.engine.step, stop=self.stop_asked)["stop"]:
            if self.run:
                self.run.refuse_changes(validates=False)
            return False
        room = self.engine.room  # With a limit, the first batch may yet change what "auto" has chosen.
        strategy = room.description.options.strategy if room.limit else placement.strategy
        devices, precision = len(placement.devices), self.engine.precision.describe(placement.platform)
        how = f"{devices} {placement.platform} device(s), {strategy}, {precision}"
        self.engine.say("Training on %s: %s in %s.", how, self.feed.describe(), placement.describe())
        return True

    def _train_through_rollbacks(self) -> None:
        while True:
            if self._rolled_back:
                self.feed, self._ballot, self._rolled_back = self.new_feed(), Ballot(), False
                self.journal.follow(self.feed)
            step = self.engine.step
            if self.run:
                self.run.begin(step, self.feed.epoch)
            self.logbook.begin()
            self._watch.charge(SAVING)
            with contextlib.suppress(_RolledBack):
                if self.journal.pending:  # The run was stopped during this step's validation.
                    self._saved_on_request = step
                    stop = self._conclude(step, asks_hosts=True)
                else:
                    stop = self.feed.is_over or bool(self._ballot.count(step, stop=self.stop_asked)["stop"])
                if not stop:
                    self._train(step)
                return

    def _train(self, first: int) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.engine.explaining(self.engine.steps.calls, lambda: self._queue.newest))
            has_hooks = any(map(self.callbacks.has, ("on_step", "on_eval", "on_epoch", "on_log")))
            batches = self.feed.batches(data_may_change=has_hooks or self.validate is not None)
            stack.callback(batches.close)
            report = ProgressReport(
                "train", first, self.feed.last_step, quiet=self.engine.quiet, flops=self._queue.flops
            )
            stack.enter_context(report)
            skips = Skips(self.engine, self.feed)
            stack.enter_context(self.journal.recording(first, self.timetable.log_every, report, skips))
            if self.profile:
                stack.callback(self.profile.close)
            stack.callback(self._queue.flush)
            for step, loaded in enumerate(batches, start=first + 1):
                if step == first + 1:
                    agree_on_batch(loaded.pick.indices, loaded.batch.data)
                    self._queue.rehearse(loaded, self.feed.row_counts(loaded.pick))
                    if self.run:
                        self.run.note_example(loaded.batch.data)
                        self._watch.charge(SAVING)
                if self.profile:
                    self.profile.follow(step - 1, self._queue.finish)
                self.journal.unreadable.add(loaded.unreadable)
                self._queue.add(loaded)
                report.total = self.feed.last_step
                if self._after(step, loaded.epoch, loaded.ends_epoch):
                    break

    def _after(self, step: int, epoch: int, ends_epoch: bool) -> bool:
        """Does all that is due after a step. Returns whether to stop."""
        is_due = self.feed.is_over or self.timetable.validates(step, epoch if ends_epoch else None)
        if (validates := is_due and self.validate is not None) or ends_epoch:
            self._queue.finish()
            self._watch.warn_if_starved()
            self.journal.open_record(validates=validates, ends_epoch=ends_epoch)
        if watched := self.callbacks.has("on_step"):
            self._queue.flush()
            self._call("on_step", StepLogs(step, epoch, self._queue.latest))
        self._stop_at_fault()
        return self._conclude(step, asks_hosts=watched)

    def _conclude(self, step: int, *, asks_hosts: bool) -> bool:
        """Validates if that is pending, and saves if that is due. Returns whether to stop."""
        stop, pending, score, finished_epoch = self.feed.is_over, self.journal.pending, None, None
        if pending:
            finished_epoch = pending["record"]["epoch"] if pending["ends_epoch"] else None
            try:
                score = self._score(self._close_record(step, pending["validates"], finished_epoch))
            except Preempted:
                stop = True
        self._deliver_lines()

        # Hosts must stop and save at the same step, whichever of them has the reason.
        save = self._is_due(step, finished_epoch, score) or self._saved_on_request == step
        if stop or save or pending or asks_hosts or self._ballot.is_due(step):
            is_asked = self.stop_asked or self._signals.received
            votes = self._ballot.count(step, stop=is_asked, save=self._wants_to_save())
            self.journal.unreadable.share()
            stop, save = stop or bool(votes["stop"]), save or bool(votes["save"])
        if stop or save:
            self._queue.finish()
            if stop:
                self.journal.log_unfinished_epoch()
            self._deliver_lines()
            self._stop_at_fault()
            self._save(score, wait=stop)
            if self.logbook.page_is_old:
                self.logbook.write_page(self._watch.seconds)
        return stop

    def _is_due(self, step: int, finished_epoch: int | None, score: Score | None) -> bool:
        return self.run is not None and self.run.is_due(step, finished_epoch, score)

    def _wants_to_save(self) -> bool:
        return self.run is not None and self.run.wants_to_save()

    def _close_record(self, step: int, validates: bool, finished_epoch: int | None) -> dict[str, float]:
        scores = self._validate(step, finished_epoch) if validates and self.validate else None
        is_averaged = self.validate is not None and bool(scores and self.validate.averaged)
        record = self.journal.close_record(scores or {}, averaged=is_averaged)
        self._watch.charge(STEPPING)  # Or logging it would count as a wait for data.
        for hook, due in (("on_eval", scores is not None), ("on_epoch", finished_epoch)):
            if due:
                self._call(hook, record)
        return record

    def _validate(self, step: int, finished_epoch: int | None) -> dict[str, float]:
        """Saves first, so that a kill can't cost the steps so far, unless the last validation was quick."""
        assert self.validate is not None
        is_slow = self._validation_seconds > _QUICK_VALIDATION_SECONDS
        votes = self._ballot.count(step, signal=self._signals.received, save=is_slow or self._wants_to_save())
        if votes["signal"]:
            raise Preempted
        if votes["save"] or self.feed.is_over or self._is_due(step, finished_epoch, None):
            self._save_before_score()
        self.feed.pause()
        began = time.monotonic()
        try:
            with self._interruptible(), doing("validating"):
                scores = self.validate()
        except Exception:
            if cluster.world_size() == 1 and not self._rolled_back:  # Other hosts may be waiting inside a step.
                self._save_before_score()
            raise
        self._validation_seconds = time.monotonic() - began
        self._watch.charge(VALIDATING)
        self._follow_rollback()
        return scores

    def _save_before_score(self) -> None:
        """The save that follows the validation then writes only a new manifest."""
        if self.engine.step not in (self.provisional, self._saved_on_request):
            self._save(None, provisional=True)

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Lets a signal end a validation, and the clock save during it. Hosts vote on both between its batches."""
        ballot, batches = Ballot(), itertools.count()

        def vote() -> None:
            if ballot.is_due(number := next(batches)):
                votes = ballot.count(number, stop=self._signals.received, save=self._wants_to_save())
                if votes["stop"]:
                    raise Preempted
                if votes["save"] and not self._rolled_back:
                    self._save_before_score()

        before, self.engine.between_batches = self.engine.between_batches, vote
        try:
            with self._signals.preempting() if cluster.world_size() == 1 else contextlib.nullcontext():
                yield
        finally:
            self.engine.between_batches = before

    def _score(self, record: dict[str, float]) -> Score | None:
        try:
            return self.run.score(record, self.validate) if self.run else None
        except InputError:  # A mistyped metric shouldn't cost the epoch. All hosts get here together.
            self._save(None, wait=True)
            raise

    def _save(self, score: Score | None, *, provisional: bool = False, wait: bool = False) -> None:
        self._queue.finish()
        if self.run:
            progress = progress_of(self.journal, self.callbacks)
            self.run.save(self.engine.state, score, progress, provisional=provisional, wait=wait)
            self.provisional = self.engine.step if provisional else None
            self._watch.charge(SAVING)

    def save_now(self) -> None:
        """For a callback. The step is saved again once all is done for it, which writes only what has changed."""
        assert self.run is not None
        self._queue.finish()
        self.run.begin(self.engine.step, self.feed.epoch, rewinds=False)
        self._save(None, wait=True)
        self._saved_on_request = self.engine.step

    @contextlib.contextmanager
    def rolling_back(self) -> Iterator[None]:
        """Goes around a callback's restore, and ends a run that keeps making the same one."""
        self._queue.finish()
        left = self.engine.step
        yield
        self._rolled_back, self._saved_on_request, self.provisional = True, None, None
        self._rollbacks[left, self.engine.step] += 1
        if self._rollbacks[left, self.engine.step] > _MOST_EQUAL_ROLLBACKS:
            raise InputError(
                f"A callback keeps going back from step {left} to step {self.engine.step}, and the same steps lead to "
                "the same place. After restore, change something, such as the scalar 'lr_scale', or call stop(). "
                "To end with the best weights, restore in on_end."
            )

    def _follow_rollback(self) -> None:
        if self._rolled_back:
            raise _RolledBack

    def _deliver_lines(self) -> None:
        if self.logbook.undelivered:
            self._queue.flush()
            self.logbook.deliver(self._call)

    def _call(self, hook: str, logs: Logs, *, follows_rollback: bool = True) -> None:
        if self.callbacks.has(hook):
            self.feed.pause()
            with doing(f"running an {hook} callback"):
                self.callbacks.call(hook, logs)
            self._watch.charge(CALLBACKS)
            if follows_rollback:
                self._follow_rollback()

    def _signal(self) -> int:
        return self._ballot.count(self.engine.step, signal=self._signals.received)["signal"]
