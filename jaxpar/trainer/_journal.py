"""The one owner of a run's progress: its epochs, its history, and the running means of its steps' metrics."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from jaxpar import metrics
from jaxpar._errors import InputError
from jaxpar.data import Feed, Loaded
from jaxpar.metrics import Totals
from jaxpar.report import ProgressReport, summary
from jaxpar.runs import History
from jaxpar.trainer._skips import Skips
from jaxpar.trainer._tolerance import Tolerance, Unreadable

_log = logging.getLogger("jaxpar")

Log = Callable[[str, Mapping[str, Any]], None]


@dataclass
class _Progress:
    """The part of a run's progress that each checkpoint holds, as JSON.

    Attributes:
        sums: The metrics of the unfinished "epoch" and logging "interval", so that their means survive a resume.
        unfinished: The record of an epoch that the run ended inside. It leaves the history when training goes on.
        position: Where the feed of training batches stands.
        pending: The step's "record" while it waits for the validation and the callbacks, and whether that
            "validates" and "ends_epoch". A run that resumes there does those first.
        fault: The non-finite step that the run has stopped for, until it goes on.
    """

    epoch: int = 0
    sums: dict[str, Any] = field(default_factory=dict)
    unfinished: dict[str, float] | None = None
    skipped_in_a_row: int = 0
    unreadable: list[tuple[int, str]] = field(default_factory=list)
    position: dict[str, Any] | None = None
    pending: dict[str, Any] | None = None
    fault: str | None = None


def _with_own(record: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Adds numbers of jaxpar's own, which give way to a metric of the same name."""
    return {**record, **{f"jaxpar/{name}" if name in record else name: value for name, value in own.items()}}


class StepLogs(Mapping[str, float]):
    """One step's logs. The step's number is free to read; a metric waits for the devices."""

    def __init__(self, step: int, epoch: int, totals: Any) -> None:
        self._place, self._on_devices = {"step": step, "epoch": epoch}, totals

    @cached_property
    def _totals(self) -> Mapping[str, float]:
        totals = metrics.by_step(self._on_devices)[0]
        return _with_own(totals, metrics.gradient_norms(totals))

    def __getitem__(self, name: str) -> float:
        return self._place[name] if name in self._place else self._totals[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._place, *self._totals])

    def __len__(self) -> int:
        return len(self._place) + len(self._totals)

    def __repr__(self) -> str:
        return repr(dict(self))


