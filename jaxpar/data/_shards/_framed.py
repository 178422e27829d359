"""Formats in which one record follows another, plain or compressed: their base class, JSON Lines, and tar."""

import array
import bisect
import gzip
import io
import json
import marshal
import math
import posixpath
import re
import sys
import tarfile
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
_MEMBER = re.compile(r"(?!(?:.*/)?__meta__/)((?:.*/)?[^./]+)\.([^/]*)")
_MOST_LINKS = 40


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
        return _Frames(self, _Spool(frames) if block.size > _MOST_HELD else list(frames))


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


class _Spool:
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
    def __init__(self, format: Framed, frames: list[Frame] | _Spool) -> None:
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


class _Scattered(Exception):
    """A record's members lie apart, or one of them is a link."""


class WebDataset(Framed):
    """A tar whose members with one name up to the first dot are a record, with a column for each ending.

    If a record's members aren't neighbours, the file is handed to `_ScatteredTar`.
    """

    def scan(self, file: File) -> Contents:
        try:
            return super().scan(file)
        except _Scattered:
            return _ScatteredTar().scan(file)

    def load(self, file: File, block: Block) -> Records:
        return _ScatteredTar().load(file, block) if block.mark else super().load(file, block)

    def frames(self, stream: IO[bytes], block: Block | None) -> Iterator[Frame]:
        record: dict[str, Any] = {}
        seen: dict[str, str] = {}  # The endings of each earlier record.
        start = stop = usual = 0
        after_fault = False
        for member in _members(stream, block):
            name, content = member.raw or ("", b"")
            if not ((match := _MEMBER.fullmatch(name)) or member.fault):
                continue
            if record and (not match or match[1] != record["__key__"] or match[2].lower() in record):
                # Beside a fault, a record with too few members is a part of what was lost.
                if len(record) >= usual or not (after_fault or member.fault):
                    yield Frame(start, stop, record)
                    usual = len(record)
                seen[record["__key__"]] = sys.intern("/".join(record))
                record, after_fault = {}, False
            if not match:
                seen, after_fault = {}, True
                yield member
                continue
            key, ending = match[1], match[2].lower()
            if isinstance(content, str) or (not record and ending not in seen.get(key, ending).split("/")):
                raise _Scattered
            if not record:
                record, start = {"__key__": key}, member.start
            record[ending], stop = content, member.stop
        if record and (len(record) >= usual or not after_fault):
            yield Frame(start, stop, record)

    def decode(self, raw: dict[str, Any]) -> dict[str, Any]:
        return dict(raw)

    def place(self, frame: Frame) -> str:
        return f"byte {frame.start}" + (f", sample {frame.raw['__key__']}" if frame.raw else "")


class _ScatteredTar(Framed):
    """Reads a tar as plain `tar cf` may write it. The file is one block, whose `mark` is 1."""

    def is_one_block(self, file: File) -> bool:
        return True

    def frames(self, stream: IO[bytes], block: Block | None) -> Iterator[Frame]:
        members, numbers, end = _Spool(_members(stream, block)), {}, 0
        records: dict[str, dict[str, int]] = {}
        for number in range(len(members)):
            member = members[number]
            if member.fault:
                yield member._replace(fault=f"any of its samples may have lost a member, since {member.fault}")
                return
            numbers[posixpath.normpath(member.raw[0])], end = number, member.stop
            if match := _MEMBER.fullmatch(member.raw[0]):  # As when it is unpacked, the last of one name counts.
                records.setdefault(match[1], {})[match[2].lower()] = number

        def content_of(number: int) -> bytes:
            name, content = members[number].raw
            for _ in range(_MOST_LINKS):
                if isinstance(content, str) and content in numbers:
                    content = members[numbers[content]].raw[1]
            if isinstance(content, str):
                raise InputError(f"{name} is a link to {content}, which isn't in it. Pack it with tar --dereference")
            return content

        for key, endings in records.items():
            yield Frame(0, end, {"__key__": key} | {ending: content_of(n) for ending, n in endings.items()}, mark=1)

    def decode(self, raw: dict[str, Any]) -> dict[str, Any]:
        return dict(raw)

    def place(self, frame: Frame) -> str:
        return f"sample {frame.raw['__key__']}" if frame.raw else f"byte {frame.start}"


def _members(stream: IO[bytes], block: Block | None) -> Iterator[Frame]:
    """Yields each file's name and bytes, and each link's name and target.

    `TarFile` isn't used, since it would take a damaged header for the archive's end, and say nothing.
    """
    at = start = block.start if block else 0
    long_names: dict[bytes, bytes] = {}  # Those that the headers before a member give it.
    is_lost, has_ended = False, True
    while len(header := stream.read(512)) == 512:
        at += 512
        try:
            info = tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape")
        except tarfile.HeaderError:
            has_ended = not any(header)
            if not has_ended and not is_lost:
                is_lost = True
                yield Frame(at - 512, at, fault="a tar header is damaged")
            start, long_names = at, {}
            continue
        is_lost = has_ended = False
        content = stream.read(info.size) if info.size > 0 else b""
        if len(content) < info.size:
            break
        at += len(content) + len(stream.read(-len(content) % 512))
        if info.type in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK):
            long_names[b"path" if info.type == tarfile.GNUTYPE_LONGNAME else b"linkpath"] = content.rstrip(b"\0")
        elif info.type == tarfile.XHDTYPE:
            long_names = dict(re.findall(rb"(?m)^\d+ (path|linkpath)=(.*)$", content))
        else:
            name = long_names.get(b"path", b"").decode(errors="surrogateescape") or info.name
            if info.isreg():
                yield Frame(start, at, (name, content))
            elif info.islnk() or info.issym():
                target = long_names.get(b"linkpath", b"").decode(errors="surrogateescape") or info.linkname
                folder = posixpath.dirname(name) if info.issym() else ""
                yield Frame(start, at, (name, posixpath.normpath(posixpath.join(folder, target))))
            start, long_names = at, {}
    if block is None and not is_lost and (not has_ended or any(header)):
        yield Frame(start, at, fault=CUT_SHORT)
