"""How fast a run goes: the progress bar, the account of where the time went, and JAX's profiler."""

import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Callable, Mapping, Sequence

import jax
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from jaxpar import cluster
from jaxpar._errors import InputError, check_count
from jaxpar.backend import FlopMeter
from jaxpar.report._records import is_rate
from jaxpar.storage import Location

_log = logging.getLogger("jaxpar")

PHASES = "waiting for data", "compiling", "stepping", "validating", "saving", "callbacks"
WAITING, COMPILING, STEPPING, VALIDATING, SAVING, CALLBACKS = PHASES
_BAR_SECONDS, _LINE_SECONDS = 0.1, 10.0
_STARVED_SHARE, _STARVED_SECONDS = 0.3, 2.0


class ProgressReport:
    """Shows the steps of one `fit`, `evaluate` or `predict`: as a bar on a terminal, and as plain lines elsewhere.

    The first steps include compiling, so they don't count towards the rate.
    """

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
        """Counts finished steps. `metrics` is read only when the bar is redrawn."""
        self.done += steps
        now = time.monotonic()
        if self._began is None:
            self._began, self._flops_before = (now, self.done), self._flops.done if self._flops else 0
        else:
            self._examples += examples
        if self._bar is not None and now - self._shown > _BAR_SECONDS:
            status = self._status(metrics, self.done)
            self._bar.update(self._task, completed=self.done, total=self.total, description=status)
            self._shown = now
        elif metrics is None and now - self._shown > _LINE_SECONDS:
            self.line(None)

    def line(self, record: Mapping[str, float] | None) -> None:
        """Logs the status. It reaches the console only if no bar shows it already."""
        level = logging.DEBUG if self._quiet or ProgressReport._on_screen else logging.INFO
        step = self.done if record is None else int(record["step"])
        _log.log(level, "%s  %s", self._label, self._status(record, step))
        self._shown = time.monotonic()

    def examples_per_second(self) -> float | None:
        return self._examples / (time.monotonic() - self._began[0]) if self._began and self._examples else None

    def _status(self, metrics: Mapping[str, float] | None, step: int) -> str:
        parts = [f"step {step}" if self.total is None else f"step {step}/{self.total}"]
        if metrics is not None:
            parts.append(f"loss {metrics['loss']:.4g}")
            rates = (name for name in metrics if is_rate(name))
            parts += [f"{name.replace('learning_rate', 'lr', 1)} {metrics[name]:.3g}" for name in rates]
        if self._began and (rate := self.examples_per_second()):
            parts.append(f"{rate:,.{0 if rate >= 100 else 1}f} examples/s")
            if self._flops and (flops := self._flops.done - self._flops_before):
                parts.append(self._flops.describe(flops / (time.monotonic() - self._began[0])))
            if self.total is not None:
                per_step = (time.monotonic() - self._began[0]) / (self.done - self._began[1])
                parts.append(f"{datetime.timedelta(seconds=round(per_step * max(self.total - self.done, 0)))} left")
        return "  ".join(parts)


class Stopwatch:
    """Divides the time of a `fit` among the `PHASES`, so that they add up to the whole."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._since, self._warned = time.perf_counter(), False

    def charge(self, phase: str) -> None:
        """Gives `phase` the time since the last call."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._since
        self._since = now

    def warn_if_starved(self) -> None:
        waiting = self.seconds[WAITING]
        if not self._warned and waiting > max(_STARVED_SECONDS, _STARVED_SHARE * (waiting + self.seconds[STEPPING])):
            self._warned = True
            _log.warning(
                "The loader is the limit: the devices waited for data for %.0f%% of the training time. Raise workers, "
                "or make examples cheaper to load.",
                100 * waiting / (waiting + self.seconds[STEPPING]),
            )


def describe_time(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values())
    parts = (f"{phase} {spent:.1f} s ({spent / total:.0%})" for phase, spent in seconds.items() if spent)
    return f"{total:.1f} s: {', '.join(parts)}"


class Profile:
    """Traces a range of steps, for TensorBoard's profile plugin or Perfetto."""

    def __init__(self, steps: Sequence[int], run: Location | None) -> None:
        if not isinstance(steps, Sequence) or len(steps) != 2:
            raise InputError(f"profile must be the first and the last step to trace, like (10, 12), not {steps!r}.")
        check_count("profile's first step", steps[0])
        check_count("profile's last step", steps[1], steps[0])
        if run is None:
            raise InputError("A profile is written into the run folder. Give the trainer one with out=.")
        self._first, self._last = steps
        self._folder, self._tracing, self._traced = run / "tensorboard", False, False
        self._filling = contextlib.ExitStack()

    def follow(self, taken: int, finish_steps: Callable[[], None]) -> None:
        """Starts or stops the trace if that is due once `taken` steps are done."""
        if self._tracing != (self._first - 1 <= taken < self._last):
            finish_steps()
            if self._tracing:
                self._stop()
            else:
                path = self._filling.enter_context(self._folder.filling())
                jax.profiler.start_trace(path, create_perfetto_trace=True)
                self._tracing = self._traced = True

    def close(self) -> None:
        if self._tracing:
            self._stop()
        elif not self._traced:
            _log.warning("No profile was written: this fit took none of the steps %d to %d.", self._first, self._last)

    def _stop(self) -> None:
        self._tracing = False
        with self._filling:
            jax.profiler.stop_trace()
        _log.info("The profile is in %s.", self._folder / "plugins" / "profile")
