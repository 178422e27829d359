"""Experiment trackers, which get every line of `metrics.jsonl` from rank 0.

No tracker can take a point back. So a curve is sent only the steps after its newest one, which is right after a kill,
since the same steps come again. After a rollback other steps come, and so a new tracker run gets the whole file.
"""

import atexit
import itertools
import json
import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal

from jaxpar._activity import doing
from jaxpar._errors import InputError, import_extra, shorten
from jaxpar.report._records import Record, curve_values, read_records, split_metrics, stored_image
from jaxpar.storage import Location, strict_json

Outcome = Literal["finished", "interrupted", "superseded"]
Line = tuple[int, dict[str, Any]]  # A step, and its values by the names of their curves.

_log = logging.getLogger("jaxpar")
_PAUSE_SECONDS, _CLOSING_SECONDS = 2.0, 60.0
_LINES_AT_ONCE, _MOST_CLASSES = 200, 1000


class Note:
    """What ties a run to its tracker, such as the id that it has there. It is kept in the run folder, if any."""

    def __init__(self, folder: Location | None, name: str) -> None:
        self.file = folder and folder / "trackers" / f"{name}.json"
        self._content: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        return self.file.read_versioned(1) if self.file and self.file.exists() else self._content

    def write(self, content: Record) -> None:
        self._content = {**content, "format_version": 1}
        if self.file:
            self.file.write(json.dumps(self._content))


class Tracker(ABC):
    """Goes among a trainer's callbacks, but is fed by its logbook, which also tells it of a `fit` that fails."""

    _PACKAGE: ClassVar[str]  # Also the name of its extra.
    # A run that `trainer.log` opened outside `fit` stays open, and a new trainer in its folder must close it first.
    _holders: ClassVar[dict[object, "Tracker"]] = {}

    def __init__(self) -> None:
        self._label = type(self).__name__
        self._library: Any = import_extra(self._PACKAGE, self._PACKAGE, f"jaxpar.{self._label}")
        self._config: Record | None = None
        self._run: TrackerRun | None = None
        self._key: object = None  # Its key among the holders, while it is open.

    @abstractmethod
    def _connect(self, note: Note, name: str | None, config: dict[str, Any]) -> "TrackerRun":
        """Opens the run that the user or `note` names, or else makes one and notes it."""

    def _open(self, folder: Location | None, config: Record) -> None:
        if config is not self._config:  # It is another trainer's, and so another run.
            self._close()
            self._config, self._note = config, Note(folder, self._PACKAGE)
        if self._key:
            return
        if earlier := self._holders.get(key := self._note.file or self._note):
            earlier._close()
        with doing(f"connecting to {self._label}", patient=True):
            is_known = bool(self._note.read())
            try:
                run = self._connect(self._note, folder.name if folder else None, json.loads(strict_json(config)))
                run.start(self._label, folder)
                self._run = run
            except Exception as error:
                if not is_known:
                    raise InputError(f"{self._label} can't start a run: {_cause(error)}") from error
                # An outage must not keep a preempted job from going on. The next start sends what is missing.
                _log.warning("%s can't continue its run, so training goes on without: %s", self._label, _cause(error))
        self._key, self._holders[key] = key, self
        atexit.register(self._close)

    def _add(self, folder: Location | None, config: Record, kind: str, record: Record) -> None:
        self._open(folder, config)
        if self._run:
            self._run.add(kind, record)

    def _close(self, outcome: Outcome = "finished") -> None:
        self._holders.pop(self._key, None)
        run, self._run, self._key = self._run, None, None
        atexit.unregister(self._close)
        if run:
            run.close(outcome)

    def _supersede(self, folder: Location, config: Record) -> None:
        """Marks the tracker's run as abandoned, so that the next `_open` makes a new one."""
        if (known := Note(folder, self._PACKAGE).read()) and not known.get("superseded"):
            self._open(folder, config)
            self._close("superseded")
            self._note.write(self._note.read() | {"superseded": True})


