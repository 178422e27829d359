"""Files that grow at their end. A bucket can't append, so there one goes on in `NAME.000001`, and so on."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator

from jaxpar._errors import InputError
from jaxpar.storage._location import Confirm, Location

Position = tuple[int, int]
"""A segment's number, and an offset in it."""

_SEGMENT_BYTES = 1 << 18
_UPLOAD_SECONDS = 5.0


class Log:
    """A file of lines in `folder`, which one process appends to and any may read.

    Args:
        may_write: Raises if this process has lost the folder to another, after which nothing more is stored.
    """

    def __init__(self, folder: Location, name: str, may_write: Confirm | None = None) -> None:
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
        """Drops everything from `position` on. The last segment goes first, so a kill leaves no gap."""
        self.close()
        for number in reversed([number for number in self._numbers() if number > position[0]]):
            self._segment(number).delete()
        segment = self._segment(position[0])
        if segment.local:
            os.truncate(segment.local, position[1])
        elif position[1]:
            segment.write(segment.read()[: position[1]], self._may_write)
        else:
            segment.delete()

    def pin(self) -> tuple[int, bytes]:
        """Finds the last segment, which appends go on from until `close`."""
        if self._last is None:
            numbers = self._numbers()
            is_read = numbers and self._folder.is_remote
            self._last = max(numbers, default=0), self._segment(numbers[-1]).read() if is_read else b""
        return self._last

    def append(self, content: bytes) -> None:
        """Adds to the end. It never waits for a bucket, which gets the content within seconds or at `flush`."""
        if path := self._folder.local and self._segment(self.pin()[0]).local:
            with contextlib.suppress(InputError):  # The next save reports that the folder is lost.
                if self._may_write:
                    self._may_write()
                if not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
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
            self._segment(number).write(earlier + content, self._may_write)
            self._last = number, earlier + content
            with self._adding:
                del self._waiting[: len(content)]

    def close(self) -> None:
        """Afterwards another process may write. A later `append` goes on after what that one wrote."""
        try:
            self.flush()
        finally:
            self._last = None
