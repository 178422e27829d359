"""Files that grow at their end. A bucket can't append, so there one goes on in `NAME.000001`, and so on."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator

from jaxpar.storage._location import InBucket, Location, OnDisk

Position = tuple[int, int]
"""A segment's number, and an offset in it."""

_SEGMENT_BYTES = 1 << 18
_UPLOAD_SECONDS = 5.0


class Log:
    """
    Args:
        may_write: Raises if this process has lost the folder to another. It is asked before each upload.
    """

    def __init__(self, folder: Location, name: str, may_write: Callable[[], None] = lambda: None) -> None:
        self._folder, self._name, self._may_write = folder, name, may_write
        self._waiting = bytearray()
        self._last: tuple[int, bytes] | None = None  # The last segment's number and, in a bucket, its content.
        self._timer: threading.Timer | None = None
        self._adding, self._uploading = threading.Lock(), threading.Lock()

    def _numbers(self) -> list[int]:
        found = (re.fullmatch(rf"{re.escape(self._name)}(?:\.(\d{{6}}))?", x) for x in self._folder.names(self._name))
        return sorted(int(match[1] or 0) for match in found if match)

    def _segment(self, number: int) -> Location:
        return self._folder / (f"{self._name}.{number:06d}" if number else self._name)

    def lines(self, start: Position = (0, 0)) -> Iterator[tuple[Position, bytes]]:
        for number in (number for number in self._numbers() if number >= start[0]):
            with self._segment(number).open() as file:
                offset = file.seek(start[1] if number == start[0] else 0)
                for line in file:
                    yield (number, offset), line
                    offset += len(line)

    def lines_backwards(self) -> Iterator[tuple[Position, bytes]]:
        for number in reversed(self._numbers()):
            with self._segment(number).open() as file:
                end, size = file.seek(0, os.SEEK_END), 1 << 16
                while end:
                    start = file.seek(max(0, end - size))
                    whole = re.findall(rb"[^\n]*\n|[^\n]+", file.read(end - start))[1 if start else 0 :]
                    size *= 1 if whole else 2
                    for line in reversed(whole):
                        end -= len(line)
                        yield (number, end), line

    def cut(self, position: Position) -> None:
        """Drops all from there on, the last first."""
        self.close()
        for number in reversed([number for number in self._numbers() if number > position[0]]):
            self._segment(number).delete()
        segment = self._segment(position[0])
        if isinstance(segment, OnDisk):
            os.truncate(segment.path, position[1])
        elif position[1]:
            segment.write(segment.read()[: position[1]])
        else:
            segment.delete()

    def pin(self) -> tuple[int, bytes]:
        """Fixes the end that appends go on from. In a bucket, they replace what a run taken for dead adds later."""
        if self._last is None:
            numbers = self._numbers()
            is_read = numbers and isinstance(self._folder, InBucket)
            self._last = max(numbers, default=0), self._segment(numbers[-1]).read() if is_read else b""
        return self._last

    def append(self, content: bytes) -> None:
        """Never waits for a bucket, which gets it within seconds or at `flush`."""
        if isinstance(self._folder, OnDisk):
            if self._last is None:
                self._folder.path.mkdir(parents=True, exist_ok=True)
            with (self._folder.path / self._segment(self.pin()[0]).name).open("ab") as file:
                file.write(content)
            return
        with self._adding:
            self._waiting += content
            if self._timer is None:
                self._timer = threading.Timer(_UPLOAD_SECONDS, self._flush_quietly)
                self._timer.daemon = True
                self._timer.start()

    def _flush_quietly(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # Nothing is dropped, and the next save reports the cause.
            self.flush()

    def flush(self) -> None:
        with self._uploading:
            with self._adding:
                content, timer, self._timer = bytes(self._waiting), self._timer, None
            if timer:
                timer.cancel()
            if not content:
                return
            number, earlier = self.pin()
            if len(earlier) >= _SEGMENT_BYTES:
                number, earlier = number + 1, b""
            segment = self._segment(number)
            assert isinstance(segment, InBucket)
            segment.bucket.write_confirmed(segment.key, earlier + content, self._may_write)
            self._last = number, earlier + content
            with self._adding:
                del self._waiting[: len(content)]

    def close(self) -> None:
        """Afterwards another process may write. A later `append` goes on after what that one wrote."""
        try:
            self.flush()
        finally:
            self._last = None
