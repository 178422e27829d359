"""Formats in which one record follows another, plain or in gzip: JSON Lines, WebDataset's tar, and TFRecord."""

import contextlib
import gzip
import io
import json
import re
import tarfile
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from jaxpar._errors import InputError
from jaxpar.data._shards._example import parse_example
from jaxpar.data._shards._extra import require
from jaxpar.data._shards._file import File, Scanner
from jaxpar.data._shards._format import SAMPLED_RECORDS, Block, Contents, Format, Records, block_bytes

_GZIP = (".gz", ".tgz")
_CUT_SHORT = "the file is cut short"
_MOST_SEARCHED = 1 << 22  # Bytes, for the next TFRecord after a damaged one.


class Frame(NamedTuple):
    """A record's bytes from `start` to `stop`, or a `fault` there. `mark` is its line, if the format has lines."""

    start: int
    stop: int
    raw: Any = None
    fault: str | None = None
    mark: int = 0


class Framed(Format):
    @abstractmethod
    def frames(self, stream: IO[bytes], block: Block | None) -> Iterator[Frame]:
        """Of a block that a scan has found sound, or of a whole file."""

    @abstractmethod
    def decode(self, raw: Any) -> dict[str, Any]: ...

    def place(self, frame: Frame) -> str:
        return f"byte {frame.start}"

    def scan(self, file: File) -> Contents:
        contents, scanner, samples = Contents(), Scanner(file), list[dict[str, Any]]()
        first, records, stop = None, 0, 0
        # gzip can't be entered in the middle, so all of such a file is one block.
        most = float("inf") if file.name.lower().endswith(_GZIP) else block_bytes(file)

        def close_block() -> None:
            nonlocal first, records
            if first:
                contents.blocks.append(Block(records, stop - first.start, first.start, stop, first.mark))
            first, records = None, 0

        try:
            for frame in self.frames(_unpacked(file, scanner), None):
                if frame.fault:
                    close_block()
                    contents.add_fault(f"{frame.fault} at {self.place(frame)}")
                    continue
                if len(samples) < SAMPLED_RECORDS:
                    with contextlib.suppress(ValueError):  # It is reported when its turn comes.
                        samples.append(self.decode(frame.raw))
                first, records, stop = first or frame, records + 1, frame.stop
                if stop - first.start >= most:
                    close_block()
            close_block()
        except EOFError:
            close_block()
            contents.add_fault(f"{_CUT_SHORT} after {stop} unpacked bytes")
        except (gzip.BadGzipFile, zlib.error) as error:  # Any of its records may be wrong.
            contents, samples = Contents(), []
            contents.add_fault(f"its gzip stream is damaged ({error})")
        contents.note_columns(samples)
        contents.checksum = scanner.checksum
        return contents

    def load(self, file: File, block: Block) -> Records:
        if file.name.lower().endswith(_GZIP):
            data = _unpacked(file, Scanner(file)).read(block.stop)[block.start :]
        else:
            data = file.read(block.start, block.stop)
        return _Frames(self, list(self.frames(io.BytesIO(data), block)))


def _unpacked(file: File, scanner: Scanner) -> Any:
    stream = io.BufferedReader(scanner, 1 << 16)
    if file.name.lower().endswith(_GZIP):
        return gzip.GzipFile(fileobj=stream)
    if stream.peek(3).startswith(b"\x1f\x8b\x08"):
        raise InputError("it is in gzip. End its name with .gz")
    return stream


class _Frames(Records):
    def __init__(self, format: Framed, frames: list[Frame]) -> None:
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
    if b"\0" in first_line[:4] and first_line.strip(b"\0"):
        raise InputError("it isn't UTF-8 text. Save it as UTF-8")
    if first_line.startswith(b"[") or first_line == b"{" or b"}\r{" in first_line:
        raise InputError("it isn't JSON Lines. Save it with one object on each line, and LF or CRLF between them")


