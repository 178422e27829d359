"""What rank 0 writes for people while `fit` runs: `metrics.jsonl`, TensorBoard's events and `report.html`."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpar.report._page import write_page
from jaxpar.report._records import MetricsFile
from jaxpar.report._summary import write_time
from jaxpar.report._tensorboard import EventFile

_log = logging.getLogger("jaxpar")
_PAGE_SECONDS = 300


class Outputs:
    def __init__(self, run: Path, step: int) -> None:
        self._run, self._metrics = run, MetricsFile(run)
        self._metrics.rewind(step)
        self._events = EventFile(run / "tensorboard", step)
        self._page_written = time.monotonic()

    def add(self, kind: str, record: Mapping[str, Any]) -> None:
        self._metrics.append(kind, record)
        self._events.add(kind, record)

    def refresh_page(self, seconds: Mapping[str, float]) -> None:
        if time.monotonic() - self._page_written > _PAGE_SECONDS:
            self.write_page(seconds)

    def write_page(self, seconds: Mapping[str, float]) -> None:
        try:
            write_time(self._run, seconds)
            write_page(self._run / "report.html", [self._run])
        except OSError as error:  # The page can be made again, so it is no reason to end a run.
            _log.warning("report.html couldn't be written: %s.", error.strerror)
        self._page_written = time.monotonic()
