"""Work on a data set's files that is done once per host, and again when anything that it depends on changes."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import jaxpar

log = logging.getLogger("jaxpar.experiments")


def cached(kind: str, inputs: object, build: Callable[[Path], Any]) -> tuple[Path, Any]:
    """Returns the folder that `build` has filled, and the JSON value that it returned.

    `inputs` holds, as JSON values and paths, all that decides the result besides the code.
    """
    key = hashlib.sha256(json.dumps([_code(), inputs], sort_keys=True, default=_stamp).encode()).hexdigest()[:24]
    folder = jaxpar.cluster.build_once(f"{kind}-{key}", lambda new: (new / "index").write_text(json.dumps(build(new))))
    try:
        return folder, json.loads((folder / "index").read_text())
    except (OSError, ValueError) as error:
        raise jaxpar.InputError(f"The cache is damaged ({error}). Delete {folder}.") from None


def scan(what: str, files: Sequence[Path], look: Callable[[Path], Any]) -> list[Any]:
    """Returns the JSON value `look(file)` for each file, or None for one that loading will report as unreadable."""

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


@cache
def _code() -> list[str]:
    """Stands for the readers: the experiments' source, and the versions of the libraries that they read with."""
    source = b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
    libraries = (each.version for name in ("numpy", "pillow", "tokenizers") for each in distributions(name=name))
    return [hashlib.sha256(source).hexdigest(), jaxpar.__version__, *libraries]


def _stamp(file: Path) -> object:
    """A copy or an archive can set a file's time of modification, but not that of its last change."""
    stat = file.stat() if os.path.exists(file) else None  # noqa: PTH110 - Path.exists raises without permission
    return str(file.absolute()), stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