class WebDataset(Framed):
    """Neighbouring members whose names agree up to the first dot are one record, with a column for each ending."""

    def frames(self, stream: IO[bytes], block: Block | None) -> Iterator[Frame]:
        record: dict[str, Any] = {}
        start = stop = usual = 0
        after_fault = False
        for member in _members(stream, block):
            name, content = member.raw or ("", b"")
            match = re.fullmatch(r"((?:.*/)?[^./]+)\.([^/]*)", name)
            if not (match or member.fault):
                continue
            if record and (not match or match[1] != record["__key__"] or match[2].lower() in record):
                # Beside a fault, a record with too few members is a part of what was lost.
                if len(record) >= usual or not (after_fault or member.fault):
                    yield Frame(start, stop, record)
                    usual = len(record)
                record, after_fault = {}, False
            if not match:
                after_fault = True
                yield member
                continue
            if not record:
                record, start = {"__key__": match[1]}, member.start
            record[match[2].lower()], stop = content, member.stop
        if record and (len(record) >= usual or not after_fault):
            yield Frame(start, stop, record)

    def decode(self, raw: dict[str, Any]) -> dict[str, Any]:
        return dict(raw)

    def place(self, frame: Frame) -> str:
        return f"byte {frame.start}" + (f", sample {frame.raw['__key__']}" if frame.raw else "")


def _members(stream: IO[bytes], block: Block | None) -> Iterator[Frame]:
    """Each file's name and content. `TarFile` would take a damaged header for the archive's end, and say nothing."""
    at = start = block.start if block else 0
    long_name, is_lost, has_ended = None, False, True
    while len(header := stream.read(512)) == 512:
        at += 512
        try:
            info = tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape")
        except tarfile.HeaderError:
            has_ended = not any(header)
            if not has_ended and not is_lost:
                is_lost = True
                yield Frame(at - 512, at, fault="a tar header is damaged")
            start, long_name = at, None
            continue
        is_lost = has_ended = False
        content = stream.read(info.size) if info.size > 0 else b""
        if len(content) < info.size:
            break
        at += len(content) + len(stream.read(-len(content) % 512))
        if info.type == tarfile.GNUTYPE_LONGNAME:
            long_name = content.rstrip(b"\0")
        elif info.type == tarfile.XHDTYPE:
            long_name = match[1] if (match := re.search(rb"(?m)^\d+ path=(.*)$", content)) else None
        else:
            if info.isreg():
                yield Frame(
                    start, at, (long_name.decode(errors="surrogateescape") if long_name else info.name, content)
                )
            start, long_name = at, None
    if block is None and not is_lost and (not has_ended or any(header)):
        yield Frame(start, at, fault=_CUT_SHORT)


class TfRecord(Framed):
    """Each record is its length, that length's checksum, a `tf.train.Example`, and its checksum."""

    def frames(self, stream: IO[bytes], block: Block | None) -> Iterator[Frame]:
        at, crc = block.start if block else 0, require("google_crc32c", "Reading TFRecord").value
        while header := stream.read(12):
            if len(header) == 12 and _masked(crc(header[:8])) != header[8:]:
                yield Frame(at, at, fault="a record's length is damaged")
                lost = at
                while _masked(crc(header[:8])) != header[8:]:
                    header, at = header[1:] + stream.read(1), at + 1
                    if len(header) < 12:
                        return
                    if at - lost > _MOST_SEARCHED:
                        yield Frame(at, at, fault="no further record is found, and the rest of the file is left out")
                        return
            size = int.from_bytes(header[:8], "little") + 4
            if len(header) < 12 or len(body := stream.read(size)) < size:
                yield Frame(at, at, fault=_CUT_SHORT)
                return
            yield Frame(at, at + 12 + size, body)
            at += 12 + size

    def decode(self, raw: bytes) -> dict[str, Any]:
        if _masked(require("google_crc32c", "Reading TFRecord").value(message := raw[:-4])) != raw[-4:]:
            raise ValueError("its checksum is wrong")
        return parse_example(message, self.lists)


def _masked(crc: int) -> bytes:
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
