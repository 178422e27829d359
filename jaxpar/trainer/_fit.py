"""The training loop: the feed's batches go to the steps, and what is due after each step is done."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar.checkpoint._policy import Score
from jaxpar.cluster._agreement import Ballot, agree, agree_on_batch
from jaxpar.cluster._signals import StopSignals, leave_after
from jaxpar.data._feed import Feed
from jaxpar.report._callbacks import Hooks, Logs
from jaxpar.report._profile import Profile
from jaxpar.report._progress import ProgressReport
from jaxpar.report._time import CALLBACKS, SAVING, VALIDATING, Stopwatch, describe_time
from jaxpar.trainer._engine import Engine
from jaxpar.trainer._journal import Journal, StepLogs
from jaxpar.trainer._queue import TrainQueue
from jaxpar.trainer._saver import NoFolder
from jaxpar.trainer._skips import Skips
from jaxpar.trainer._timetable import Timetable

_log = logging.getLogger("jaxpar")


@dataclass
class Fit:
    """One call of `Trainer.fit`."""

    engine: Engine
    feed: Feed
    journal: Journal
    saver: NoFolder
    hooks: Hooks
    timetable: Timetable
    validate: Callable[[], dict[str, float]] | None
    profile: Profile | None

    def __post_init__(self) -> None:
        self._signals, self._ballot, self._watch = StopSignals(), Ballot(), Stopwatch()
        self._queue = TrainQueue(self.engine, self._watch, self.journal.add)

    def __call__(self) -> None:
        settings = {**self.feed.identity, "validation": self.validate is not None, **vars(self.timetable)}
        agree({"step": self.engine.step, **{name.replace("_", " "): value for name, value in settings.items()}})
        with self._signals:
            with self.saver.claimed(settings):
                if self._begin():
                    self._train()
                    self._end()
            signal = self._ballot.count(self.engine.step, signal=self._signals.received)["signal"]
        if signal:
            _log.warning("Interrupted at step %d. %s", self.engine.step, self.saver.AFTER_A_STOP)
            leave_after(signal)

    def _begin(self) -> bool:
        """Returns whether there is anything to train."""
        step, placement = self.engine.step, self.engine.placement
        self.journal.follow(self.feed)
        if self.feed.is_over:
            self._say("Nothing to train: the run has already taken %d steps (%d epochs).", step, self.feed.epoch)
            return False
        self._call("on_start", {"step": step, "epoch": self.feed.epoch})
        if self._ballot.count(step, stop=self.hooks.stop_asked)["stop"]:
            return False
        self.saver.begin(step)
        self._watch.charge(SAVING)
        self._say(
            "Training on %d %s device(s), %s, %s: %s in %s.",
            *(
                len(placement.devices),
                placement.platform,
                placement.strategy,
                self.engine.precision.describe(placement.platform),
            ),
            *(self.feed.describe(), placement.describe()),
        )
        return True

    def _train(self) -> None:
        first = self.engine.step
        with contextlib.ExitStack() as stack:
            batches = stack.enter_context(contextlib.closing(self.feed.batches()))
            report = ProgressReport(
                "train", first, self.feed.last_step, quiet=self.engine.quiet, flops=self._queue.flops
            )
            stack.enter_context(report)
            skips = Skips(self.engine, self.feed)
            stack.enter_context(self.journal.recording(first, self.timetable.log_every, report, self.saver.log, skips))
            if self.profile:
                stack.callback(self.profile.close)
            stack.callback(self._queue.flush)
            for step, loaded in enumerate(batches, start=first + 1):
                if step == first + 1:
                    agree_on_batch(loaded.plan.indices, loaded.batch.data)
                if self.profile:
                    self.profile.follow(step - 1, self._queue.finish)
                self.journal.unreadable.add(loaded.unreadable)
                self._queue.add(loaded)
                report.total = self.feed.last_step
                if self._after(step, loaded.epoch, loaded.epoch if loaded.ends_epoch else None):
                    break

    def _after(self, step: int, epoch: int, finished_epoch: int | None) -> bool:
        """Does all that is due after a step. Returns whether to stop."""
        stop, watched = self.feed.is_over, self.hooks.has("on_step")
        if watched:
            self._queue.flush()
            self._call("on_step", StepLogs(step, epoch, self._queue.latest))
        validates = self.validate is not None and (stop or self.timetable.validates(step, finished_epoch))
        record = self._close_record(validates, bool(finished_epoch)) if validates or finished_epoch else None
        score = self._score(record) if record else None

        # Hosts must stop and save at the same step, whichever of them has the reason.
        save = self.saver.is_due(step, finished_epoch, score)
        if stop or save or record or watched or self._ballot.is_due(step):
            is_asked = self.hooks.stop_asked or self._signals.received
            votes = self._ballot.count(step, stop=is_asked, save=self.saver.minutes_are_up())
            self.journal.unreadable.share()
            stop, save = stop or bool(votes["stop"]), save or bool(votes["save"])
        if stop or save:
            self._save(score)
        return stop

    def _close_record(self, validates: bool, ends_epoch: bool) -> dict[str, float]:
        self._queue.finish()
        self._watch.warn_if_starved()
        scores = {}
        if validates and self.validate:
            self.feed.pause()
            with doing("validating"):
                scores = self.validate()
            self._watch.charge(VALIDATING)
        record = self.journal.close_record(ends_epoch, scores)
        for hook, due in (("on_eval", validates), ("on_epoch", ends_epoch)):
            if due:
                self._call(hook, record)
        return record

    def _score(self, record: dict[str, float]) -> Score | None:
        try:
            return self.saver.score(record, expects_validation=self.validate is not None)
        except InputError:  # A mistyped metric shouldn't cost the epoch. All hosts get here together.
            self._save(None)
            self.saver.wait()
            raise

    def _save(self, score: Score | None) -> None:
        self._queue.finish()
        self.saver.save(self.engine.state, score, lambda: {**self.journal.stored(), "callbacks": self.hooks.state()})
        self.saver.show(self._watch.seconds)
        self._watch.charge(SAVING)

    def _end(self) -> None:
        self.feed.pause()
        self.saver.wait()
        self._watch.charge(SAVING)
        self.saver.show(self._watch.seconds, now=True)
        self._say("Time: %s.", describe_time(self._watch.seconds))
        self._watch.warn_if_starved()

    def _call(self, hook: str, logs: Logs) -> None:
        if self.hooks.has(hook):
            self.feed.pause()
            with doing(f"running an {hook} callback"):
                self.hooks.call(hook, logs)
            self._watch.charge(CALLBACKS)

    def _say(self, message: str, *args: Any) -> None:
        _log.log(logging.DEBUG if self.engine.quiet else logging.INFO, message, *args)
