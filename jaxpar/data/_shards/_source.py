"""The source that `shards` returns."""

import bisect
import dataclasses
import logging
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxpar import cluster
from jaxpar._errors import InputError, check_choice, check_count, shorten
from jaxpar.data._native import NEVER_SKIPPED, MapInOrder, Native
from jaxpar.data._order import USUAL_STRANDS, Blocks
from jaxpar.data._shards._file import File
from jaxpar.data._shards._format import Format, Records
from jaxpar.data._shards._framed import JsonLines, WebDataset
from jaxpar.data._shards._index import REQUESTS, Index
from jaxpar.data._shards._listing import find_files
from jaxpar.data._shards._tables import Npy, Parquet, Raw
from jaxpar.data._shards._tf_records import ArrayRecord, TfRecord
from jaxpar.data._workers import Lru, ordered_map
from jaxpar.storage import digest

_log = logging.getLogger("jaxpar")

_FORMATS: dict[str, type[Format]] = {
    "parquet": Parquet,
    "jsonl": JsonLines,
    "tar": WebDataset,
    "tfrecord": TfRecord,
    "arrayrecord": ArrayRecord,
    "npy": Npy,
    "bin": Raw,
}
_WINDOW_BYTES = 1 << 28  # The usual size of all strands' windows together.
_OPEN_BYTES = 1 << 30  # Strands are halved until a block for each fits in this.
_MOST_STRANDS = 1 << 16
_MOST_NAMED = 256  # More files share their digests in a run's config.
_PIECE = 1 << 22
_WASTE = 16  # Records loaded for each that is used, past which the order is taken to be a bad one.


def shards(
    files: Any,
    *,
    columns: Sequence[str] | None = None,
    format: str | None = None,
    length: int | None = None,
    dtype: Any = None,
    strands: int | None = None,
    window: int | None = None,
    lanes: None = None,
) -> "Shards":
    """A source over files that are read in place. `source[i]` is the i-th record in file order, as a dict.

    `fit` shuffles it so that each file is read about once in an epoch, by all hosts together. A wrapper of your own
    would hide that order from it, so transform records with `jaxpar.data.map`.

    Args:
        files: A path, a glob, a folder, an s3, gs or http(s) URL, or a list of those. `{000..127}` is a range.
        columns: Keeps only these. Of Parquet, the others aren't read.
        format: "parquet", "jsonl", "tar", "tfrecord", "arrayrecord", "npy" or "bin", if the names don't show it.
        length: Cuts flat token arrays into records of this many tokens, and leaves out the rest of each file.
            Without it, records have 1,024 tokens, and the last of a file may be shorter.
        dtype: That of the tokens in a `.bin` file; uint16 by default.
        strands: How many places of the data are read at a time, a power of two. With fewer strands than hosts, some
            hosts read the same blocks. By default 64, or fewer if blocks are larger than 16 MiB.
        window: How many records of a strand are shuffled together. By default all windows hold 256 MiB.
        lanes: The former name of `strands`, which is refused.
    """
    if lanes is not None:
        raise InputError(f"The argument lanes= of shards is now called strands=. Pass strands={lanes}.")
    if format is not None:
        check_choice("format", format, _FORMATS)
    for name, count in {"length": length, "strands": strands, "window": window}.items():
        check_count(name, count, optional=True)
    if strands and (strands & (strands - 1) or strands > _MOST_STRANDS):
        raise InputError(f"strands must be a power of two, up to {_MOST_STRANDS}, not {strands}.")
    if columns is not None and (isinstance(columns, str) or not len(columns)):
        raise InputError(f"columns must be a list of names, such as ['text'], not {columns!r}.")
    found, format = find_files(files, format)
    if (length and format not in ("npy", "bin")) or (dtype is not None and format != "bin"):
        raise InputError(f"length is for .npy and .bin files, and dtype for .bin files, but these are {format} files.")
    try:
        dtype = None if dtype is None else np.dtype(dtype).str
    except TypeError:
        raise InputError(f"dtype must be a NumPy type, such as 'uint32', not {dtype!r}.") from None
    reader = _FORMATS[format](None if columns is None else tuple(columns), length, dtype)
    source = Shards(found, reader, strands and int(strands), window and int(window))
    if cluster.world_size() == 1:  # Otherwise it waits for `prepare`, where the hosts can share the work.
        len(source)
    return source


