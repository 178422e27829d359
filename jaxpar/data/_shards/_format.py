"""The interface of a file format: `scan` finds a file's blocks once, and `load` reads one of them."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxpar.data._shards._file import File

SAMPLED_RECORDS = 32


class Block(NamedTuple):
    """Records that are read together. What `start`, `stop` and `mark` count is up to the format."""

    records: int
    size: int  # In memory, roughly.
    start: int
    stop: int
    mark: int = 0


@dataclass
class Contents:
    """What a scan finds in one file.

    Attributes:
        faults: What is wrong with some of the blocks, by number. Each stands for one unreadable record.
        columns: The kind of value in each column of the first records; "" if the format doesn't fix one.
        optional: The columns that some of those records lack.
        lists: The columns in which one of them has an array of other than one value.
    """

    blocks: list[Block] = field(default_factory=list)
    faults: dict[int, str] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    optional: list[str] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)
    checksum: int = 0

    def add_fault(self, fault: str) -> None:
        self.faults[len(self.blocks)] = fault
        self.blocks.append(Block(1, 0, 0, 0))

    def note_columns(self, records: Iterable[Mapping[str, Any]]) -> None:
        records = list(records)
        self.columns = {name: "" for record in records for name in record}
        self.optional = [name for name in self.columns if not all(name in record for record in records)]
        self.lists = sorted({name for record in records for name, x in record.items() if getattr(x, "ndim", 0)})


class Records(ABC):
    """A loaded block. Each record is a new dict, which a transform may change."""

    @abstractmethod
    def __getitem__(self, number: int) -> dict[str, Any]: ...

    def place(self, number: int) -> str | None:
        """Says where a record is, if the format has a better way to say so than by its number in the file."""
        return None


@dataclass(frozen=True)
class Format(ABC):
    """Reads one kind of file. `lists` joins `Contents.lists` of all files; the rest are arguments of `shards`."""

    columns: tuple[str, ...] | None = None
    length: int | None = None
    dtype: str | None = None
    lists: Collection[str] = ()

    @abstractmethod
    def scan(self, file: File) -> Contents: ...

    @abstractmethod
    def load(self, file: File, block: Block) -> Records: ...


def block_bytes(file: File) -> int:
    """Sizes blocks to hide a request's latency, but with several to a file, so that hosts can share small files."""
    return min(max(file.size // 16, 1 << 12), 1 << 20)


def sampled_checksum(file: File, checksum: int = 0) -> int:
    """Checksums the start, the middle and the end of a file that isn't read through to be indexed."""
    size = min(max(file.size // 128, 64), 1 << 12)
    for start in (0, file.size // 2, max(file.size - size, 0)):
        checksum = zlib.crc32(file.read(start, min(start + size, file.size)), checksum)
    return checksum
