"""Formats in which one record follows another, plain or compressed, and the simplest of them, JSON Lines."""

import array
import bisect
import gzip
import io
import json
import marshal
import math
import tempfile
import threading
import weakref
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

from jaxpar._errors import InputError, import_extra
from jaxpar.data._native import NEVER_SKIPPED, SourceError
from jaxpar.data._shards._file import File, Scanner
from jaxpar.data._shards._format import SAMPLED_RECORDS, Block, Contents, Format, Records, block_bytes
from jaxpar.storage import cache_folder

CUT_SHORT = "the file is cut short"
_GZIP, _ZSTD = (".gz", ".tgz"), (".zst", ".zstd")
_MOST_HELD = 16 << 20  # A block of more bytes is kept in a file.
_PAGE = 1 << 14


class Frame(NamedTuple):
    """A record's bytes from `start` to `stop`, or a `fault` there. `mark` is its line, if the format has lines."""

    start: int
    stop: int
    raw: Any = None
    fault: str | None = None
    mark: int = 0


class Framed(Format):
    """A format that is read by cutting a stream of bytes into frames, and decoding each."""

    def is_one_block(self, file: File) -> bool:
        """A compressed file can't be entered in the middle."""
        return _is_compressed(file)

    @abstractmethod
    def frames(self, stream: IO[bytes], block: Block | None) -> Iterator[Frame]:
        """Yields the frames of a block that a scan has found sound, or with no block those of a whole file."""

    @abstractmethod
    def decode(self, raw: Any) -> dict[str, Any]: ...

    def place(self, frame: Frame) -> str:
        return f"byte {frame.start}"

    def scan(self, file: File) -> Contents:
        contents, scanner, samples = Contents(), Scanner(file), list[dict[str, Any]]()
        first, records, stop = None, 0, 0
        most = math.inf if self.is_one_block(file) else block_bytes(file)

        def close_block() -> None:
            nonlocal first, records
            if first:
                contents.blocks.append(Block(records, stop - first.start, first.start, stop, first.mark))
            first, records = None, 0

        try:
            for frame in self.frames(io.BufferedReader(_Unpacked(file, scanner), _PAGE), None):
                if frame.fault:
                    close_block()
                    contents.add_fault(f"{frame.fault} at {self.place(frame)}")
                    continue
                if len(samples) < SAMPLED_RECORDS:
                    try:
                        samples.append(self.decode(frame.raw))
                    except NEVER_SKIPPED:
                        raise
                    except ValueError:  # It is reported when its turn comes.
                        pass
                first, records, stop = first or frame, records + 1, frame.stop
                if stop - first.start >= most:
                    close_block()
            close_block()
        except EOFError:
            close_block()
            contents.add_fault(f"{CUT_SHORT} after {stop} unpacked bytes")
        except _Damaged as error:
            contents, samples = Contents(), []
            contents.add_fault(f"its compressed stream is damaged ({error})")
        contents.note_columns(samples)
        contents.checksum = scanner.checksum
        return contents

    def load(self, file: File, block: Block) -> Records:
        if self.is_one_block(file):
            stream: IO[bytes] = io.BufferedReader(_Unpacked(file, Scanner(file), block.stop), _PAGE)
            for at in range(0, block.start, _PAGE):
                stream.read(min(_PAGE, block.start - at))
        else:
            stream = io.BytesIO(file.read(block.start, block.stop))
        frames = self.frames(stream, block)
        return _Frames(self, Spool(frames) if block.size > _MOST_HELD else list(frames))


def _is_compressed(file: File) -> bool:
    return file.name.lower().endswith(_GZIP + _ZSTD)


class _Damaged(Exception):
    """A compressed stream is damaged, so any of its records may be wrong."""


