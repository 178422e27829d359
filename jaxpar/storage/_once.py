"""Work that one process of a host does for all of them."""

import contextlib
import logging
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

import filelock

from jaxpar._activity import doing
from jaxpar._errors import InputError

_log = logging.getLogger("jaxpar")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxpar"
    return Path(os.environ.get("JAXPAR_CACHE") or default).expanduser().resolve()


def build_once(name: str, build: Callable[[Path], object]) -> Path:
    """Returns the cached folder `name`, first letting `build(empty_folder)` fill it if it doesn't exist.

    One process builds while the others wait. The folder gets its name only when it is complete. If `build` raises,
    those waiting raise too; if its process dies, one of them takes over. Put a digest of the inputs in `name`.
    The cache is JAXPAR_CACHE, by default `~/.cache/jaxpar`.
    """
    target = cache_folder() / name
    if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).name:
        raise InputError(f"{name!r} is no name for a cached folder. Use a plain name such as 'tokens-3fa9'.")
    if target.is_dir():
        return target

    lock_file, partial, failure = (target.with_name(f".{target.name}.{end}") for end in ("lock", "partial", "failed"))
    earlier_failure = _text(failure)
    with doing(f"preparing {name}", patient=True), _locked(lock_file):
        if target.is_dir():
            return target
        if (latest := _text(failure)) and latest != earlier_failure:
            raise InputError(f"The process that was preparing {name} failed: {latest.partition(' ')[2]}")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            build(partial)
            partial.rename(target)
        except BaseException as error:
            shutil.rmtree(partial, ignore_errors=True)
            if isinstance(error, Exception):
                with contextlib.suppress(OSError):
                    failure.write_text(f"{uuid.uuid4().hex} {error}", encoding="utf-8", errors="replace")
            raise
        failure.unlink(missing_ok=True)
    return target


def _text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8")
    except OSError:
        return None


def _locked(path: Path) -> contextlib.AbstractContextManager[object]:
    lock = filelock.FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return lock.acquire(timeout=2)
        except filelock.Timeout:
            _log.info("Waiting for another process, which holds %s.", path)
            return lock.acquire()
    except OSError as error:
        raise InputError(
            f"Can't write to the cache {path.parent}: {error.strerror}. Set JAXPAR_CACHE to a writable folder."
        ) from None