class TrackerRun(ABC):
    """One run of a tracker, while it is open. A thread sends its lines, so a slow or absent server holds up no step."""

    @abstractmethod
    def newest(self) -> dict[str, int]:
        """The last step that the tracker has of each curve."""

    @abstractmethod
    def send(self, lines: Sequence[Line]) -> None: ...

    @abstractmethod
    def finish(self, outcome: Outcome) -> None: ...

    def renamed(self, values: dict[str, Any]) -> dict[str, Any]:
        return values

    def start(self, label: str, folder: Location | None) -> None:
        """First sends what a kill or an outage kept from the tracker, or all of a run that it doesn't know yet."""
        self._label, self._newest = label, self.newest()
        self._waiting: deque[Line] = deque()
        self._warned: set[str] = set()
        self._closing, self._given_up, self._is_failing = threading.Event(), False, False
        if folder:  # Lines are sent in the file's order, so those before the newest training loss have arrived.
            [loss] = self.renamed({"train/loss": 0})
            records = read_records(folder, after=self._newest.get(loss, 0) - 1)
            lines = _unsent((self._line(record.pop("kind"), record) for record in records), self._newest)
            while some := [(step, _with_images(folder, x)) for step, x in itertools.islice(lines, _LINES_AT_ONCE)]:
                self.send(some)
        self._thread = threading.Thread(target=self._work, name="jaxpar-tracker", daemon=True)
        self._thread.start()

    def add(self, kind: str, record: Record) -> None:
        step, values = self._line(kind, record)
        if name := next((name for name in values if self._newest.get(name, -1) >= step), None):
            text = "%s has %s up to step %d already. It keeps those values, and gets new ones after that step."
            self._warn_once(text, name, self._newest[name])
        self._waiting.extend(_unsent([(step, values)], self._newest))

    def _line(self, kind: str, record: Record) -> Line:
        if len(record) > _MOST_CLASSES and kind != "log":
            large = tuple(f"{name}/" for name, each in split_metrics(record)[1].items() if len(each) > _MOST_CLASSES)
            record = {name: value for name, value in record.items() if not name.startswith(large)}
            if large:
                self._warn_once("%s isn't sent %s: it has over %d values.", shorten(large), _MOST_CLASSES)
        return int(record["step"]), self.renamed(curve_values(kind, record))

    def _warn_once(self, text: str, *values: object) -> None:
        if text not in self._warned:
            self._warned.add(text)
            _log.warning(text, self._label, *values)

    def _work(self) -> None:
        while not self._closing.wait(_PAUSE_SECONDS):
            self._attempt(self._send_waiting)
        self._attempt(self._send_waiting)
        if not self._given_up:
            self._attempt(lambda: self.finish(self._outcome))

    def _send_waiting(self) -> None:
        while self._waiting and not self._given_up:
            lines = [self._waiting[place] for place in range(min(len(self._waiting), _LINES_AT_ONCE))]
            self.send(list(_unsent(lines, self.newest())) if self._is_failing else lines)  # Part may have arrived.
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

    def close(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._closing.set()
        with doing(f"waiting for {self._label}", patient=True):
            self._thread.join(_CLOSING_SECONDS)
        self._given_up = True
        if self._waiting or self._thread.is_alive():
            _log.warning("%s may lack the run's last lines. metrics.jsonl has them.", self._label)


def _unsent(lines: Iterable[Line], newest: dict[str, int]) -> Iterator[Line]:
    """Of each line, the values that are newer than their curve's `newest` step, which is moved on."""
    for step, values in lines:
        if new := {name: value for name, value in values.items() if newest.get(name, -1) < step}:
            newest.update(dict.fromkeys(new, step))
            yield step, new


def _with_images(folder: Location, values: Record) -> dict[str, Any]:
    loaded = {name: stored_image(folder, x) if isinstance(x, dict) else x for name, x in values.items()}
    return {name: value for name, value in loaded.items() if value is not None}


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:600] or type(error).__name__
