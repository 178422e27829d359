"""WebDataset: a tar whose members with one name up to the first dot are a record, with a column for each ending."""

import posixpath
import re
import sys
import tarfile
from collections.abc import Iterator
from typing import IO, Any

from jaxpar._errors import InputError
from jaxpar.data._shards._file import File
from jaxpar.data._shards._format import Block, Contents, Records
from jaxpar.data._shards._framed import CUT_SHORT, Frame, Framed, Spool

_MEMBER = re.compile(r"(?!(?:.*/)?__meta__/)((?:.*/)?[^./]+)\.([^/]*)")
_MOST_LINKS = 40


class _Scattered(Exception):
    """A record's members lie apart, or one of them is a link."""


class WebDataset(Framed):
    """Reads a tar in which each record's members are neighbours, and hands any other to `_ScatteredTar`."""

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
        members, numbers, end = Spool(_members(stream, block)), {}, 0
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
