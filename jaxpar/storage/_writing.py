"""What every writer needs: an atomic write, temporary folders, digests and strict JSON."""

import atexit
import contextlib
import functools
import hashlib
import json
import math
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jaxpar._errors import InputError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Gives a new path to write to, whose file replaces `path` in one step if the block ends without an error.

    A kill or a full disk leaves either the old content or the new, and several processes may write at once.

    Args:
        durable: Whether to wait until the content is on the disk. A cache that checks what it reads needn't.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(draft_name(path.name))
    try:
        yield draft
        if durable:
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes, *, durable: bool = True) -> None:
    """Like `replacing`, for content that is in memory."""
    with replacing(path, durable=durable) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def draft_name(name: str) -> str:
    """A new hidden name, which a file has until it is complete."""
    return f".{name[:50]}.{uuid.uuid4().hex[:12]}.partial"


def is_draft(path: str) -> bool:
    return bool(re.search(r"(^|/)\.[^/]*\.[0-9a-f]{12}\.partial$", path))


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A hidden temporary folder. Those of killed processes are deleted first, since each may hold a checkpoint."""
    parent, prefix = parent or Path(tempfile.gettempdir()), f".jaxpar-{this_machine()}-"
    parent.mkdir(parents=True, exist_ok=True)
    for left in parent.glob(f"{prefix}*-*"):
        if has_ended(int(left.name.split("-")[2])):
            shutil.rmtree(left, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir=parent) as name:
        yield Path(name)


def plain_path(path: Path) -> Path:
    """A path to the same place that TensorStore accepts, through a link if need be.

    TensorStore takes a backslash for a slash, and refuses the ending of its own locks and what isn't UTF-8.
    """
    for folder in (path, *path.parents):
        if re.search(r"[\\\ud800-\udfff]|\.__lock\Z", folder.name):
            return _link_to(folder) / path.relative_to(folder)
    return path


@functools.cache
def _link_to(folder: Path) -> Path:
    link = Path(tempfile.mkdtemp(prefix="jaxpar-link-"), "folder")
    link.symlink_to(folder)
    atexit.register(shutil.rmtree, link.parent, ignore_errors=True)
    return link


@functools.cache
def this_machine() -> str:
    """A name that is equal in processes that see one another's ids. Where the system doesn't tell, it is random."""
    try:
        facts = Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return uuid.uuid4().hex
    return digest(facts, 16)


def has_ended(pid: int) -> bool:
    """Whether a process of `this_machine` has ended, even if its parent hasn't collected its status yet."""
    if pid == os.getpid():
        return False
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError as error:
        return isinstance(error, ProcessLookupError)


def digest(content: str | bytes | Iterable[Any], length: int = 64) -> str:
    """The first `length` hex digits of the SHA-256 of a text, of bytes, or of an iterable of pieces end to end.

    A piece is a text or any contiguous buffer, such as an array. Stored runs hold these digests, so they can't change.
    """
    found = hashlib.sha256()
    pieces: Iterable[Any] = [content] if isinstance(content, str | bytes) else content
    for piece in pieces:
        found.update(piece.encode(errors="surrogateescape") if isinstance(piece, str) else piece)
    return found.hexdigest()[:length]


def crc32(file: BinaryIO) -> int:
    checksum = 0
    while block := file.read(1 << 20):
        checksum = zlib.crc32(block, checksum)
    return checksum


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON that any parser reads: NaN and infinity become null."""
    plain = json.loads(json.dumps(value, default=jsonable), parse_constant=lambda _: None)
    return json.dumps(plain, indent=indent, ensure_ascii=False)


def jsonable(value: Any) -> Any:
    """The `default` hook of `json.dumps` for arrays and paths."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InputError(f"A {type(value).__name__} can't be stored as JSON. Use numbers, strings, lists and dicts.")


def parse_versioned(stored: bytes, newest: int, path: str) -> dict[str, Any]:
    """Reads one of jaxpar's JSON files, refusing a format that this release doesn't know."""
    try:
        content = json.loads(stored)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Repair it, or use another folder.") from None
    version = content.get("format_version", math.nan) if isinstance(content, dict) else math.nan
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by jaxpar. Use another folder.")
    if version > newest:
        raise InputError(f"{path} has format version {version}, and this jaxpar reads up to {newest}. Upgrade jaxpar.")
    return content
