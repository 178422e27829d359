"""Where a run lives: on a disk or in a bucket. A file there is written whole or not at all."""

import atexit
import contextlib
import functools
import io
import os
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import tensorstore

from jaxpar._errors import InputError, shorten
from jaxpar.storage._bucket import SCHEMES, Bucket, bucket_named
from jaxpar.storage._writing import PathLike, crc32, parse_versioned, replacing, scratch_folder

Item = TypeVar("Item")
Result = TypeVar("Result")

_AT_ONCE = 8


def for_each(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """A few at a time, since a bucket is slow to answer and quick to transfer."""
    with ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="jaxpar-files") as pool:
        return list(pool.map(work, items))


class Location(ABC):
    """A file or a folder of a run, which need not exist."""

    @staticmethod
    def of(out: "PathLike | Location") -> "Location":
        if isinstance(out, Location):
            return out
        text = os.fspath(out)
        if re.match(rf"({'|'.join(SCHEMES)}):/[^/]", text):
            raise InputError(f"{text} has lost a slash, as an address does inside a Path. Pass it as a string.")
        if not (address := re.match(r"([a-zA-Z][\w+.-]+)://([^/]*)(.*)", text, re.DOTALL)):
            return OnDisk(Path(text).expanduser().resolve())
        scheme, bucket, key = address.groups()
        if scheme not in SCHEMES:
            raise InputError(f"{text} is a {scheme}:// address. Use a folder, or an s3:// or gs:// address.")
        return InBucket(bucket_named(scheme, bucket), "/".join(filter(None, key.split("/"))))

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def names(self, prefix: str = "") -> list[str]:
        """This folder's files and folders whose names start with `prefix`."""

    @abstractmethod
    def files(self) -> list[str]:
        """The names of all files below this folder, at any depth."""

    @abstractmethod
    def open(self) -> BinaryIO: ...

    @abstractmethod
    def write(self, content: str | bytes, confirm: Callable[[], None] | None = None) -> None:
        """A kill or a full disk leaves either the old content or the new."""

    @abstractmethod
    def replacing(self) -> contextlib.AbstractContextManager[Path]:
        """Gives a local path to write a large file to, which replaces this file in one step afterwards."""

    @property
    def is_remote(self) -> bool:
        return not isinstance(self, OnDisk)

    @abstractmethod
    def create(self, content: bytes) -> None:
        """Writes the file only if there is none. Read it back to learn who was first."""

    def mark(self) -> None:
        """Writes a file whose name is all that counts. It isn't empty, since some servers mishandle that."""
        self.create(b"\n")

    @abstractmethod
    def delete(self) -> None: ...

    @abstractmethod
    def filling(self) -> contextlib.AbstractContextManager[Path]:
        """For a library that writes its own files: what it puts into that path is in this folder afterwards."""

    @abstractmethod
    def database(self) -> tensorstore.KvStore:
        """This folder, as TensorStore reads it."""

    def patiently(self, request: Callable[[], Result]) -> Result:
        """Runs a request to `database`, again if it fails in a way that may pass."""
        return request()

    def is_link(self) -> bool:
        """What lies behind a link may be another run's."""
        return False

    def rename(self, target: "Location") -> bool:
        """Returns whether that is possible here."""
        return False

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def read_versioned(self, newest: int) -> dict[str, Any]:
        return parse_versioned(self.read(), newest, str(self))

    def checksum(self) -> int:
        with self.open() as file:
            return crc32(file)


