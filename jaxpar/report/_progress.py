"""A progress bar on a terminal, and plain lines anywhere else."""

import datetime
import logging
import sys
import time
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from jaxpar import cluster
from jaxpar.backend import FlopMeter

_log = logging.getLogger("jaxpar")
_BAR_SECONDS = 0.1
_LINE_SECONDS = 10.0


class ProgressReport:
    """Follows one pass or one `fit`. The first dispatch, which compiles, doesn't count towards the rate."""

    _on_screen = False  # A validation inside `fit` leaves the terminal to the training's bar.

    def __init__(
        self, label: str, done: int, total: int | None, *, quiet: bool, flops: FlopMeter | None = None
    ) -> None:
        self._flops, self._flops_before = flops, 0.0
        self._label, self.done, self.total, self._quiet = label, done, total, quiet
        self._began: tuple[float, int] | None = None
        self._examples = 0
        self._shown = time.monotonic()
        self._bar: Progress | None = None

    def __enter__(self) -> "ProgressReport":
        if not (self._quiet or ProgressReport._on_screen) and cluster.rank() == 0 and sys.stderr.isatty():
            columns = TextColumn(self._label), BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
            console = Console(file=sys.stderr)
            self._bar = Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty())
            self._task = self._bar.add_task("compiling", total=self.total, completed=self.done)
            self._bar.start()
            ProgressReport._on_screen = True
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()
            ProgressReport._on_screen = False

    def advance(self, examples: int, metrics: Mapping[str, float] | None = None, *, steps: int = 1) -> None:
        """Counts a finished dispatch. `metrics` is read only when the bar is redrawn."""
        self.done += steps
        now = time.monotonic()
        if self._began is None:
            self._began, self._flops_before = (now, self.done), self._flops.done if self._flops else 0
        else:
            self._examples += examples
        if self._bar is not None and now - self._shown > _BAR_SECONDS:
            self._bar.update(
                self._task, completed=self.done, total=self.total, description=self._status(metrics, self.done)
            )
            self._shown = now
        elif metrics is None and now - self._shown > _LINE_SECONDS:
            self.line(None)

    def line(self, record: Mapping[str, float] | None) -> None:
        """Logs the status. It reaches the console only if no bar shows it already."""
        level = logging.DEBUG if self._quiet or ProgressReport._on_screen else logging.INFO
        _log.log(
            level, "%s  %s", self._label, self._status(record, self.done if record is None else int(record["step"]))
        )
        self._shown = time.monotonic()

    def examples_per_second(self) -> float | None:
        return self._examples / (time.monotonic() - self._began[0]) if self._began and self._examples else None

    def _status(self, metrics: Mapping[str, float] | None, step: int) -> str:
        parts = [f"step {step}" if self.total is None else f"step {step}/{self.total}"]
        if metrics is not None:
            parts.append(f"loss {metrics['loss']:.4g}")
            if "learning_rate" in metrics:
                parts.append(f"lr {metrics['learning_rate']:.3g}")
        if self._began and (rate := self.examples_per_second()):
            parts.append(f"{rate:,.{0 if rate >= 100 else 1}f} examples/s")
            if self._flops and (flops := self._flops.done - self._flops_before):
                parts.append(self._flops.describe(flops / (time.monotonic() - self._began[0])))
            if self.total is not None:
                per_step = (time.monotonic() - self._began[0]) / (self.done - self._began[1])
                parts.append(f"{datetime.timedelta(seconds=round(per_step * max(self.total - self.done, 0)))} left")
        return "  ".join(parts)
