"""Ranges of bytes from a file, on a disk or behind a URL."""

import contextlib
import hashlib
import io
import os
import zlib
from typing import Any, NamedTuple

from jaxpar.data._native import SourceError
from jaxpar.data._shards import _disk_cache, _remote

_PAGE = 4 << 20


class File(NamedTuple):
    """`version` changes when the file does: it is the time of the last change, or an ETag."""

    path: str
    size: int
    version: str

    @property
    def is_remote(self) -> bool:
        return "://" in self.path

    @property
    def name(self) -> str:
        """For messages, so without a URL's query, which may hold a signature."""
        return self.path.partition("?")[0] if "?" in self.path and self.path.startswith("http") else self.path

    @property
    def key(self) -> str:
        return hashlib.sha256(repr((self.name, self.size, self.version)).encode()).hexdigest()[:32]

    def read(self, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        if self.is_remote:
            return self._from_pages(start, stop) or self._download(start, stop)
        with self.opened() as file:
            file.seek(start)
            return file.read(stop - start)

    @contextlib.contextmanager
    def opened(self) -> Any:
        """A local file, checked to be as it was indexed."""
        try:
            with open(self.path, "rb") as file:  # noqa: PTH123
                facts = os.fstat(file.fileno())
                self._require(facts.st_size, str(facts.st_mtime_ns))
                yield file
        except OSError as error:
            raise SourceError(f"Can't read {self.path}: {error.strerror or error}.") from None

    def _require(self, size: int, version: str) -> None:
        if (size, version) != (self.size, self.version):
            raise SourceError(
                f"{self.name} has changed since shards() listed it. Leave files as they are during a run."
            )

    def _from_pages(self, start: int, stop: int) -> bytes | None:
        """From what a scan left in the cache."""
        pieces = []
        for page in range(start - start % _PAGE, stop, _PAGE):
            entry = f"{self.key}-{page}-{min(page + _PAGE, self.size)}"
            if (piece := _disk_cache.get(entry, max(start - page, 0), min(stop - page, _PAGE))) is None:
                return None
            pieces.append(piece)
        data = b"".join(pieces)
        return data if len(data) == stop - start else None

    def _download(self, start: int, stop: int) -> bytes:
        entry = f"{self.key}-{start}-{stop}"
        data = _disk_cache.get(entry, 0, stop - start)
        if data is None or len(data) != stop - start:
            data, size, version = _remote.read(self.path, start, stop)
            self._require(size, version)
            _disk_cache.put(entry, data)
        return data


class Scanner(io.RawIOBase):
    """A file from start to end, with the checksum of what has been read."""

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
