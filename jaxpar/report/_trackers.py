"""Experiment trackers, which get every line of `metrics.jsonl` on rank 0.

No tracker can take a point back, so a curve is sent only the steps after its newest one.
"""

import atexit
import itertools
import json
import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from jaxpar._activity import doing
from jaxpar._errors import InputError, import_extra, shorten
from jaxpar.report._records import curve_values, read_records, split_metrics
from jaxpar.storage import Location, strict_json

_log = logging.getLogger("jaxpar")
_PAUSE_SECONDS, _CLOSING_SECONDS = 2.0, 60.0
_LINES_AT_ONCE, _MOST_CLASSES = 500, 1000


class Line(NamedTuple):
    step: int
    values: dict[str, float]


class Note:
    """What ties a run to its tracker. It is kept in the run folder, if there is one."""

    def __init__(self, folder: Location | None, name: str) -> None:
        self.file = folder and folder / "trackers" / f"{name}.json"
        self._content: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        if self.file is None:
            return self._content
        return self.file.read_versioned(1) if self.file.exists() else {}

    def write(self, content: Mapping[str, Any]) -> None:
        self._content = {**content, "format_version": 1}
        if self.file:
            self.file.write(json.dumps(self._content))


class Connection(ABC):
    """One run of a tracker, while it is open."""

    @abstractmethod
    def newest(self) -> dict[str, int]:
        """The last step of each curve."""

    @abstractmethod
    def send(self, lines: Sequence[Line]) -> None: ...

    @abstractmethod
    def finish(self, interrupted: bool) -> None: ...

    def renamed(self, values: dict[str, float]) -> dict[str, float]:
        return values


class Tracker(ABC):
    """Goes among a trainer's callbacks, but is fed by its logbook, which also tells it of a `fit` that fails."""

    _PACKAGE: ClassVar[str]  # Also the name of its extra.
    # A run that `trainer.log` opened outside `fit` stays open, and a new trainer in its folder must close it first.
    _holders: ClassVar[dict[object, "Tracker"]] = {}

    def __init__(self) -> None:
        import_extra(self._PACKAGE, self._PACKAGE, f"jaxpar.{type(self).__name__}")
        self._config: Mapping[str, Any] | None = None
        self._sender: _Sender | None = None
        self._is_open = False

    @abstractmethod
    def _connect(self, note: Note, name: str | None, config: dict[str, Any]) -> Connection:
        """Opens the run that `note` names, or else makes one and notes it."""

    def _open(self, folder: Location | None, config: Mapping[str, Any]) -> None:
        self._close(False)
        if config is not self._config:  # Another trainer's, and so another run.
            self._folder, self._config, self._note = folder, config, Note(folder, self._PACKAGE)
        self._key = self._note.file or self._note
        if earlier := self._holders.get(self._key):
            earlier._close(False)
        label = type(self).__name__
        with doing(f"connecting to {label}", patient=True):
            is_known = bool(self._note.read())
            try:
                connection = self._connect(self._note, folder.name if folder else None, json.loads(strict_json(config)))
                self._sender = _Sender(label, connection, folder)
            except Exception as error:
                if not is_known:
                    raise InputError(f"{label} can't start a run: {_cause(error)}") from error
                # An outage must not keep a preempted job from going on. The next start sends what is missing.
                _log.warning("%s can't continue its run, so training goes on without it: %s", label, _cause(error))
        self._is_open, self._holders[self._key] = True, self
        atexit.register(self._close, False)

    def _add(self, kind: str, record: Mapping[str, Any]) -> None:
        if not self._is_open and self._config is not None:
            self._open(self._folder, self._config)
        if self._sender:
            self._sender.add(kind, record)

    def _close(self, interrupted: bool) -> None:
        if self._is_open:
            sender, self._sender, self._is_open = self._sender, None, False
            del self._holders[self._key]
            atexit.unregister(self._close)
            if sender:
                sender.close(interrupted)


class _Sender:
    """Sends from a thread, so a slow or absent server holds up no step."""

    def __init__(self, label: str, connection: Connection, folder: Location | None) -> None:
        self._label, self._connection = label, connection
        self._waiting: deque[Line] = deque()
        self._closing, self._interrupted, self._given_up = threading.Event(), False, False
        self._is_failing = self._is_repeating = self._has_left_out = False
        self._newest = connection.newest()
        if folder:  # What a kill or an outage kept from the tracker, or all of a run that had none so far.
            records = read_records(folder, after=max(self._newest.values(), default=0) - 1)
            lines = (_unsent(self._line(record.pop("kind"), record), self._newest) for record in records)
            while some := list(itertools.islice((line for line in lines if line.values), _LINES_AT_ONCE)):
                connection.send(some)
        self._thread = threading.Thread(target=self._work, name="jaxpar-tracker", daemon=True)
        self._thread.start()

    def add(self, kind: str, record: Mapping[str, Any]) -> None:
        line = self._line(kind, record)
        new = _unsent(line, self._newest)
        if new.values:
            self._waiting.append(new)
        if repeated := next((name for name in line.values if name not in new.values), None):
            if not self._is_repeating:
                _log.warning(
                    "%s has %s up to step %d already. It keeps those values, and gets new ones after that step.",
                    *(self._label, repeated, self._newest[repeated]),
                )
            self._is_repeating = True
        elif kind == "train":
            self._is_repeating = False

    def _line(self, kind: str, record: Mapping[str, Any]) -> Line:
        if len(record) > _MOST_CLASSES and kind != "log":
            large = tuple(f"{name}/" for name, each in split_metrics(record)[1].items() if len(each) > _MOST_CLASSES)
            record = {name: value for name, value in record.items() if not name.startswith(large)}
            if large and not self._has_left_out:
                self._has_left_out = True
                _log.warning("%s isn't sent %s: it has over %d values.", self._label, shorten(large), _MOST_CLASSES)
        return Line(int(record["step"]), self._connection.renamed(curve_values(kind, record)))

    def _work(self) -> None:
        while not self._closing.wait(_PAUSE_SECONDS):
            self._attempt(self._send_waiting)
        self._attempt(self._send_waiting)
        if not self._given_up:
            self._attempt(lambda: self._connection.finish(self._interrupted))

    def _send_waiting(self) -> None:
        while self._waiting and not self._given_up:
            lines = [self._waiting[place] for place in range(min(len(self._waiting), _LINES_AT_ONCE))]
            # Part of what failed may have arrived.
            self._connection.send(_all_unsent(lines, self._connection.newest()) if self._is_failing else lines)
            self._is_failing = False
            for _ in lines:
                self._waiting.popleft()

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # Each client has errors of its own, and none is a reason to end the training.
            if not self._is_failing:
                _log.warning("%s failed, and will be tried again: %s", self._label, _cause(error))
            self._is_failing = True

    def close(self, interrupted: bool) -> None:
        self._interrupted = interrupted
        self._closing.set()
        with doing(f"waiting for {self._label}", patient=True):
            self._thread.join(_CLOSING_SECONDS)
        self._given_up = True
        if self._waiting or self._thread.is_alive():
            _log.warning("%s may lack the run's last lines. metrics.jsonl has them.", self._label)


def _unsent(line: Line, newest: dict[str, int]) -> Line:
    """Moves `newest` on."""
    values = {name: value for name, value in line.values.items() if newest.get(name, -1) < line.step}
    newest.update(dict.fromkeys(values, line.step))
    return Line(line.step, values)


def _all_unsent(lines: Iterable[Line], newest: dict[str, int]) -> list[Line]:
    return [new for line in lines if (new := _unsent(line, newest)).values]


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:600] or type(error).__name__
