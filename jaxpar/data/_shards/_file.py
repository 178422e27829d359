"""One shard, read by ranges of bytes. What is downloaded is kept in a cache that the processes of a host share."""

import contextlib
import io
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from jaxpar._errors import InputError
from jaxpar.data._native import SourceError
from jaxpar.storage import Entry, Location, cache_folder, digest, write_atomically

_PAGE = 4 << 20
_CACHE_VARIABLE, _USUAL_GIGABYTES = "JAXPAR_SHARD_CACHE_GB", 10
_unchecked = math.inf  # Bytes that this process has written since it last measured the cache.


def without_query(path: str) -> str:
    """A path or an address as messages show it. A URL's query is left out, since it may hold a signature."""
    return path.partition("?")[0] if "?" in path and path.startswith("http") else path


@contextlib.contextmanager
def reading(path: str) -> Iterator[Location]:
    """Gives the location of a path or an address, and names it if the block can't read it."""
    try:
        yield Location.of(path, read_only=True)
    except (OSError, InputError) as error:
        cause = f"{error.strerror}." if isinstance(error, OSError) and error.strerror else error
        raise SourceError(f"Can't read {without_query(path)}. {cause}") from None


class File(NamedTuple):
    """A shard as it was when it was listed. Reading it fails once it has another size or version.

    Attributes:
        columns: The names and values that folders such as `label=0/` give to all its records.
    """

    path: str
    size: int
    version: str
    columns: tuple[tuple[str, int | str | None], ...] = ()

    @property
    def is_remote(self) -> bool:
        return "://" in self.path

    @property
    def name(self) -> str:
        return without_query(self.path)

    @property
    def key(self) -> str:
        """Names this version of the file in caches."""
        return digest(repr((self.name, self.size, self.version)), 32)

    def read(self, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        if self.is_remote and (cached := self._cached(start, stop)):
            return cached
        with reading(self.path) as location:
            data, entry = location.read_range(start, stop)
        self._require(entry)
        if self.is_remote:
            _keep(f"{self.key}-{start}-{stop}", data)
        return data

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """Opens a local file for a library that reads it by itself."""
        with reading(self.path) as location:
            entry, file = location.read_range(0, 0)[1], location.open()
        with file:
            self._require(entry)
            yield file

    def _require(self, entry: Entry) -> None:
        if (entry.size, entry.version) != (self.size, self.version):
            raise SourceError(
                f"{self.name} has changed since shards() listed it. Leave files as they are during a run."
            )

    def _cached(self, start: int, stop: int) -> bytes | None:
        """Looks in the pages that a `Scanner` has downloaded, and then for an earlier read of this very range."""
        pages = [(page, min(page + _PAGE, self.size)) for page in range(start - start % _PAGE, stop, _PAGE)]
        for ranges in (pages, [(start, stop)]):
            with contextlib.suppress(OSError):
                folder, pieces = cache_folder() / "ranges", []
                for first, last in ranges:
                    with (folder / f"{self.key}-{first}-{last}").open("rb") as file:
                        skipped = file.seek(max(start - first, 0))
                        pieces.append(file.read(stop - first - skipped))
                if len(data := b"".join(pieces)) == stop - start:
                    return data
        return None


class Scanner(io.RawIOBase):
    """Reads a file from start to end, and keeps the checksum of what it has read."""

    def __init__(self, file: File) -> None:
        self._file, self._next, self._page = file, 0, io.BytesIO()
        self.checksum = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._page.readinto(buffer):
            return count
        page = self._file.read(self._next, min(self._next + _PAGE, self._file.size))
        self._next, self._page = self._next + len(page), io.BytesIO(page)
        self.checksum = zlib.crc32(page, self.checksum)
        return self._page.readinto(buffer)


def _keep(name: str, data: bytes) -> None:
    """Adds a range to the cache, from which the oldest go when it is full."""
    global _unchecked
    text = os.environ.get(_CACHE_VARIABLE) or str(_USUAL_GIGABYTES)
    try:
        limit, folder = float(text) * 1e9, cache_folder() / "ranges"
    except ValueError:
        raise SourceError(f"{_CACHE_VARIABLE} must be a number of gigabytes, not {text!r}.") from None
    if len(data) > limit / 2:
        return
    with contextlib.suppress(OSError):  # A full disk only costs a second download.
        _unchecked += len(data)
        if _unchecked > limit / 32:
            _unchecked = 0
            _shrink(folder, limit * 7 / 8 - len(data))
        write_atomically(folder / name, data, durable=False)


def _shrink(folder: Path, room: float) -> None:
    entries = [entry for entry in Location.of(folder).entries() if entry.size >= 0]
    for entry in sorted(entries, key=lambda entry: -int(entry.version)):  # On a disk, a version is a time.
        room -= entry.size
        if room < 0:
            (folder / entry.name).unlink(missing_ok=True)
