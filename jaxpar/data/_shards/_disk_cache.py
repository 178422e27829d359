"""Downloaded ranges, which the processes of a host share. The oldest go when the cache is full."""

import contextlib
import math
import os
import uuid

from jaxpar.data._native import SourceError
from jaxpar.storage import cache_folder

_VARIABLE, _USUAL_GIGABYTES = "JAXPAR_SHARD_CACHE_GB", 10
_unchecked = math.inf  # Bytes that this process has written since it last measured the cache.


def get(entry: str, start: int, stop: int) -> bytes | None:
    try:
        with (cache_folder() / "ranges" / entry).open("rb") as file:
            file.seek(start)
            return file.read(stop - start)
    except OSError:
        return None


def put(entry: str, data: bytes) -> None:
    global _unchecked
    limit, folder = _limit(), cache_folder() / "ranges"
    if len(data) > limit / 2:
        return
    with contextlib.suppress(OSError):  # A full disk only costs a second download.
        folder.mkdir(parents=True, exist_ok=True)
        _unchecked += len(data)
        if _unchecked > limit / 32:
            _unchecked = 0
            _shrink(folder, limit * 7 / 8 - len(data))
        partial = folder / uuid.uuid4().hex
        partial.write_bytes(data)
        partial.replace(folder / entry)


def _limit() -> float:
    text = os.environ.get(_VARIABLE) or str(_USUAL_GIGABYTES)
    try:
        return float(text) * 1e9
    except ValueError:
        raise SourceError(f"{_VARIABLE} must be a number of gigabytes, not {text!r}.") from None


def _shrink(folder: os.PathLike[str], room: float) -> None:
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # Another process is shrinking it too.
            entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)  # noqa: PTH108
