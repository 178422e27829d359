"""Facts that take a look at every file, found once per host and remembered."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jaxpar

log = logging.getLogger("jaxpar.experiments")


def scan(what: str, files: Sequence[Path], look: Callable[[Path], Any]) -> list[Any]:
    """`look(file)`, a JSON value, for each file. An unreadable one gives None, and is reported when it is loaded."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(ascii(file.absolute()).encode())
        with contextlib.suppress(OSError):
            stat = file.stat()
            digest.update(f"{stat.st_size} {stat.st_mtime_ns}".encode())

    def attempt(file: Path) -> Any:
        try:
            return look(file)
        except jaxpar.InputError:
            return None

    def build(folder: Path) -> None:
        log.info("Reading the %s of %d files, once.", what, len(files))
        with ThreadPoolExecutor() as threads:
            (folder / "found.json").write_text(json.dumps(list(threads.map(attempt, files))))

    folder = jaxpar.cluster.build_once(f"scans/{what}-{digest.hexdigest()[:16]}", build)
    return list(json.loads((folder / "found.json").read_text()))
