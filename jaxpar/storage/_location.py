"""A file or a folder, on a disk or in a store such as a bucket. A file there is written whole or not at all."""

import contextlib
import functools
import io
import os
import re
import shutil
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import tensorstore

from jaxpar._errors import InputError, shorten
from jaxpar.storage._requests import for_each
from jaxpar.storage._stores import STORES, Entry, Store, store_at
from jaxpar.storage._writing import PathLike, crc32, draft_name, parse_versioned, plain_path, replacing, scratch_folder

Result = TypeVar("Result")
Confirm = Callable[[], None]
"""Raises an InputError if another run has taken the folder over."""

_ADDRESS = re.compile(r"([a-zA-Z][\w+.-]+)://([^/]*)/?(.*)", re.DOTALL)
_RANGE_BYTES = 16 << 20  # In one request, which has to end within its timeout.


class Location(ABC):
    """A file or a folder, which need not exist."""

    @staticmethod
    def of(where: "PathLike | Location", *, read_only: bool = False) -> "Location":
        """Takes a path or an address such as `s3://bucket/run`.

        With `read_only`, that may be an HTTP address too, and a path is taken as it is, without resolving its links.
        """
        if isinstance(where, Location):
            return where
        text = os.fspath(where)
        if not (address := _ADDRESS.match(text)):
            if text.partition(":/")[0] in STORES and ":/" in text:
                raise InputError(f"{text} has lost a slash, as an address does inside a Path. Pass it as a string.")
            return OnDisk(text if read_only else str(Path(text).expanduser().resolve()))
        scheme, name, key = address.groups()
        if scheme not in (known := [each for each, kind in STORES.items() if read_only or not kind.is_read_only]):
            shown = text.partition("?")[0]
            raise InputError(f"{shown} is a {scheme}:// address. Use a path, or an address of {', '.join(known)}.")
        store = store_at(scheme, name)
        return Remote(store, key if store.is_read_only else "/".join(filter(None, key.split("/"))))

    @property
    def local(self) -> Path | None:
        """The path, if this is on a disk."""
        return None

    @property
    def is_remote(self) -> bool:
        """Whether requests go over a network, where they may wait for an outage to end."""
        return self.local is None

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def entry(self) -> Entry | None:
        """This file's size and version, or None if this is no file."""

    @abstractmethod
    def names(self, prefix: str = "") -> list[str]:
        """The sorted names of this folder's files and folders that start with `prefix`."""

    @abstractmethod
    def entries(self, enter: Callable[[str], bool] | None = None) -> list[Entry]:
        """The files below this folder at any depth, named by their paths from here, and sorted.

        Args:
            enter: Chooses the folders to look into, by their paths, and has links to folders followed too. A folder
                that isn't chosen is listed as `path/`. What can't be read, such as a broken link, has the size -1.
        """

    def files(self) -> list[str]:
        return [entry.name for entry in self.entries() if entry.size >= 0]

    @abstractmethod
    def open(self) -> BinaryIO: ...

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    @abstractmethod
    def read_range(self, start: int, stop: int) -> tuple[bytes, Entry]:
        """Some bytes of this file, and the entry that shows which version they are from."""

    def read_versioned(self, newest: int) -> dict[str, Any]:
        return parse_versioned(self.read(), newest, str(self))

    def checksum(self) -> int:
        with self.open() as file:
            return crc32(file)

    def write(self, content: str | bytes, confirm: Confirm | None = None) -> None:
        """Replaces the file in one step, so a kill or a full disk leaves either the old content or the new.

        Args:
            confirm: Fences the write off from a run that takes the folder over. The content is stored as a draft, then
                this is called, and then the draft is moved into place. The other run deletes all drafts before it
                starts, so wherever this process freezes, it changes nothing afterwards.
        """
        try:
            self._write(content.encode() if isinstance(content, str) else content, confirm)
        except OSError:
            if confirm:  # Servers differ in what they say of a draft that is gone.
                confirm()
            raise

    @abstractmethod
    def _write(self, content: bytes, confirm: Confirm | None) -> None: ...

    @abstractmethod
    def replacing(self) -> contextlib.AbstractContextManager[Path]:
        """Gives a local path to write a large file to, which replaces this file in one step afterwards."""

    @abstractmethod
    def filling(self) -> contextlib.AbstractContextManager[Path]:
        """Gives a local folder for a library to write to. What it puts there is in this folder afterwards."""

    @abstractmethod
    def create(self, content: bytes) -> None:
        """Writes the file only if there is none. Read it back to learn who was first."""

    def mark(self) -> None:
        """Writes a file whose name is all that counts. It isn't empty, since some servers mishandle that."""
        self.create(b"\n")

    @abstractmethod
    def delete(self) -> None:
        """Deletes this file or folder if it exists. Of a link, only the link goes."""

    def is_link(self) -> bool:
        return False

    def rename(self, target: "Location") -> bool:
        """Renames this folder if that is possible here, and returns whether it was."""
        return False

    @abstractmethod
    def database(self) -> tensorstore.KvStore:
        """This folder, as TensorStore reads it."""

    def patiently(self, request: Callable[[], Result]) -> Result:
        """Runs a request to `database`, and repeats it if it fails in a way that may pass."""
        return request()


