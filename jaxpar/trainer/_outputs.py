"""What rank 0 writes for people while `fit` runs: `metrics.jsonl`, TensorBoard's events and `report.html`."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from jaxpar.checkpoint._location import Location
from jaxpar.report._page import page
from jaxpar.report._records import MetricsFile
from jaxpar.report._summary import write_time
from jaxpar.report._tensorboard import EventFile

_log = logging.getLogger("jaxpar")
_PAGE_SECONDS = 300


class Outputs:
    def __init__(self, run: Location, step: int) -> None:
        self._run, self._metrics = run, MetricsFile(run)
        self._metrics.rewind(step)
        self._events = EventFile(run / "tensorboard", step)
        self._page_written = time.monotonic()

    def add(self, kind: str, record: Mapping[str, Any]) -> None:
        self._metrics.append(kind, record)
        self._events.add(kind, record)

    def show(self, seconds: Mapping[str, float], *, now: bool) -> None:
        """Writes the page, if it has become old or is wanted `now`."""
        if not now and time.monotonic() - self._page_written < _PAGE_SECONDS:
            return
        try:
            write_time(self._run, seconds)
            (self._run / "report.html").write(page([self._run]))
        except OSError as error:  # The page can be made again, so it is no reason to end a run.
            _log.warning("report.html couldn't be written: %s.", error.strerror)
        self._page_written = time.monotonic()
