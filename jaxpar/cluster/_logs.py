"""The "jaxpar" logger: the console hears rank 0, and every rank keeps a file."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

from jaxpar.cluster._group import rank

_log = logging.getLogger("jaxpar")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if rank() == 0 or record.levelno >= logging.ERROR:
            prefix = "Warning: " if record.levelno == logging.WARNING else ""
            # Looked up each time: a progress bar replaces the stream to keep itself below the lines.
            with contextlib.suppress(OSError, ValueError):
                print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def log_to_console() -> None:
    """Does nothing if it has run before, or if the program has given the logger a handler of its own."""
    if not _log.handlers:
        _log.addHandler(_Console(logging.INFO))
        _log.setLevel(_log.level or logging.DEBUG)
        _log.propagate = False


class _File(logging.Handler):
    def __init__(self, append: Callable[[bytes], None]) -> None:
        super().__init__()
        self._append = append
        self.setFormatter(logging.Formatter("%(asctime)s - %(name)s - %(levelname)s - %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # A full disk is reported by the save.
            self._append(f"{self.format(record)}\n".encode(errors="replace"))


@contextlib.contextmanager
def log_to_file(append: Callable[[bytes], None]) -> Iterator[None]:
    handler = _File(append)
    _log.addHandler(handler)
    try:
        yield
    except Exception:
        _log.debug("The run failed.", exc_info=True)
        raise
    finally:
        _log.removeHandler(handler)
