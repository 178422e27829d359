"""The training loop."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxpar._activity import doing, waiting_for
from jaxpar._errors import InputError, check_count
from jaxpar.checkpoint._policy import Score
from jaxpar.cluster._agreement import Ballot, agree, agree_on_batch
from jaxpar.cluster._signals import StopSignals, leave_after
from jaxpar.data._batch import STRETCH_STEPS
from jaxpar.data._loader import Collate, Loaded
from jaxpar.data._samplers import Plan, Schedule
from jaxpar.metrics._totals import Totals
from jaxpar.report._callbacks import Callbacks, Logs
from jaxpar.report._profile import Profile
from jaxpar.report._progress import ProgressReport
from jaxpar.report._time import CALLBACKS, COMPILING, SAVING, STEPPING, VALIDATING, WAITING, Stopwatch, describe_time
from jaxpar.steps._state import TrainState
from jaxpar.trainer._engine import Engine, InFlight
from jaxpar.trainer._journal import Journal, Progress, StepLogs
from jaxpar.trainer._saver import Saver
from jaxpar.trainer._tolerance import NonFiniteWatch, Unreadable

_log = logging.getLogger("jaxpar")


@dataclass
class Run:
    """All of a trainer that changes. The host counts the steps too, so that asking doesn't wait for the devices."""

    state: TrainState
    progress: Progress
    step: int | None = 0
    stop_asked: bool = False
    epoch_steps: int | None = None  # In the latest `fit`.

    def steps_taken(self) -> int:
        if self.step is None:
            self.step = int(np.asarray(self.state.step))
        return self.step


@dataclass(frozen=True)
class Timetable:
    epochs: int | None
    steps: int | None
    log_every: int
    val_every_steps: int | None
    val_every_epochs: int | None

    def __post_init__(self) -> None:
        if self.epochs is None and self.steps is None:
            raise InputError("fit needs to know when to stop. Pass epochs=, steps= or both.")
        for name in ("epochs", "steps"):
            check_count(name, getattr(self, name), 0, optional=True)
        for name in ("log_every", "val_every_steps", "val_every_epochs"):
            check_count(name, getattr(self, name), optional=name != "log_every")

    def steps_left(self, step: int, epoch: int, number: int, epoch_steps: int) -> int:
        """An estimate if a sampler's epochs differ in length, but 0 exactly when the run is over."""
        by_epochs = [] if self.epochs is None else [(self.epochs - epoch) * epoch_steps - number]
        return max(0, min(by_epochs + ([] if self.steps is None else [self.steps - step])))

    def validates(self, step: int, finished_epoch: int | None) -> bool:
        by_steps = self.val_every_steps and step % self.val_every_steps == 0
        return bool(
            by_steps or (finished_epoch and self.val_every_epochs and finished_epoch % self.val_every_epochs == 0)
        )


