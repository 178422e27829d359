"""Where a run lives, and how a write there becomes final. Nothing else renames, locks or appends in a run folder."""

import contextlib
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxpar._errors import InputError
from jaxpar._files._writing import PathLike, lock_folder, read_versioned, write_atomically

_DRAFT = ".partial"


@dataclass(frozen=True)
class Location:
    """A file or a folder of a run, which need not exist.

    Attributes:
        path: For libraries that write their own files, such as Orbax.
    """

    path: Path

    @classmethod
    def of(cls, out: "PathLike | Location") -> "Location":
        if isinstance(out, Location):
            return out
        if scheme := re.match(r"[a-zA-Z][\w+.-]+://", os.fspath(out)):
            raise InputError(f"{out} is a {scheme[0]} address. Use a folder on a file system that all hosts mount.")
        return cls(Path(out).expanduser().resolve())

    def __truediv__(self, name: str) -> "Location":
        return Location(self.path / name)

    def __str__(self) -> str:
        return str(self.path)

    def exists(self) -> bool:
        return self.path.exists()

    def has_content(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size > 0

    def names(self) -> list[str]:
        return [entry.name for entry in self.path.iterdir()] if self.path.is_dir() else []

    def files(self) -> list[str]:
        """The names of all files below this folder, at any depth."""
        return sorted(path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file())

    def read(self) -> bytes:
        return self.path.read_bytes()

    def read_versioned(self, newest: int) -> dict[str, Any]:
        return read_versioned(self.path, newest)

    def checksum(self, *, flush: bool = False) -> int:
        """The file's CRC-32. With `flush`, the file is on the disk afterwards."""
        checksum = 0
        with self.path.open("rb") as file:
            while block := file.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
            if flush:
                os.fsync(file.fileno())
        return checksum

    def write(self, text: str) -> None:
        """A kill or a full disk leaves either the old content or the new."""
        write_atomically(self.path, text)

    def append(self, content: bytes) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("ab") as file:
            file.write(content)

    @property
    def draft(self) -> "Location":
        """Where this folder is filled until `publish` makes it appear, whole."""
        return Location(self.path.with_name(self.path.name + _DRAFT))

    def publish(self) -> None:
        self.draft.move_to(self)

    def withdraw(self) -> None:
        """Deletes a published folder. It is a draft again first, so a kill can't leave half of it under its name."""
        self.move_to(self.draft)
        self.draft.delete()

    def delete_drafts(self) -> None:
        for name in self.names():
            if name.endswith(_DRAFT):
                (self / name).delete()

    def move_to(self, target: "Location") -> None:
        target.path.parent.mkdir(exist_ok=True)
        self.path.rename(target.path)

    def delete(self) -> None:
        if self.path.is_dir():
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            self.path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder, and keeps other runs from writing to it."""
        lock = lock_folder(self.path)
        try:
            yield
        finally:
            lock.release()
