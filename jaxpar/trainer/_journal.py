"""What `fit` makes of its steps' metrics: running means, log lines, the history and `metrics.jsonl`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jaxpar.data._samplers import Plan
from jaxpar.metrics._totals import Totals, by_step, check_faults, from_lists, skipped_steps, to_lists
from jaxpar.report._progress import ProgressReport
from jaxpar.report._records import summary
from jaxpar.trainer._outputs import Outputs
from jaxpar.trainer._tolerance import NonFiniteWatch

_log = logging.getLogger("jaxpar")
_READINGS = ("learning_rate", "loss_scale")


@dataclass
class Progress:
    """What a run remembers besides its arrays. It is stored in each checkpoint as JSON.

    Attributes:
        sums: The metrics of the unfinished "epoch" and logging "interval", so that their means survive a resume.
        unfinished: The record of an epoch that the run ended inside. It leaves the history when training goes on.
    """

    epoch: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    sums: dict[str, Any] = field(default_factory=dict)
    unfinished: dict[str, float] | None = None
    skipped_in_a_row: int = 0
    unreadable: list[tuple[int, str]] = field(default_factory=list)
    callbacks: dict[str, Any] = field(default_factory=dict)


class StepLogs(Mapping[str, float]):
    """One step's logs. The step's number is free to read; a metric waits for the devices."""

    def __init__(self, step: int, epoch: int, totals: Totals) -> None:
        self._place, self._on_devices = {"step": step, "epoch": epoch}, totals

    @cached_property
    def _totals(self) -> Totals:
        return by_step(self._on_devices)[0]

    def __getitem__(self, name: str) -> float:
        return self._place[name] if name in self._place else self._totals[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._place, *self._totals])

    def __len__(self) -> int:
        return len(self._place) + len(self._totals)

    def __repr__(self) -> str:
        return repr(dict(self))


class Journal:
    def __init__(
        self,
        progress: Progress,
        step: int,
        *,
        log_every: int,
        watch: NonFiniteWatch,
        report: ProgressReport,
        outputs: Outputs | None,
        quiet: bool,
    ) -> None:
        self._progress, self._step, self._log_every = progress, step, log_every
        self._watch, self._report, self._outputs, self._quiet = watch, report, outputs, quiet
        self._sums: dict[str, Any] = {}
        self._latest: Totals | None = None
        self._epoch = progress.epoch + 1

    def add(self, plans: Sequence[Plan], totals: Totals) -> None:
        """Takes in the steps of the next finished dispatch."""
        each = by_step(totals)[: len(plans)]
        self._report.advance(sum(len(plan.indices) for plan in plans), each[-1], steps=len(plans))
        for plan, step_totals in zip(plans, each, strict=True):
            self._add_step(plan.epoch + 1, step_totals)

    def _add_step(self, epoch: int, totals: Totals) -> None:
        self._step, self._epoch = self._step + 1, epoch
        check_faults(totals)
        self._watch.see(self._step, skipped_steps(totals) > 0)
        if self._latest is None:
            self._sums = {span: from_lists(lists, totals) for span, lists in self._progress.sums.items()}
        self._latest = totals
        for span in ("epoch", "interval"):
            self._sums[span] = self._sums.get(span) + totals
        if self._step % self._log_every == 0:
            record = self._record(epoch, self._sums.pop("interval"))
            self._report.line(record)
            if self._outputs:
                self._outputs.add("train", {**record, "examples_per_second": self._report.examples_per_second()})

    def close_record(self, epoch: int, ends_epoch: bool, extra: Mapping[str, float]) -> dict[str, float]:
        """Adds the epoch's means so far, and `extra`, to the history."""
        record = self._record(epoch, self._sums.pop("epoch") if ends_epoch else self._sums["epoch"]) | dict(extra)
        self._progress.history.append(record)
        if self._outputs:
            self._outputs.add("epoch" if ends_epoch else "eval", record)
        where = f"epoch {epoch}" if ends_epoch else f"step {self._step}"
        _log.log(logging.DEBUG if self._quiet else logging.INFO, "%s  %s", where, summary(record))
        return record

    def update_progress(self) -> None:
        if self._latest is not None:
            self._progress.sums = {span: to_lists(totals) for span, totals in self._sums.items()}
            self._progress.skipped_in_a_row = self._watch.in_a_row
            history = self._progress.history
            # The sums are missing if an error came with an epoch's first step.
            recorded = "epoch" not in self._sums or (bool(history) and history[-1]["step"] == self._step)
            self._progress.unfinished = None if recorded else self._record(self._epoch, self._sums["epoch"])

    def _record(self, epoch: int, totals: Totals) -> dict[str, float]:
        latest: Mapping[str, float] = self._latest or {}
        return {
            "step": self._step,
            "epoch": epoch,
            **totals,
            **{key: latest[key] for key in _READINGS if key in latest},
        }