@dataclass(frozen=True)
class OnDisk(Location):
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    def __truediv__(self, name: str) -> "OnDisk":
        return OnDisk(self.path / name)

    def __str__(self) -> str:
        return str(self.path)

    def exists(self) -> bool:
        return self.path.exists()

    def names(self, prefix: str = "") -> list[str]:
        try:
            return sorted(entry.name for entry in self.path.iterdir() if entry.name.startswith(prefix))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self) -> list[str]:
        return sorted(path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file())

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def write(self, content: str | bytes, confirm: Callable[[], None] | None = None) -> None:
        with replacing(self.path) as draft:
            draft.write_bytes(content.encode() if isinstance(content, str) else content)
            if confirm:
                confirm()

    def replacing(self) -> contextlib.AbstractContextManager[Path]:
        return replacing(self.path)

    def create(self, content: bytes) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), self.path.open("xb") as file:
            file.write(content)

    def is_link(self) -> bool:
        return self.path.is_symlink()

    def delete(self) -> None:
        if self.path.is_dir() and not self.is_link():
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            self.path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def filling(self) -> Iterator[Path]:
        self.path.mkdir(parents=True, exist_ok=True)
        yield _for_tensorstore(self.path)

    def database(self) -> tensorstore.KvStore:
        return tensorstore.KvStore.open({"driver": "file", "path": f"{_for_tensorstore(self.path)}/"}).result()

    def rename(self, target: Location) -> bool:
        assert isinstance(target, OnDisk)
        target.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.path.rename(target.path)
        except OSError:  # A mounted bucket can't rename a folder.
            return False
        return True


@dataclass(frozen=True)
class InBucket(Location):
    bucket: Bucket
    key: str

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    def __truediv__(self, name: str) -> "InBucket":
        return InBucket(self.bucket, self._folder + name)

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}".removesuffix("/")

    @property
    def _folder(self) -> str:
        return self.key and f"{self.key}/"

    def exists(self) -> bool:
        return any(key == self.key or key.startswith(self._folder) for key in self.bucket.keys(self.key))

    def names(self, prefix: str = "") -> list[str]:
        return sorted({name.partition("/")[0] for name in self._below(prefix)})

    def files(self) -> list[str]:
        return sorted(self._below(""))

    def _below(self, prefix: str) -> list[str]:
        keys = self.bucket.keys(self._folder + prefix)
        return [key.removeprefix(self._folder) for key in keys if not key.endswith("/")]  # Consoles mark folders so.

    def open(self) -> BinaryIO:
        return io.BytesIO(self.bucket.read(self.key))

    def write(self, content: str | bytes, confirm: Callable[[], None] | None = None) -> None:
        content = content.encode() if isinstance(content, str) else content
        if confirm:
            self.bucket.write_confirmed(self.key, content, confirm)
        else:
            self.bucket.write(self.key, content)

    @contextlib.contextmanager
    def replacing(self) -> Iterator[Path]:
        with scratch_folder() as scratch:
            yield scratch / self.name
            self.write((scratch / self.name).read_bytes())

    def create(self, content: bytes) -> None:
        self.bucket.create(self.key, content)

    def delete(self) -> None:
        keys = self.bucket.keys(self.key)
        for_each(self.bucket.delete, (key for key in keys if key == self.key or key.startswith(self._folder)))

    @contextlib.contextmanager
    def filling(self) -> Iterator[Path]:
        with scratch_folder() as path:
            yield path
            for_each(lambda name: (self / name).write((path / name).read_bytes()), OnDisk(path).files())

    def database(self) -> tensorstore.KvStore:
        return self.bucket.store / self._folder

    def patiently(self, request: Callable[[], Result]) -> Result:
        return self.bucket.patiently(request)


@contextlib.contextmanager
def writing(folder: PathLike | Location, *, replace: bool = False) -> Iterator[Path]:
    """Gives an empty local folder. What the block puts there is in `folder`, on a disk or in a bucket, afterwards.

    If the block raises, nothing is stored. Each process that calls this stores its own files.

    Args:
        replace: Whether `folder` may hold files already. Those with the names of new ones are replaced, and the
            others stay. By default such a folder is refused before the block runs.
    """
    target = Location.of(folder)
    if not replace and (held := [name for name in target.names() if not name.startswith(".")]):
        raise InputError(f"{target} already holds {shorten(held)}. Delete what is there, or choose another folder.")
    with scratch_folder() as scratch:
        yield scratch
        for name in OnDisk(scratch).files():
            with (target / name).replacing() as draft:
                shutil.move(scratch / name, draft)


def _for_tensorstore(path: Path) -> Path:
    """It takes a backslash for a slash, and refuses its own locks' ending and what isn't UTF-8. A link hides those."""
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
