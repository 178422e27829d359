"""Work on a data set's files that is done once per host, and again when anything that it depends on changes."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jaxpar

log = logging.getLogger("jaxpar.experiments")

_VERSION = 3  # Raise it when a reader gives another result for the same file.


def cached(kind: str, inputs: object, build: Callable[[Path], Any]) -> tuple[Path, Any]:
    """The folder that `build` has filled, and the JSON value that it returned.

    Args:
        inputs: JSON values and paths. A path stands for its file's size and time.
    """
    key = hashlib.sha256(json.dumps([_VERSION, inputs], sort_keys=True, default=_stamp).encode()).hexdigest()[:24]
    folder = jaxpar.cluster.build_once(f"{kind}-{key}", lambda new: (new / "index").write_text(json.dumps(build(new))))
    try:
        return folder, json.loads((folder / "index").read_text())
    except (OSError, ValueError) as error:
        raise jaxpar.InputError(f"The cache is damaged ({error}). Delete {folder}.") from None


def scan(what: str, files: Sequence[Path], look: Callable[[Path], Any]) -> list[Any]:
    """`look(file)`, a JSON value, for each file. An unreadable one gives None, and is reported when it is loaded."""

    def attempt(file: Path) -> Any:
        try:
            return look(file)
        except jaxpar.InputError:
            return None

    def build(_: Path) -> list[Any]:
        log.info("Reading the %s of %d files, once.", what, len(files))
        with ThreadPoolExecutor() as threads:
            return list(threads.map(attempt, files))

    return list(cached(f"scans/{what}", files, build)[1])


def _stamp(file: Path) -> object:
    try:
        return str(file.absolute()), (stat := file.stat()).st_size, stat.st_mtime_ns
    except OSError:
        return str(file)