@dataclass(frozen=True)
class OnDisk(Location):
    path: str  # Not a `Path`, which takes longer to make than a shard takes to find.

    @property
    def local(self) -> Path:
        return Path(self.path)

    def __truediv__(self, name: str) -> "OnDisk":
        return OnDisk(str(self.local / name))

    def __str__(self) -> str:
        return self.path

    def exists(self) -> bool:
        return self.local.exists()

    def entry(self) -> Entry | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISREG((facts := os.stat(self.path)).st_mode):  # noqa: PTH116
                return Entry(self.name, facts.st_size, str(facts.st_mtime_ns))
        return None

    def names(self, prefix: str = "") -> list[str]:
        try:
            return sorted(entry.name for entry in self.local.iterdir() if entry.name.startswith(prefix))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def entries(self, enter: Callable[[str], bool] | None = None) -> list[Entry]:
        def below(prefix: str, folders: list[str]) -> Iterator[Entry]:
            for item in list(os.scandir(folders[-1])):
                name = prefix + item.name
                try:
                    facts, origin = item.stat(), os.path.realpath(item) if item.is_symlink() else item.path
                    leads_back = item.is_dir() and any(f"{folder}/".startswith(f"{origin}/") for folder in folders)
                    if stat.S_ISREG(facts.st_mode):
                        yield Entry(name, facts.st_size, str(facts.st_mtime_ns), origin)
                    elif item.is_dir() and not leads_back and (enter(name) if enter else origin == item.path):
                        yield from below(f"{name}/", [*folders, origin])
                    elif item.is_dir() and enter:
                        yield Entry(f"{name}/", 0, "")
                except OSError:
                    yield Entry(name, -1, "")

        return sorted(below("", [os.path.realpath(self.local)])) if self.local.is_dir() else []

    def open(self) -> BinaryIO:
        return open(self.path, "rb")  # noqa: PTH123

    def read_range(self, start: int, stop: int) -> tuple[bytes, Entry]:
        with self.open() as file:
            file.seek(start)
            content, facts = file.read(stop - start), os.fstat(file.fileno())
        return content, Entry(self.name, facts.st_size, str(facts.st_mtime_ns))

    def _write(self, content: bytes, confirm: Confirm | None) -> None:
        with replacing(self.local) as draft:
            draft.write_bytes(content)
            if confirm:
                confirm()

    def replacing(self) -> contextlib.AbstractContextManager[Path]:
        return replacing(self.local)

    @contextlib.contextmanager
    def filling(self) -> Iterator[Path]:
        self.local.mkdir(parents=True, exist_ok=True)
        yield plain_path(self.local)

    def create(self, content: bytes) -> None:
        self.local.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), self.local.open("xb") as file:
            file.write(content)

    def delete(self) -> None:
        if self.local.is_dir() and not self.is_link():
            shutil.rmtree(self.local, ignore_errors=True)
        else:
            self.local.unlink(missing_ok=True)

    def is_link(self) -> bool:
        return self.local.is_symlink()

    def rename(self, target: Location) -> bool:
        assert target.local
        target.local.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.local.rename(target.local)
        except OSError:  # A mounted bucket can't rename a folder.
            return False
        return True

    def database(self) -> tensorstore.KvStore:
        return tensorstore.KvStore.open({"driver": "file", "path": f"{plain_path(self.local)}/"}).result()


