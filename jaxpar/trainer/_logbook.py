"""Where each logged line goes: to the run's files and the trackers at once, and to `on_log` when a hook may run."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxpar import cluster
from jaxpar._errors import InputError
from jaxpar.report import Callbacks, summary
from jaxpar.trainer._saver import NoFolder

_MANY_VALUES = 100_000
_log = logging.getLogger("jaxpar")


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
    def __init__(self, saver: NoFolder, callbacks: Callbacks, config: Mapping[str, Any]) -> None:
        self._saver, self._config = saver, config
        self._trackers = callbacks.trackers if cluster.rank() == 0 else []
        self._is_watched, self._is_open = bool(callbacks.hooks["on_log"]), False
        self._has_warned = False
        self.undelivered: list[dict[str, Any]] = []

    def open(self) -> None:
        for tracker in self._trackers if not self._is_open else ():
            tracker._open(self._saver.folder, self._config)
        self._is_open = True

    def close(self, *, interrupted: bool) -> None:
        for tracker in self._trackers if self._is_open else ():
            tracker._close(interrupted)
        self._is_open = False

    def add(self, kind: str, record: Mapping[str, Any]) -> None:
        self.open()
        if len(record) > _MANY_VALUES and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Each logged line has %d numbers, such as %r, which is slow and fills the disk. "
                "Give that metric a finish= that reduces it.",
                *(len(record), list(record)[len(record) // 2]),
            )
        self._saver.log(kind, record)
        for tracker in self._trackers:
            tracker._add(kind, record)
        if kind == "log":
            _log.debug("step %d  %s", record["step"], summary(record))
        if self._is_watched:
            self.undelivered.append({**record, "kind": kind})

    def add_outside_fit(self, record: Mapping[str, Any]) -> None:
        with self._saver.claimed_alone(record["step"]) if cluster.rank() == 0 else contextlib.nullcontext():
            self.add("log", record)

    def deliver(self, call: Callable[[str, Mapping[str, Any]], None]) -> None:
        """What `on_log` logs doesn't come back to it, or that would never end."""
        lines, self.undelivered = self.undelivered, []
        was_watched, self._is_watched = self._is_watched, False
        try:
            for line in lines:
                call("on_log", line)
        finally:
            self._is_watched = was_watched