class _Unpacked(io.RawIOBase):
    """The bytes of a file up to `stop`, unpacked if it is compressed. One that is cut short raises `EOFError`."""

    def __init__(self, file: File, scanner: Scanner, stop: float = math.inf) -> None:
        stream, self._left = io.BufferedReader(scanner, 1 << 16), stop
        if file.name.lower().endswith(_GZIP):
            self._read: Callable[[int], bytes] = gzip.GzipFile(fileobj=stream).read1
        elif file.name.lower().endswith(_ZSTD):
            self._read = import_extra("pyarrow", "shards", "Reading zstd").CompressedInputStream(stream, "zstd").read
        else:
            self._read = stream.read1
            for magic, kind, ending in ((b"\x1f\x8b\x08", "gzip", ".gz"), (b"\x28\xb5\x2f\xfd", "zstd", ".zst")):
                if stream.peek(4).startswith(magic):
                    raise InputError(f"it is in {kind}. End its name with {ending}")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._read(int(min(len(buffer), self._left)))
        except (OSError, zlib.error) as error:
            raise (EOFError if "Truncated" in str(error) else _Damaged)(str(error)) from None
        buffer[: len(data)] = data
        self._left -= len(data)
        return len(data)


class Spool:
    """A list of frames that takes next to no memory: they lie in pages of a nameless file in the cache folder."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        self._firsts, self._lock, self._offsets = array.array("q", [0]), threading.Lock(), array.array("q", [0])
        try:
            cache_folder().mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            page, size = list[bytes](), 0
            for frame in frames:
                page.append(marshal.dumps(tuple(frame)))
                if (size := size + len(page[-1])) >= _PAGE:
                    self._add(page)
                    page, size = [], 0
            self._add(page)
            self._file.flush()
        except OSError as error:
            raise SourceError(
                f"Can't unpack a shard into {cache_folder()}: {error}. Set JAXPAR_CACHE to a folder with room."
            ) from None

    def _add(self, page: list[bytes]) -> None:
        self._firsts.append(self._firsts[-1] + len(page))
        self._offsets.append(self._offsets[-1] + self._file.write(marshal.dumps(page)))

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, number: int) -> Frame:
        page = bisect.bisect_right(self._firsts, number) - 1
        with self._lock:
            self._file.seek(self._offsets[page])
            content = self._file.read(self._offsets[page + 1] - self._offsets[page])
        return Frame(*marshal.loads(marshal.loads(content)[number - self._firsts[page]]))


class _Frames(Records):
    def __init__(self, format: Framed, frames: list[Frame] | Spool) -> None:
        self._format, self._frames = format, frames

    def __getitem__(self, number: int) -> dict[str, Any]:
        return self._format.decode(self._frames[number].raw)

    def place(self, number: int) -> str:
        return self._format.place(self._frames[number])


class JsonLines(Framed):
    def frames(self, stream: IO[bytes], block: Block | None) -> Iterator[Frame]:
        at, first_line = (block.start, block.mark) if block else (0, 1)
        for number, line in enumerate(stream, first_line):
            if text := line.removeprefix(b"\xef\xbb\xbf").strip():
                if number == 1:
                    _refuse_other_json(text)
                yield Frame(at, at + len(line), text, None, number)
            at += len(line)

    def decode(self, raw: bytes) -> dict[str, Any]:
        try:
            record = json.loads(raw.decode())
        except UnicodeDecodeError:
            raise ValueError("it isn't UTF-8 text; save the file as UTF-8") from None
        except json.JSONDecodeError as error:
            raise ValueError(f"it isn't valid JSON ({error.msg}: column {error.colno})") from None
        if not isinstance(record, dict):
            raise ValueError(f"it holds a {type(record).__name__}, not a JSON object")
        return record

    def place(self, frame: Frame) -> str:
        return f"line {frame.mark}"


def _refuse_other_json(first_line: bytes) -> None:
    """Refuses a whole file in UTF-16, or one JSON document, where every line would be unreadable."""
    if b"\0" in first_line[:4] and first_line.strip(b"\0"):
        raise InputError("it isn't UTF-8 text. Save it as UTF-8")
    if first_line.startswith(b"[") or first_line == b"{" or b"}\r{" in first_line:
        raise InputError("it isn't JSON Lines. Save it with one object on each line, and LF or CRLF between them")
