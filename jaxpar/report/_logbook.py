"""The one way from a record of metrics to everything that shows it.

The trainer's journal makes the records. The logbook writes each to `metrics.jsonl`, TensorBoard and the trackers, keeps
it for the `on_log` callbacks, and draws `report.html` from `metrics.jsonl`.
"""

import contextlib
import itertools
import json
import logging
import struct
import sys
import textwrap
import time
from collections.abc import Callable, Mapping
from typing import Any

from jaxpar import cluster
from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar.report._callbacks import Callbacks
from jaxpar.report._page import page
from jaxpar.report._records import (
    METRICS,
    MOST_OWN_LINES,
    Record,
    as_line,
    curve_values,
    record_in,
    start_of_lines_after,
    store_image,
    summary,
)
from jaxpar.report._summary import STATE_FILE, TIME_FILE, RunSummary, Sweep
from jaxpar.runs import Catalog
from jaxpar.storage import Confirm, Location, Log

_log = logging.getLogger("jaxpar")

_SUPERSEDED = "metrics-superseded.jsonl"
_MANY_VALUES = 100_000
_PAGE_SECONDS, _CONSOLE_SECONDS = 300, 10


class Logbook:
    """Every host has one, but only rank 0's writes files and feeds trackers.

    Attributes:
        confirm: Raises if another job has taken the run folder over. Whoever claims the folder sets it.
        undelivered: The records that the `on_log` callbacks haven't seen yet.
    """

    def __init__(self, folder: Location | None, callbacks: Callbacks, config: Record, *, quiet: bool = True) -> None:
        self._folder, self._config, self._quiet = folder if cluster.rank() == 0 else None, config, quiet
        self._trackers = callbacks.trackers if cluster.rank() == 0 else []
        self.confirm: Confirm = lambda: None
        self.undelivered: list[dict[str, Any]] = []
        self._metrics = Log(self._folder, METRICS, lambda: self.confirm()) if self._folder else None
        self._events: Log | None = None
        self._is_watched, self._has_warned = callbacks.has("on_log"), False
        self._page_written, self._shown = time.monotonic(), 0.0
        self._own_steps: dict[str, int] = {}  # The step at which the user last logged each name.
        self._end: int | None = None  # The step of the file's "end" line, if it has one.
        # Going back from this step is a rollback. What a kill has left beyond the checkpoints will come again alike.
        self._reached = max(Catalog(self._folder).steps(), default=0) if self._folder and self._trackers else 0

    def add(self, kind: str, record: Record) -> None:
        """Records a line of one of the kinds that docs/formats.md lists. An "end" line stays until training goes on."""
        self._reached = max(self._reached, record["step"])
        if len(record) > _MANY_VALUES and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Each logged line has %d numbers, such as %r, which is slow and fills the disk. "
                "Give that metric a finish= that reduces it.",
                *(len(record), list(record)[len(record) // 2]),
            )
        for tracker in self._trackers:  # First, since one that opens reads the file for what it lacks.
            tracker._add(self._folder, self._config, kind, record)
        if self._folder and self._metrics:
            if kind != "log":
                if self._end is not None:
                    self._filter_lines(self._end - 1, lambda record: record["kind"] != "end")
                self._end = record["step"] if kind == "end" else None
            images = {name: x for name, x in record.items() if isinstance(x, bytes)} if kind == "log" else {}
            with doing("storing an image", patient=True) if images else contextlib.nullcontext():
                line = {**record, **{name: store_image(self._folder, png) for name, png in images.items()}}
            self._metrics.append(f"{as_line(kind, line)}\n".encode())
            values = [_event_value(name, value) for name, value in curve_values(kind, record).items()]
            self._write_event(step=int(record["step"]), summary={"value": values})
        if kind == "log":
            self._show(record)
        if self._is_watched:
            self.undelivered.append({**record, "kind": kind})

    def _show(self, record: Record) -> None:
        """Prints the user's own values. Those that come at every step would flood the console, so most are left out."""
        step, names = record["step"], record.keys() - {"step"}
        is_flood = all(self._own_steps.get(name, -2) in (step - 1, step) for name in names)
        self._own_steps |= dict.fromkeys(names, int(step))
        if is_shown := not self._quiet and (not is_flood or time.monotonic() - self._shown > _CONSOLE_SECONDS):
            self._shown = time.monotonic()
        _log.log(logging.INFO if is_shown else logging.DEBUG, "step %d  %s", step, summary(record, is_own=True))

    def _write_event(self, **fields: Any) -> None:
        """Writes to TensorBoard's file. tensorboardX's own writer would make the steps wait, and knows no bucket."""
        from tensorboardX.proto.event_pb2 import Event  # Here, since a run with no folder needn't load protobuf.
        from tensorboardX.record_writer import masked_crc32c

        assert self._folder is not None
        if self._events is None:
            seconds, rest = divmod(time.time_ns(), 10**9)
            self._events = Log(self._folder / "tensorboard", f"events.out.tfevents.{seconds:010d}.{rest:09d}.jaxpar")
            self._write_event(file_version="brain.Event:2")
        event = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = struct.pack("<Q", len(event)), event
        self._events.append(b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts))

    def deliver(self, call: Callable[[str, Record], None]) -> None:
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
        for tracker in self._trackers if step < self._reached else ():
            tracker._supersede(self._folder, self._config)
        self.close_files()
        self._events, self._page_written, self._reached, last = None, time.monotonic(), step, step
        self._write_event(step=step + 1, session_log={"status": "START"})  # TensorBoard then drops the later steps.

        def stays(record: Record) -> bool:
            nonlocal last
            if is_validating and record["step"] == step and record["kind"] in ("epoch", "eval"):
                last = step - 1
            return record["step"] <= last

        self._metrics.pin()
        self._filter_lines(step - is_validating, stays, Log(self._folder / "logs", _SUPERSEDED, self.confirm))
        self._metrics.flush()
        records = (record_in(line) for _, line in self._metrics.lines_backwards())
        newest = next((x for x in itertools.islice(records, MOST_OWN_LINES) if x and x["kind"] != "log"), None)
        self._end = newest["step"] if newest and newest["kind"] == "end" else None

    def _filter_lines(self, after: int, stays: Callable[[Record], bool], removed: Log | None = None) -> None:
        """Takes out of `metrics.jsonl` those lines from after a step that don't stay, and adds them to `removed`."""
        assert self._metrics is not None
        self._metrics.flush()
        if not (start := start_of_lines_after(self._metrics, after)):
            return
        first_gone, kept = None, []
        for position, line in self._metrics.lines(start):
            record, is_whole = record_in(line), line.endswith(b"\n")
            if not (does_stay := bool(record and stays(record))) or not is_whole:
                first_gone = first_gone or position  # The lines before it are never cut, so no kill can lose them.
            if does_stay and first_gone:
                kept.append(line.removesuffix(b"\n") + b"\n")
            elif not does_stay and removed and line.strip():
                removed.append(line.removesuffix(b"\n") + b"\n")
        if removed:
            removed.close()
        if first_gone:
            self._metrics.cut(first_gone)
            self._metrics.pin()
            self._metrics.append(b"".join(kept))
            self._metrics.flush()

    def flush(self) -> None:
        """Returns once the files hold every record. A checkpoint is made final only after that."""
        for file in filter(None, (self._metrics, self._events)):
            file.flush()

    def close_files(self) -> None:
        for file in filter(None, (self._metrics, self._events)):
            file.close()

    def begin(self) -> None:
        """Call this when a `fit` starts to train, and `end` however it ends."""
        self._write_state("unfinished")
        for tracker in self._trackers:
            tracker._open(self._folder, self._config)

    def end(self, *, interrupted: bool) -> None:
        """If it is called in a `finally`, the error that is passing through is recorded as the run's failure."""
        error = sys.exception() if interrupted else None
        for tracker in self._trackers:
            tracker._close("interrupted" if interrupted else "finished")
        if not isinstance(error, Exception):
            self._write_state("interrupted" if interrupted else "finished")
        elif not isinstance(error, OSError):  # Or the folder itself may be what fails.
            self._write_state(f"failed: {type(error).__name__}: {textwrap.shorten(str(error), 100)}")

    def _write_state(self, state: str) -> None:
        if self._folder:
            with contextlib.suppress(OSError, InputError), doing("noting the run's state", patient=True):
                (self._folder / STATE_FILE).write(state.encode(errors="replace"), self.confirm)

    @property
    def page_is_old(self) -> bool:
        return time.monotonic() - self._page_written > _PAGE_SECONDS

    def write_page(self, seconds: Mapping[str, float] | None) -> bool:
        """Brings `report.html` up to date, and returns whether it had to. `seconds` are those of the running `fit`."""
        if not self._folder:
            return False
        self._page_written, file, name = time.monotonic(), self._folder / "report.html", self._folder.name
        try:
            with doing("writing the report", patient=True):
                self.flush()
                if seconds is not None:
                    (self._folder / TIME_FILE).write(json.dumps(seconds), self.confirm)
                run = RunSummary(self._folder, keep_overview=seconds is not None)
                content = page(Sweep(name, {name: run}, {})).encode()
                if seconds is None and file.exists() and file.read() == content:
                    return False
                file.write(content, self.confirm)
        except (OSError, InputError) as error:  # The page can be made again, so it is no reason to end a run.
            _log.warning("report.html couldn't be written: %s", getattr(error, "strerror", None) or error)
        return True


def _event_value(name: str, value: float | str | bytes) -> dict[str, Any]:
    """One value, as the fields of TensorBoard's `Summary.Value`."""
    if isinstance(value, bytes):
        width, height = struct.unpack(">II", value[16:24])
        return {"tag": name, "image": {"width": width, "height": height, "encoded_image_string": value}}
    if isinstance(value, str):  # TensorBoard reads Markdown, in which only an indented block stays as it is.
        text = "".join(f"    {line}" for line in value.splitlines(keepends=True))
        tensor = {"dtype": "DT_STRING", "string_val": [text.encode()]}
        return {"tag": name, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
    return {"tag": name, "simple_value": value}
