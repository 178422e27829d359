"""Unpacking zip and tar files from strangers."""

import io
import lzma
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import IO, Any, NamedTuple, cast

from jaxpar._errors import InputError

_ZIP_UNDER_ANOTHER_NAME = (".npz", ".pt", ".pth", ".keras", ".xlsx", ".ods")
_ARCHIVE_ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, RuntimeError, OSError)
_UTF8_NAME = 0x800
_MOST_HEADER_BYTES = 1 << 20
_MOST_HOPS, _LONGEST_PATH = 40, 4096  # As on Linux.


class _Member(NamedTuple):
    name: str
    kind: str  # "file", "folder", "link", or "special" for devices and pipes, which hold no data.
    size: int
    open: Callable[[], IO[bytes] | None]
    target: str = ""  # Of a link, from the link's own folder.


class _Tar(tarfile.TarFile):
    """`tarfile` would read a header of any size into memory, and keep them all."""

    members: list[tarfile.TarInfo]

    def next(self) -> tarfile.TarInfo | None:
        stream: Any = self.fileobj
        left = _MOST_HEADER_BYTES - sum(len(key) + len(value) for key, value in self.pax_headers.items())

        def read(size: int) -> bytes:
            nonlocal left
            if not 0 <= size <= left:
                raise InputError(f"{self.name!s} is refused: a header is over {_MOST_HEADER_BYTES:,} bytes.")
            left -= size
            return stream.read(size)

        self.fileobj = cast(Any, SimpleNamespace(read=read, seek=stream.seek, tell=stream.tell))
        try:
            return super().next()
        finally:
            self.fileobj = stream
            self.members.clear()


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")


def is_archive(path: Path) -> bool:
    """Told by content. A file that is only named like an archive counts too, so that its damage is reported."""
    if path.name.lower().endswith(_ARCHIVE_ENDINGS):
        return True
    if _is_zip(path):
        return path.suffix.lower() not in _ZIP_UNDER_ANOTHER_NAME
    try:
        with _Tar.open(path) as archive:
            return archive.next() is not None
    except _DAMAGE:
        return False


def unpack(archive: Path, folder: Path, max_bytes: int) -> None:
    total, links = 0, {}
    try:
        members = _zip_members(archive, max_bytes) if _is_zip(archive) else _tar_members(archive, folder, max_bytes)
        for member in members:
            target = folder / _inside(member.name, archive)
            total += member.size
            _check_size(archive, total, max_bytes)
            if member.kind == "folder":
                target.mkdir(parents=True, exist_ok=True)
            elif member.kind == "file" and (source := member.open()) is not None:
                target.parent.mkdir(parents=True, exist_ok=True)
                with source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)
            elif member.kind == "link":
                name = _inside(member.name, archive)
                links[str(name)] = posixpath.normpath(name.parent / member.target)
        for link in links:  # As copies, so that nothing in the folder leads out of it.
            original = _linked_file(link, links, archive, folder)
            total += original.stat().st_size
            _check_size(archive, total, max_bytes)
            (folder / link).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, folder / link)
    except _DAMAGE as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{archive} can't be unpacked: {cause}. Check that it is a complete zip or tar file and the disk has room."
        ) from None


def _linked_file(link: str, links: dict[str, str], archive: Path, folder: Path) -> Path:
    name = link
    for _ in range(_MOST_HOPS):
        name = links.get(name, name)
    if name in links or name.split("/")[0] in ("", "..") or not (folder / _inside(name, archive)).is_file():
        raise InputError(
            f"{archive} is refused: its link {link!r:.200} leads to no file inside it, so data would be missing. "
            "If you trust it, unpack it yourself and pass the folder."
        )
    return folder / _inside(name, archive)


def _inside(name: str, archive: Path) -> PurePosixPath:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or PureWindowsPath(name).drive or ".." in path.parts:
        raise InputError(f"{archive} is refused: {name!r:.200} would leave the folder that it is unpacked in.")
    return path


def _check_size(archive: Path, total: int, max_bytes: int) -> None:
    if total > max_bytes:
        raise InputError(
            f"{archive} is refused: it unpacks to more than the limit of {max_bytes:,} bytes. "
            "If you trust it, unpack it yourself and pass the folder, or raise max_bytes."
        )


def _zip_members(path: Path, max_bytes: int) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(info.file_size for info in archive.infolist()), max_bytes)
        for info in archive.infolist():
            name = _zip_name(info)
            if stat.S_ISLNK(info.external_attr >> 16):
                with archive.open(info) as link:
                    yield _Member(name, "link", 0, lambda: None, link.read(_LONGEST_PATH).decode(errors="replace"))
            else:
                yield _Member(
                    name, "folder" if name[-1:] in "/\\" else "file", info.file_size, partial(archive.open, info)
                )


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Many zip tools write UTF-8 names without setting the flag that says so."""
    try:
        return info.filename if info.flag_bits & _UTF8_NAME else info.filename.encode("cp437").decode()
    except UnicodeError:
        return info.filename


def _tar_members(path: Path, folder: Path, max_bytes: int) -> Iterator[_Member]:
    with _Tar.open(path) as archive:
        while info := archive.next():
            if not info.islnk():
                kind = "folder" if info.isdir() else "file" if info.isfile() else "link" if info.issym() else "special"
                yield _Member(info.name, kind, info.size, partial(archive.extractfile, info), info.linkname)
            # A hard link is a second name for an earlier member. Its unpacked copy is read, since going back in a
            # compressed file means starting again.
            elif not (first := folder / _inside(info.linkname, path)).is_file():
                to_top = "../" * len(_inside(info.name, path).parent.parts)
                yield _Member(info.name, "link", 0, lambda: None, to_top + info.linkname)
            elif first != folder / _inside(info.name, path):
                yield _Member(info.name, "file", first.stat().st_size, partial(io.FileIO, first))
        rest: Any = archive.fileobj
        while rest.read(1 << 20):  # Compression checks its checksum only at the end.
            _check_size(path, rest.tell() - archive.offset - _MOST_HEADER_BYTES, max_bytes)