@dataclass
class Fit:
    """One call of `Trainer.fit`."""

    trainer: Any
    run: Run
    engine: Engine
    callbacks: Callbacks
    saver: Saver | None
    source: Any
    schedule: Schedule
    collate: Collate | None
    timetable: Timetable
    validate: Callable[[], dict[str, float]] | None
    profile: Profile | None

    def __post_init__(self) -> None:
        known = dict(self.run.progress.unreadable)
        self.unreadable = Unreadable(self.engine.tolerance.unreadable_examples, known)
        self._signals, self._ballot = StopSignals(), Ballot()
        self._watch = Stopwatch()
        self._shapes_seen: set[tuple[tuple[int, ...], ...]] = set()

    def __call__(self) -> None:
        settings = {
            "data_length": self.schedule.length,
            "epoch_steps": len(self.schedule.epoch(0)),
            "shuffle": self.schedule.shuffle,
            "drop_last": self.schedule.drop_last,
            "validation": self.validate is not None,
            **vars(self.timetable),
        }
        agree({"step": self.run.steps_taken(), **{name.replace("_", " "): value for name, value in settings.items()}})
        with self._signals:
            with self.saver.claimed(settings) if self.saver else contextlib.nullcontext():
                self._train()
            signal = self._ballot.count(self.run.steps_taken(), signal=self._signals.received)["signal"]
        if signal:
            saved = (
                "The run is saved; the same command continues it." if self.saver else "Nothing is saved without out."
            )
            _log.warning("Interrupted at step %d. %s", self.run.steps_taken(), saved)
            leave_after(signal)

    def _train(self) -> None:
        run, engine = self.run, self.engine
        step = run.steps_taken()
        epoch, number = self.schedule.locate(step)
        earlier, run.epoch_steps = run.epoch_steps, len(self.schedule.epoch(0))
        if step and earlier not in (None, run.epoch_steps):
            _log.warning(
                "An epoch now has %d steps, not %d, so the %d steps taken count as %d epochs. To count from 0, make a "
                "new Trainer from trainer.model.",
                *(run.epoch_steps, earlier, step, epoch),
            )
        if self.validate is None:
            self.callbacks.warn_if_unvalidated()
        left = self.timetable.steps_left(step, epoch, number, len(self.schedule.epoch(epoch)))
        run.progress.epoch, run.stop_asked = epoch, False
        if not left:
            self._say("Nothing to train: the run has already taken %d steps (%d epochs).", step, epoch)
            return
        self.callbacks.call("on_start", self.trainer, {"step": step, "epoch": epoch})
        if self._ballot.count(step, stop=run.stop_asked)["stop"]:
            return
        if self.saver:
            self.saver.begin(step)
            self._watch.charge(SAVING)
        self._announce()

        plans = self.schedule.plans(epoch, number, until_epoch=self.timetable.epochs)
        plans = itertools.islice(plans, None if self.timetable.steps is None else self.timetable.steps - step)
        batches = self._load(plans, step)
        self._watch.charge(COMPILING)
        with contextlib.closing(batches), ProgressReport("train", step, step + left, quiet=engine.quiet) as report:
            self._open_journal(report)
            try:
                for count, loaded in enumerate(batches):
                    if count == 0:
                        agree_on_batch(loaded.plan.indices, loaded.batch.data)
                    if self._take_step(loaded, report):
                        break
            finally:
                self._journal.update_progress()
                if self.profile:
                    self.profile.close()
        self._finish()

    def _finish(self) -> None:
        if self.saver:
            self.saver.wait()
            self._watch.charge(SAVING)
            if self.saver.outputs:
                self.saver.outputs.write_page(self._watch.seconds)
        self._say("Time: %s.", describe_time(self._watch.seconds))
        self._watch.warn_if_starved()

    def _load(self, plans: Iterator[Plan], step: int) -> Generator[Loaded, None, None]:
        loader = self.engine.loader(self.source, self.schedule, self.collate)
        self._stretched = False
        if loader.can_stretch and not hasattr(self.schedule.sampler, "padded_rows"):
            first = next(plans)
            plans = itertools.chain([first], plans)
            [sample] = loader.batches([first])
            self._stretched = self.engine.steps.is_short(self.run.state, sample.batch)
        return loader.stretches(self._groups(plans, step)) if self._stretched else loader.batches(plans)

    def _groups(self, plans: Iterator[Plan], taken: int) -> Iterator[list[Plan]]:
        """Runs of steps with nothing due between them."""
        group: list[Plan] = []
        for step, plan in enumerate(plans, start=taken + 1):
            group.append(plan)
            due = (
                self.timetable.validates(step, None)
                or (self.saver and self.saver.is_due_by_steps(step))
                or (self.profile and self.profile.changes_after(step))
            )
            if due or plan.ends_epoch or self.callbacks.hooks["on_step"] or len(group) == STRETCH_STEPS:
                yield group
                group = []
        if group:
            yield group

    def _open_journal(self, report: ProgressReport) -> None:
        limit, progress = self.engine.tolerance.non_finite_steps, self.run.progress
        self._journal = Journal(
            progress,
            self.run.steps_taken(),
            log_every=self.timetable.log_every,
            watch=NonFiniteWatch(limit, progress.skipped_in_a_row, scales_loss=self.run.state.loss_scale is not None),
            report=report,
            outputs=self.saver.outputs if self.saver else None,
            quiet=self.engine.quiet,
        )
        self._running: InFlight[Totals] = InFlight(
            "a train step", lambda loaded, totals: self._journal.add(loaded.plans, totals)
        )

    def _dispatch(self, loaded: Loaded) -> Totals:
        run, steps, watch = self.run, self.engine.steps, self._watch
        # Loading costs nothing while the devices are still busy.
        watch.charge(WAITING if self._running.is_idle else STEPPING)
        if self.profile:
            self.profile.follow(run.steps_taken(), self._running.drain)
        with waiting_for("a train step"):
            if self._stretched:
                run.state, totals = steps.train_stretch(run.state, loaded.batch, np.int32(len(loaded.plans)))
            else:
                run.state, totals = steps.train(run.state, loaded.batch)
        if (shapes := tuple(array.shape for array in jax.tree.leaves(loaded.batch))) not in self._shapes_seen:
            self._shapes_seen.add(shapes)
            watch.charge(COMPILING)
        return totals

    def _take_step(self, loaded: Loaded, report: ProgressReport) -> bool:
        """One step or stretch, and all that is due after it. Returns whether to stop."""
        run, plan, watch = self.run, loaded.plan, self._watch
        self.unreadable.add(loaded.unreadable)
        step = run.steps_taken() + len(loaded.plans)
        totals = self._dispatch(loaded)
        run.step, run.progress.epoch = step, plan.epoch + plan.ends_epoch
        self._running.add(loaded, totals)
        watch.charge(STEPPING)
        if self.callbacks.hooks["on_step"]:
            self._call("on_step", StepLogs(step, plan.epoch + 1, totals))

        left = self.timetable.steps_left(step, plan.epoch, plan.number + 1, plan.epoch_steps)
        report.total = step + left
        finished_epoch = plan.epoch + 1 if plan.ends_epoch else None
        validates = self.validate is not None and (not left or self.timetable.validates(step, finished_epoch))
        record = self._close_record(plan, validates) if validates or plan.ends_epoch else None

        score = self._score(record) if record else None

        # Hosts must stop and save at the same step, whichever of them has the reason.
        stop, save = not left, self.saver is not None and self.saver.is_due(step, finished_epoch, score)
        if stop or save or record or self.callbacks.hooks["on_step"] or self._ballot.is_due(step):
            minutes_are_up = self.saver is not None and self.saver.minutes_are_up()
            votes = self._ballot.count(step, stop=run.stop_asked, signal=self._signals.received, save=minutes_are_up)
            self.unreadable.share()
            stop = stop or bool(votes["stop"] or votes["signal"])
            save = save or stop or bool(votes["save"])
        if stop or save:
            self._running.drain()
        watch.charge(STEPPING)
        if stop or save:
            self._save(score)
        return stop

    def _score(self, record: dict[str, float]) -> Score | None:
        try:
            return self.saver.score(record, expects_validation=self.validate is not None) if self.saver else None
        except InputError:  # A mistyped metric shouldn't cost the epoch. All hosts get here together.
            assert self.saver is not None
            self._save(None)
            self.saver.wait()
            raise

    def _save(self, score: Score | None) -> None:
        """Brings the progress up to date, and stores it with the state if there is a folder."""
        run = self.run
        self._journal.update_progress()
        run.progress.unreadable = sorted(self.unreadable.reasons.items())
        if self.saver:
            run.progress.callbacks = self.callbacks.state()
            self.saver.save(run.steps_taken(), run.state, score, run.progress)
            if self.saver.outputs:
                self.saver.outputs.refresh_page(self._watch.seconds)
            self._watch.charge(SAVING)

    def _call(self, hook: str, logs: Logs) -> None:
        with doing(f"running an {hook} callback"):
            self.callbacks.call(hook, self.trainer, logs)
        self._watch.charge(CALLBACKS)

    def _close_record(self, plan: Plan, validates: bool) -> dict[str, float]:
        self._running.drain()
        self.unreadable.share()
        self._watch.charge(STEPPING)
        self._watch.warn_if_starved()
        extra = {"unreadable": float(len(self.unreadable.reasons))} if self.engine.tolerance.unreadable_examples else {}
        if validates and self.validate:
            with doing("validating"):
                extra |= self.validate()
            self._watch.charge(VALIDATING)
        record = self._journal.close_record(plan.epoch + 1, plan.ends_epoch, extra)
        for hook, due in (("on_eval", validates), ("on_epoch", plan.ends_epoch)):
            if due and self.callbacks.hooks[hook]:
                self._call(hook, record)
        return record

    def _announce(self) -> None:
        strategy = self.engine.strategy
        layout = strategy.layout
        self._say(
            "Training on %d %s device(s), %s, %s: %d examples in batches of %d (%d x %d rows per device%s).",
            layout.devices,
            strategy.devices[0].platform,
            strategy.name,
            self.engine.precision.name,
            self.schedule.length,
            layout.batch_size,
            layout.microbatches,
            layout.device_share,
            f", {layout.slots - layout.batch_size} of padding in all" if layout.slots > layout.batch_size else "",
        )

    def _say(self, message: str, *args: Any) -> None:
        _log.log(logging.DEBUG if self.engine.quiet else logging.INFO, message, *args)
