"""The "jaxpar" logger: the console hears rank 0, and every rank keeps a file."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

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


@contextlib.contextmanager
def log_to_file(folder: Path) -> Iterator[None]:
    folder.mkdir(exist_ok=True)
    handler = logging.FileHandler(folder / f"rank-{rank()}.log", encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s - %(name)s - %(levelname)s - %(message)s"))
    handler.handleError = lambda record: None  # type: ignore[method-assign]  # A full disk is reported by the save.
    _log.addHandler(handler)
    try:
        yield
    except Exception:
        _log.debug("The run failed.", exc_info=True)
        raise
    finally:
        _log.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()