class Shards(Native):
    """Finds a record through the index, and keeps the blocks that the strands are reading in memory."""

    def __init__(self, files: list[File], format: Format, strands: int | None, window: int | None) -> None:
        self._files, self._format, self._strands, self._window = files, format, strands, window
        self._opened: Index | None = None
        self._loaded: Lru[Records | str] = Lru(0)
        self._unused, self._warned = 0, False
        self._has_folder_columns = any(file.columns for file in files)

    def prepare(self, map_in_order: MapInOrder) -> None:
        if all(cluster.gather(self._opened is None)):
            self._open(together=True)

    @property
    def _index(self) -> Index:
        return self._opened or self._open(together=False)

    def _open(self, *, together: bool) -> Index:
        index = self._opened = Index(self._files, self._format, together=together)
        self._format = dataclasses.replace(self._format, lists=index.lists)
        self.make_room(0)
        if index.faults:
            faults = (f"{self._files[index.file_of(block)].name}: {fault}" for block, fault in index.faults.items())
            _log.warning("Each of these counts as one unreadable example.\n%s", shorten(faults, separator="\n"))
        return index

    def __len__(self) -> int:
        return int(self._index.starts[-1])

    def __getitem__(self, index: Any) -> Any:
        """Returns a record, or for a slice a source of those records that is read like this one."""
        if isinstance(index, slice):
            return Sliced(self, range(len(self))[index])
        block, number = self._locate(index)
        records = self._loaded.get(block, self._load)
        self._unused = max(self._unused - _WASTE, 0)
        try:
            if isinstance(records, str):
                raise ValueError(records)
            record = records[number]
            if self._has_folder_columns:
                record = dict(self._files[self._index.file_of(block)].columns) | record
            return record if self._format.columns is None else {name: record[name] for name in self._format.columns}
        except NEVER_SKIPPED:
            raise
        except (ValueError, KeyError) as error:
            fault = f"it has no column {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{self.describe(index)}: {fault}.") from None

    def describe(self, index: int) -> str:
        block, number = self._locate(index)
        file = self._index.file_of(block)
        records = self._loaded.get(block, self._load)
        first = self._index.starts[block] - self._index.starts[self._index.first_blocks[file]]
        place = None if isinstance(records, str) else records.place(number)
        return f"{self._files[file].name}, {place or f'record {first + number}'}"

    def _locate(self, index: int) -> tuple[int, int]:
        starts, index = self._index.starts.data, operator.index(index)
        if not -starts[-1] <= index < starts[-1]:
            raise IndexError(f"There is no record {index}: the files hold {starts[-1]}.")
        index %= starts[-1]
        block = bisect.bisect_right(starts, index) - 1
        return block, index - starts[block]

    def _load(self, number: int) -> tuple[Records | str, int]:
        """Returns a block or its fault, and its cost in the cache."""
        block, blocks = self._index.block(number), self.blocks()
        cost = min(block.records, blocks.window)
        self._unused += cost
        if self._unused > _WASTE * self._loaded.capacity and not self._warned:
            self._warned = True
            _log.warning(
                "Blocks of %s are read again and again. A sampler or a wrapper other than jaxpar.data.map hides the "
                "files' layout from fit.",
                self._files[0].name,
            )
        try:
            file = self._files[self._index.file_of(number)]
            return self._index.faults.get(number) or self._format.load(file, block), cost
        except NEVER_SKIPPED:
            raise
        except Exception as error:  # Each library has its own. Kept, so that the block isn't read for each record.
            return f"its block is damaged ({error})", cost

    def blocks(self) -> Blocks:
        index = self._index
        strands = self._strands or 1 << (
            min(max(_OPEN_BYTES // (index.most_bytes or 1), 1), USUAL_STRANDS).bit_length() - 1
        )
        window_bytes = max(_WINDOW_BYTES // strands, index.most_bytes)
        return Blocks(index.runs, strands, self._window or max(window_bytes * len(self) // (index.size or 1), 1))

    def make_room(self, examples: int) -> None:
        """A strand needs its window and the blocks at both ends of it, and is given some slack for the next."""
        blocks = self.blocks()
        needed = 3 * blocks.window // 2 + 2 * min(self._index.most_records, blocks.window) + examples
        self._loaded.capacity = max(self._loaded.capacity, blocks.strands * needed)

    def fetch(self, indices: np.ndarray) -> None:
        """Downloads blocks side by side, since each request mostly waits."""
        if self._files[0].is_remote:
            blocks = np.unique(self._index.starts.searchsorted(indices, side="right") - 1).tolist()
            if len(missing := [block for block in blocks if block not in self._loaded]) > 1:
                threads = min(len(missing), REQUESTS)
                for _ in ordered_map(lambda block: self._loaded.get(block, self._load), missing, threads):
                    pass

    def files(self) -> dict[str, str]:
        """Names the files without their folders, so that the data may move."""
        blocks, step = self.blocks(), -(-len(self._files) // _MOST_NAMED)
        digests = {}
        for first in range(0, len(self._files), step):
            group = self._files[first : first + step]
            names = dict.fromkeys(file.name.rpartition("/")[2] for file in (group[0], group[-1]))
            checksums = self._index.checksums[first : first + step].tobytes()
            digests[f"{' to '.join(names)} (file {first + 1})"] = digest(checksums, 16)
        return digests | {"strands= and window=": f"{blocks.strands} {blocks.window}"}

    def checksum(self, most_bytes: int) -> str | None:
        if any(file.is_remote for file in self._files) or sum(file.size for file in self._files) > most_bytes:
            return None
        pieces = ((file, at) for file in self._files for at in range(0, file.size, _PIECE))
        return digest((file.read(at, min(at + _PIECE, file.size)) for file, at in pieces), 32)


class Sliced(Native):
    """A run of the records of shards, such as all but those held out."""

    def __init__(self, source: Any, records: range) -> None:
        if records.step != 1:
            raise InputError("A slice of shards takes no step, since all their blocks would still have to be read.")
        self._source, self._records = source, records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._records[index]
        return Sliced(self._source, chosen) if isinstance(chosen, range) else self._source[chosen]

    def describe(self, index: int) -> str:
        return str(self._source.describe(self._records[index]))

    def blocks(self) -> Blocks:
        whole = self._source.blocks()
        return Blocks(np.unique(np.clip(whole.starts - self._records.start, 0, len(self))), whole.strands, whole.window)

    def fetch(self, indices: np.ndarray) -> None:
        self._source.fetch(indices + self._records.start)

    def make_room(self, examples: int) -> None:
        self._source.make_room(examples)

    def files(self) -> dict[str, str]:
        return self._source.files() | {"the slice": f"{self._records.start}:{self._records.stop}"}

    def checksum(self, most_bytes: int) -> str | None:
        return self._source.checksum(most_bytes)
