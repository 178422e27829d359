"""What rank 0 writes for people: `metrics.jsonl`, TensorBoard's events and `report.html`."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from jaxpar._activity import doing
from jaxpar.report import EventFile, MetricsFile, page, read_runs, write_time
from jaxpar.storage import Location

_log = logging.getLogger("jaxpar")
_PAGE_SECONDS = 300


class Outputs:
    def __init__(self, run: Location, may_write: Callable[[], None]) -> None:
        self._run, self._metrics = run, MetricsFile(run, may_write)
        self._events: EventFile | None = None
        self._page_written = time.monotonic()

    def rewind(self, step: int, *, is_validating: bool) -> None:
        self.close()
        self._metrics.rewind(step, is_validating=is_validating)
        self._events, self._page_written = EventFile(self._run / "tensorboard", step), time.monotonic()

    def add(self, kind: str, record: Mapping[str, Any]) -> None:
        self._metrics.append(kind, record)
        self._events = self._events or EventFile(self._run / "tensorboard", None)
        self._events.add(kind, record)

    def flush(self) -> None:
        self._metrics.file.flush()
        if self._events:
            self._events.file.flush()

    def close(self) -> None:
        self._metrics.file.close()
        if self._events:
            self._events.file.close()

    @property
    def page_is_old(self) -> bool:
        return time.monotonic() - self._page_written > _PAGE_SECONDS

    def show(self, seconds: Mapping[str, float] | None) -> bool:
        """Brings the page up to date, and returns whether it wasn't. `seconds` are the running `fit`'s."""
        self._page_written, file = time.monotonic(), self._run / "report.html"
        try:
            with doing("writing the report", patient=True):
                self.flush()
                if seconds is not None:
                    write_time(self._run, seconds)
                runs = read_runs([self._run])
                content = page(runs).encode()
                if seconds is None and file.exists() and file.read() == content:
                    return False
                runs[self._run.name].overview.keep(self._run)
                file.write(content)
        except OSError as error:  # The page can be made again, so it is no reason to end a run.
            _log.warning("report.html couldn't be written: %s.", error.strerror or error)
        return True
