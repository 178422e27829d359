"""The one way from a record of metrics to everything that shows it.

The trainer's journal makes the records. The logbook writes each to `metrics.jsonl`, TensorBoard and the trackers, keeps
it for the `on_log` callbacks, and draws `report.html` from `metrics.jsonl`.
"""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxpar import cluster
from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar.report._callbacks import Callbacks
from jaxpar.report._page import page, read_runs
from jaxpar.report._records import METRICS, as_line, record_in, start_of_lines_after, summary
from jaxpar.report._summary import write_time
from jaxpar.report._tensorboard import EventFile
from jaxpar.storage import Confirm, Location, Log

_log = logging.getLogger("jaxpar")

_MANY_VALUES = 100_000
_PAGE_SECONDS = 300


def own_record(values: Mapping[str, float], step: int) -> dict[str, float]:
    if not isinstance(values, Mapping):
        raise InputError(f"log takes a dict of numbers, such as {{'bleu': 0.3}}, not a {type(values).__name__}.")
    record: dict[str, float] = {"step": step}
    for name, value in values.items():
        if not isinstance(name, str) or name in ("", "step", "kind"):
            raise InputError(f"A logged number can't be named {name!r}. Use text other than 'step' and 'kind'.")
        if (number := np.asarray(value)).shape or number.dtype.kind in "OSUc":
            raise InputError(f"log takes single numbers, but {name!r} is {value!r:.60}.")
        record[name] = float(number)
    return record


class Logbook:
    """Every host has one, but only rank 0's writes files and feeds trackers.

    Attributes:
        confirm: Raises if another job has taken the run folder over. Whoever claims the folder sets it.
        undelivered: The records that the `on_log` callbacks haven't seen yet.
    """

    def __init__(self, folder: Location | None, callbacks: Callbacks, config: Mapping[str, Any]) -> None:
        self._folder, self._config = folder if cluster.rank() == 0 else None, config
        self._trackers = callbacks.trackers if cluster.rank() == 0 else []
        self.confirm: Confirm = lambda: None
        self._metrics = self._folder and Log(self._folder, METRICS, lambda: self.confirm())
        self._events: EventFile | None = None
        self._is_watched, self._is_open, self._has_warned = callbacks.has("on_log"), False, False
        self._page_written = time.monotonic()
        self.undelivered: list[dict[str, Any]] = []

    def add(self, kind: str, record: Mapping[str, Any]) -> None:
        """`kind` is "train" for a logging interval, "epoch", "eval", or "log" for the user's own values."""
        self.open_trackers()
        if len(record) > _MANY_VALUES and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Each logged line has %d numbers, such as %r, which is slow and fills the disk. "
                "Give that metric a finish= that reduces it.",
                *(len(record), list(record)[len(record) // 2]),
            )
        if self._folder and self._metrics:
            self._metrics.append(f"{as_line(kind, record)}\n".encode())
            self._events = self._events or EventFile(self._folder / "tensorboard", None)
            self._events.add(kind, record)
        for tracker in self._trackers:
            tracker._add(kind, record)
        if kind == "log":
            _log.debug("step %d  %s", record["step"], summary(record))
        if self._is_watched:
            self.undelivered.append({**record, "kind": kind})

    def deliver(self, call: Callable[[str, Mapping[str, Any]], None]) -> None:
        """Hands the new records to `on_log`. What that logs doesn't come back to it, or this would never end."""
        lines, self.undelivered = self.undelivered, []
        was_watched, self._is_watched = self._is_watched, False
        try:
            for line in lines:
                call("on_log", line)
        finally:
            self._is_watched = was_watched

    def rewind(self, step: int, *, is_validating: bool) -> None:
        """Moves the lines from after `step` to `logs/`, since those steps are about to be taken and logged again.

        With `is_validating`, the step's own record and all that follows it are moved too.
        """
        if not (self._folder and self._metrics):
            return
        self.close_files()
        self._events, self._page_written = EventFile(self._folder / "tensorboard", step), time.monotonic()
        self._metrics.pin()
        if not (start := start_of_lines_after(self._metrics, step - is_validating)):
            return
        superseded, kept, last = Log(self._folder / "logs", "metrics-superseded.jsonl", self.confirm), [], step
        for _, line in self._metrics.lines(start):
            record, line = record_in(line), line.removesuffix(b"\n") + b"\n"
            if is_validating and record and record["step"] == step and record["kind"] in ("epoch", "eval"):
                last = step - 1
            if record and record["step"] <= last:
                kept.append(line)
            elif line.strip():
                superseded.append(line)
        superseded.close()
        self._metrics.cut(start)
        self._metrics.pin()
        self._metrics.append(b"".join(kept))

    def flush(self) -> None:
        """Returns once the files hold every record. A checkpoint is made final only after that."""
        for file in self._files():
            file.flush()

    def close_files(self) -> None:
        for file in self._files():
            file.close()

    def _files(self) -> list[Log]:
        return [file for file in (self._metrics, self._events and self._events.file) if file]

    def open_trackers(self) -> None:
        for tracker in self._trackers if not self._is_open else ():
            tracker._open(self._folder, self._config)
        self._is_open = True

    def close_trackers(self, *, interrupted: bool) -> None:
        for tracker in self._trackers if self._is_open else ():
            tracker._close(interrupted)
        self._is_open = False

    @property
    def page_is_old(self) -> bool:
        return time.monotonic() - self._page_written > _PAGE_SECONDS

    def write_page(self, seconds: Mapping[str, float] | None) -> bool:
        """Brings `report.html` up to date, and returns whether it had to. `seconds` are those of the running `fit`."""
        if not self._folder:
            return False
        self._page_written, file = time.monotonic(), self._folder / "report.html"
        try:
            with doing("writing the report", patient=True):
                self.flush()
                if seconds is not None:
                    write_time(self._folder, seconds)
                runs = read_runs([self._folder])
                content = page(runs).encode()
                if seconds is None and file.exists() and file.read() == content:
                    return False
                runs[self._folder.name].overview.keep(self._folder)
                file.write(content)
        except OSError as error:  # The page can be made again, so it is no reason to end a run.
            _log.warning("report.html couldn't be written: %s.", error.strerror or error)
        return True