class Journal:
    """Adds up the steps' metrics into records, which go to the history and to `log`.

    Attributes:
        unreadable: The training examples that couldn't be read, and were left out.
    """

    def __init__(self, tolerance: Tolerance, history: History, log: Log, *, quiet: bool) -> None:
        self._tolerance, self._history, self._log = tolerance, history, log
        self._level = logging.DEBUG if quiet else logging.INFO
        self._identity: dict[str, Any] | None = None
        self.load({})

    def load(self, stored: Mapping[str, Any]) -> None:
        known = {each.name for each in fields(_Progress)}
        self._progress = _Progress(**{name: value for name, value in stored.items() if name in known})
        self._history.load(stored)
        self.unreadable = Unreadable(self._tolerance.unreadable_examples, dict(self._progress.unreadable))
        self._feed: Feed | None = None
        self._latest: Totals | None = None

    def stored(self) -> dict[str, Any]:
        self._settle()
        return vars(self._progress) | self._history.stored()

    @property
    def epoch(self) -> int:
        return self._feed.epoch if self._feed else self._progress.epoch

    @property
    def position(self) -> dict[str, Any] | None:
        return self._feed.position if self._feed else self._progress.position

    @property
    def pending(self) -> dict[str, Any] | None:
        return self._progress.pending

    @property
    def fault(self) -> str | None:
        return self._progress.fault

    def forgive(self) -> None:
        self._progress.fault = None

    def history(self) -> list[dict[str, float]]:
        """The record of each epoch and validation so far. All hosts must call this together."""
        return self._history.records() + ([dict(self._progress.unfinished)] if self._progress.unfinished else [])

    def follow(self, feed: Feed) -> None:
        """From now on, this feed counts the epochs."""
        if self._identity is not None:
            feed.follow(self._identity)
        self._identity, self._progress.epoch = feed.identity, feed.epoch
        self._feed = None if feed.is_over else feed

    @contextlib.contextmanager
    def recording(self, step: int, log_every: int, report: ProgressReport, skips: Skips) -> Iterator[None]:
        """Inside, `add` takes the steps that follow `step`."""
        self._step, self._log_every, self._report, self._skips = step, log_every, report, skips
        try:
            yield
        finally:
            self._settle()
            self._feed = self._latest = None

    def add(self, steps: Sequence[Loaded], totals: Totals) -> None:
        """Takes in the next steps that the devices have finished."""
        each = metrics.by_step(totals)[: len(steps)]
        self._report.advance(sum(len(loaded.pick.indices) for loaded in steps), each[-1], steps=len(steps))
        for loaded, step_totals in zip(steps, each, strict=True):
            self._add_step(loaded, step_totals)

    def _add_step(self, loaded: Loaded, totals: Totals) -> None:
        self._step, self._step_epoch, progress = self._step + 1, loaded.epoch, self._progress
        metrics.check_faults(totals)
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if metrics.skipped_steps(totals) else 0
        if progress.skipped_in_a_row:
            self._skips.see(self._step, loaded, progress.skipped_in_a_row, metrics.readings(totals).get("loss_scale"))
            progress.fault = self._skips.fault
        if self._latest is None:
            self._sums: dict[str, Any] = {
                span: metrics.from_vectors(sums, totals) for span, sums in progress.sums.items()
            }
            progress.sums = {}
        self._latest = totals
        for span in ("epoch", "interval"):
            self._sums[span] = metrics.add_into(self._sums.get(span), totals)
        if self._step % self._log_every == 0:
            record = self._record(self._sums.pop("interval"))
            self._report.line(record)
            own = {**metrics.gradient_norms(totals), "examples_per_second": self._report.examples_per_second()}
            self._log("train", _with_own(record, own))

    def open_record(self, *, validates: bool, ends_epoch: bool) -> None:
        """Starts a record with the epoch's means so far. All steps must have been added."""
        record = self._record(self._sums.pop("epoch") if ends_epoch else self._sums["epoch"])
        self._progress.pending = {"record": record, "validates": validates, "ends_epoch": ends_epoch}

    def close_record(self, scores: Mapping[str, float], *, averaged: bool = False) -> dict[str, float]:
        """Completes the open record with a validation's `scores`, and adds it to the history.

        `averaged` says that they are those of the averaged weights.
        """
        assert self._progress.pending is not None
        record, ends_epoch = dict(self._progress.pending["record"]), self._progress.pending["ends_epoch"]
        if self._tolerance.unreadable_examples:
            self.unreadable.share()
            record["unreadable"] = float(len(self.unreadable.reasons))
        if clashes := sorted(record.keys() & scores.keys()):
            raise InputError(f"The loss's metric {clashes[0]!r} has the name of a validation's result. Rename it.")
        record |= scores
        self._history.recent.append(record)
        self._progress.pending = self._progress.unfinished = None
        self._log("epoch" if ends_epoch else "eval", record)
        where = f"epoch {record['epoch']}" if ends_epoch else f"step {record['step']}"
        whose = "  (val scores the averaged weights)" if averaged and scores else ""
        _log.log(self._level, "%s  %s%s", where, summary(record), whose)
        return record

    def log_unfinished_epoch(self) -> None:
        """Logs the epoch's means so far, when `fit` stops at a step that has no record."""
        self._settle()
        if (record := self._progress.unfinished) and not self._progress.pending:
            self._log("end", record)
            _log.log(self._level, "step %d  %s", record["step"], summary(record))

    def _settle(self) -> None:
        """Brings the stored form up to date."""
        progress = self._progress
        progress.epoch, progress.unreadable = self.epoch, sorted(self.unreadable.reasons.items())
        progress.position = self.position
        if self._latest is not None:
            progress.sums = {span: metrics.to_vectors(totals) for span, totals in self._sums.items()}
            # The sums are missing if an error came with an epoch's first step.
            recorded = "epoch" not in self._sums or [self._step] == [x["step"] for x in self._history.recent[-1:]]
            progress.unfinished = None if recorded else self._record(self._sums["epoch"])

    def _record(self, totals: Totals) -> dict[str, float]:
        assert self._latest is not None
        return {"step": self._step, "epoch": self._step_epoch, **totals, **metrics.readings(self._latest)}