@dataclass(frozen=True)
class Remote(Location):
    """A key in a store. A folder there is only the common start of some keys."""

    store: Store
    key: str

    def __truediv__(self, name: str) -> "Remote":
        return Remote(self.store, self._prefix + name)

    def __str__(self) -> str:
        return f"{self.store.address}/{self.key}".removesuffix("/")

    @property
    def _prefix(self) -> str:
        return self.key and f"{self.key}/"

    def patiently(self, request: Callable[[], Result]) -> Result:
        return self.store.patiently(request)

    def _ask(self, method: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return self.store.patiently(lambda: method(self.key, *arguments))
        except FileNotFoundError:
            raise FileNotFoundError(2, "No such file", str(self)) from None

    def exists(self) -> bool:
        return bool((entry := self.entry()) and entry.size) or bool(self._below(""))

    def entry(self) -> Entry | None:
        with contextlib.suppress(FileNotFoundError):
            return self._ask(self.store.stat) if self.key else None
        return None

    def names(self, prefix: str = "") -> list[str]:
        return sorted({entry.name.partition("/")[0] for entry in self._below(prefix)})

    def entries(self, enter: Callable[[str], bool] | None = None) -> list[Entry]:
        enter, found = enter and functools.cache(enter), set()
        for entry in self._below(""):
            closed = next((folder for folder in _folders(entry.name) if not enter(folder)), None) if enter else None
            found.add(Entry(f"{closed}/", 0, "") if closed else entry)
        return sorted(found)

    def _below(self, prefix: str) -> list[Entry]:
        """Leaves out the empty objects by which consoles and Hadoop mark folders."""
        found = self.patiently(lambda: self.store.entries(self._prefix + prefix))
        folders = {self.key, *(folder for entry in found for folder in _folders(entry.name))}
        files = (entry for entry in found if entry.size or entry.name not in folders)
        return [entry._replace(name=entry.name.removeprefix(self._prefix)) for entry in files]

    def open(self) -> BinaryIO:
        return io.BytesIO(self._ask(self.store.read)[0])

    def read_range(self, start: int, stop: int) -> tuple[bytes, Entry]:
        spans = [(first, min(first + _RANGE_BYTES, stop)) for first in range(start, stop, _RANGE_BYTES)]
        answers = [self._ask(self.store.read, span) for span in spans]
        return b"".join(content for content, _ in answers), answers[-1][1]

    def _write(self, content: bytes, confirm: Confirm | None) -> None:
        if confirm is None:
            return self._ask(self.store.write, content)
        draft = Remote(self.store, self.key.removesuffix(self.name) + draft_name(self.name))
        draft.write(content)
        try:
            confirm()
            draft._ask(self.store.copy, self.key)
        finally:
            draft._delete_file()

    @contextlib.contextmanager
    def replacing(self) -> Iterator[Path]:
        with scratch_folder() as scratch:
            yield scratch / self.name
            self._ask(self.store.write, scratch / self.name)

    @contextlib.contextmanager
    def filling(self) -> Iterator[Path]:
        with scratch_folder() as scratch:
            yield scratch
            for_each(lambda name: (self / name)._ask(self.store.write, scratch / name), Location.of(scratch).files())

    def create(self, content: bytes) -> None:
        self._ask(self.store.write, content, True)

    def delete(self) -> None:
        for_each(Remote._delete_file, [self / name for name in self.files()] or [self])

    def _delete_file(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._ask(self.store.delete) if self.key else None

    def database(self) -> tensorstore.KvStore:
        return self.patiently(lambda: self.store.database(self._prefix))


def _folders(path: str) -> Iterator[str]:
    """`a/b/c` gives `a` and `a/b`."""
    return (path[: slash.start()] for slash in re.finditer("/", path))


@contextlib.contextmanager
def writing(folder: PathLike | Location, *, replace: bool = False) -> Iterator[Path]:
    """Gives an empty local folder. What the block puts there is in `folder`, on a disk or in a bucket, afterwards.

    If the block raises, nothing is stored. Each process that calls this stores its own files.

    Args:
        replace: Whether `folder` may hold files already. Those with the names of new ones are replaced, and the
            others stay. By default such a folder is refused before the block runs.
    """
    target = Location.of(folder)
    held = [name for name in target.names() if not name.startswith(".")]  # A wrong bucket fails here, before the work.
    if held and not replace:
        raise InputError(f"{target} already holds {shorten(held)}. Delete what is there, or choose another folder.")
    with contextlib.ExitStack() as stack:
        try:
            scratch = stack.enter_context(scratch_folder(target.local) if target.local else target.filling())
        except OSError as error:
            raise InputError(f"Can't write to {target}: {error.strerror}. Choose a writable folder.") from None
        yield scratch
        for name in Location.of(scratch).files() if target.local else ():
            with (target / name).replacing() as draft:
                (scratch / name).replace(draft)
