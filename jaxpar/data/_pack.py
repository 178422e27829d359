"""Documents packed into rows of one length.

Neighbouring documents form a *window*, which is packed on its own. Their lengths are measured once, so a row can be
found without reading what comes before it, and a host reads only the documents of its own rows.
"""

import bisect
import contextlib
import functools
import hashlib
import itertools
import logging
import operator
import shutil
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxpar import cluster
from jaxpar._errors import InputError, check_count
from jaxpar.data._cursor import Cursor
from jaxpar.data._lru import Lru
from jaxpar.data._mix import Mixture
from jaxpar.data._native import MapInOrder, Native, SourceError, native, survey, surveyed_once
from jaxpar.data._sources import Mapped, Stream, as_source, draws_randomly, read, where_is
from jaxpar.data._strands import USUAL_STRANDS, Blocks

_log = logging.getLogger("jaxpar")

_VERSION = 1
_UNREADABLE = -1
_PART = 2048  # Documents that a worker measures at a time, unless a block has more.
_SAMPLES = 16
_STRAND_TOKENS = 1 << 20  # Shuffled together, for a source that has no windows of its own.

Piece = tuple[int, int, int]
"""A document, and a range of its tokens."""


def pack(source: Any, length: int, field: str | Sequence[str] = "tokens") -> Any:
    """Rows of `length` tokens, with `segments` and `positions`. No token is lost.

    A document that fits a row stays whole; a longer one is cut into pieces. `segments` numbers a row's documents or
    pieces from 1, and is 0 on padding. `positions` counts from 0 in each. Mask attention and the loss by `segments`.

    The documents are read once to measure them, so a map before `pack` makes the same random draws in every epoch.

    Args:
        field: The documents' field of tokens, or several fields with a value for each token. Others are left out.
    """
    check_count("length", length)
    fields = (field,) if isinstance(field, str) else tuple(field)
    if not fields or {"segments", "positions"} & set(fields):
        raise InputError(f"pack needs a field of tokens other than 'segments' and 'positions', not {field!r}.")
    source, packer = as_source(source, may_be_empty=True), _Packer(int(length), fields)
    if isinstance(source, Stream):
        return Stream(_PackedStream(source, packer))
    if not isinstance(source, Mixture):
        return Packed(source, packer)
    # The weights are shares of documents. As shares of rows, they give the same with no state to keep.
    rows = [Packed(each, packer) for each in source.sources]
    return Mixture(rows, lambda: source.shares * [len(each) for each in rows] / np.diff(source.starts))


class _Packer:
    def __init__(self, length: int, fields: tuple[str, ...]) -> None:
        self.length, self.fields = length, fields
        # A window leaves half a row empty on average, and is held in memory.
        self.window_tokens = length * min(max(_STRAND_TOKENS // length, 64), 256)

    def arrays(self, document: Any) -> list[np.ndarray]:
        if not isinstance(document, Mapping):
            document = {self.fields[0]: document}
        if missing := [name for name in self.fields if name not in document]:
            raise SourceError(f"pack needs the field {missing[0]!r}, but a document has {list(document)}. Pass field=.")
        arrays = [np.atleast_1d(document[name]) for name in self.fields]
        for name, array in zip(self.fields, arrays, strict=True):
            if array.dtype.kind in "SU":
                raise SourceError(f"pack needs numbers, but {name!r} is text. Tokenise it first, with jaxpar.data.map.")
            if array.dtype.kind not in "biuf" or array.shape != (len(arrays[0]),):
                raise ValueError(f"{name!r} needs one number per token, but is {array.dtype}{list(array.shape)}")
        return arrays

    def arrange(self, lengths: Sequence[int]) -> list[list[Piece]]:
        """Best fit, from the longest document down. An unreadable one gets a row of its own, to be skipped."""
        rows: list[list[Piece]] = []
        rests = []
        for document, count in enumerate(lengths):
            if count == _UNREADABLE:
                rows.append([(document, 0, 0)])
                continue
            whole = count - count % self.length
            rows += [[(document, start, start + self.length)] for start in range(0, whole, self.length)]
            if count > whole:
                rests.append((whole - count, document, whole))
        spaces: list[tuple[int, int]] = []
        for negative, document, start in sorted(rests):
            if (best := bisect.bisect_left(spaces, (-negative, 0))) < len(spaces):
                space, row = spaces.pop(best)
            else:
                space, row = self.length, len(rows)
                rows.append([])
            rows[row].append((document, start, start - negative))
            bisect.insort(spaces, (space + negative, row))
        return rows

    def row(self, pieces: Sequence[Piece], documents: Sequence[list[np.ndarray]]) -> dict[str, np.ndarray]:
        counts = np.array([stop - start for _, start, stop in pieces])
        filled = {
            name: np.concatenate([arrays[n][a:b] for (_, a, b), arrays in zip(pieces, documents, strict=True)])
            for n, name in enumerate(self.fields)
        }
        filled["segments"] = np.repeat(np.arange(1, len(pieces) + 1), counts)
        filled["positions"] = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        row = {}
        for name, values in filled.items():
            # One type for all rows, however each source stores its tokens.
            row[name] = np.zeros(self.length, np.int32 if values.dtype.kind in "iu" else values.dtype)
            row[name][: len(values)] = values
            if values.itemsize > 2 and values.dtype.kind in "iu" and (row[name][: len(values)] != values).any():
                raise SourceError(f"pack's rows are int32, which can't hold all the values of {name!r}.")
        return row


class Packed(Native):
    def __init__(self, source: Any, packer: _Packer) -> None:
        self._source, self._packer = source, packer
        self._measured: _Table | None = None
        self._windows: Lru[list[list[Piece]]] = Lru(1 << 20)
        self._long: Lru[list[np.ndarray]] = Lru(2 * USUAL_STRANDS * _STRAND_TOKENS)

    def prepare(self, map_in_order: MapInOrder) -> None:
        native(self._source).prepare(map_in_order)
        if all(cluster.gather(self._measured is None)):
            self._measure(map_in_order, together=True)

    @property
    def _table(self) -> "_Table":
        return self._measured or self._measure(map, together=False)

    def _measure(self, map_in_order: MapInOrder, *, together: bool) -> "_Table":
        count, blocks = len(self._source), native(self._source).blocks()
        edges = blocks.starts if blocks else np.arange(count + 1)
        if count and draws_randomly(self._source):
            _log.warning("A map before pack draws the same random numbers in every epoch. Map the rows to vary them.")

        cuts = np.unique(np.r_[edges[edges.searchsorted(np.arange(0, count, _PART))], count]).tolist()
        measured = []

        def run(together: bool) -> list[np.ndarray]:
            measured.append(together)
            parts = list(itertools.starmap(range, itertools.pairwise(cuts)))
            return survey("Measuring documents", self._lengths, parts, map_in_order, together=together)

        def refilled(table: _Table) -> bytes:
            """A document's length is checked when its row is read, but an empty one is in no row."""
            if together in measured or not isinstance(self._source, Mapped):
                return b""
            parts = [first + np.flatnonzero(table.lengths[first:stop] == 0) for first, stop in itertools.pairwise(cuts)]
            found = survey("Checking empty documents", self._lengths, parts, map_in_order, together=together)
            return b"".join(part.tobytes() for part in found) if any(part.any() for part in found) else b""

        if files := native(self._source).files():
            # A map can't be told from another by its code, so it is known by what it makes of the documents.
            samples = [self._digest(document) for document in _sampled(count)]
            key = hashlib.sha256(repr((_VERSION, files, vars(self._packer), samples)).encode())
            write = functools.partial(_Table.write, self._packer, edges)
            while True:
                table = _Table.open(surveyed_once(f"packs/{key.hexdigest()[:32]}", run, write, together=together))
                if not (lengths := refilled(table)):
                    break
                key.update(lengths)
        else:
            table = _Table(_Table.arrays(self._packer, edges, run(together)))
        if blocks and count:
            # A strand now reads whole groups of blocks.
            native(self._source).make_room(2 * int(np.diff(table.documents[table.groups]).max()))
        self._measured = table
        return table

    def _document(self, number: int) -> list[np.ndarray]:
        return self._packer.arrays(read(self._source, number, (0, 0, number)))

    def _digest(self, number: int) -> str | None:
        try:
            return hashlib.sha256(b"".join(array.tobytes() for array in self._document(number))).hexdigest()
        except SourceError:
            raise
        except Exception:
            return None

    def _lengths(self, part: range | np.ndarray) -> np.ndarray:
        lengths, failures = np.full(len(part), _UNREADABLE, np.int32), []
        native(self._source).fetch(np.array(part))
        for place, number in enumerate(part):
            try:
                lengths[place] = len(self._document(int(number))[0])
            except SourceError:
                raise
            except Exception as error:
                failures.append(error)
                if not part[0] and len(failures) == min(len(self._source), 100) == place + 1:
                    cause = f"{type(failures[0]).__name__}: {failures[0]}"
                    raise InputError(f"pack can't read any of the first documents. The first gave {cause}") from error
        return lengths

    def __len__(self) -> int:
        return int(self._table.rows[-1])

    def _pieces(self, index: int) -> list[Piece]:
        index = range(len(self))[operator.index(index)]
        window = int(self._table.rows.searchsorted(index, side="right")) - 1
        first, row = int(self._table.documents[window]), index - int(self._table.rows[window])
        return [(first + number, a, b) for number, a, b in self._windows.get(window, self._arranged)[row]]

    def _arranged(self, window: int) -> tuple[list[list[Piece]], int]:
        first, stop = self._table.documents[window : window + 2]
        rows = self._packer.arrange(self._table.lengths[first:stop].tolist())
        return rows, sum(map(len, rows))

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        pieces, documents = self._pieces(index), []
        for number, _, _ in pieces:
            if (count := int(self._table.lengths[number])) > self._packer.length:  # Several rows need it.
                documents.append(
                    self._long.get(number, lambda number: (found := self._document(number), len(found[0])))
                )
            else:
                documents.append(self._document(number))
            if len(documents[-1][0]) != count:
                self._table.discard()
                raise SourceError(
                    f"Document {number} has {len(documents[-1][0])} tokens, but "
                    f"{'was unreadable' if count == _UNREADABLE else f'had {count}'} when pack measured it. If its "
                    "source or a map has changed since, run again. If a map is random, let it draw from its rng alone."
                )
        return self._packer.row(pieces, documents)

    def describe(self, index: int) -> str:
        number = self._pieces(index)[0][0]
        return where_is(self._source, number) or f"document {number}"

    def blocks(self) -> Blocks:
        table, inner = self._table, native(self._source).blocks()
        if inner is None:
            return Blocks(table.rows, USUAL_STRANDS, max(_STRAND_TOKENS // self._packer.length, 1))
        return Blocks(table.rows[table.groups], inner.strands, max(inner.window * len(self) // len(table.lengths), 1))

    def fetch(self, indices: np.ndarray) -> None:
        if native(self._source).blocks():
            documents = [piece[0] for index in indices.tolist() for piece in self._pieces(index)]
            native(self._source).fetch(np.array(documents, np.int64))

    def files(self) -> dict[str, str]:
        packing = hashlib.sha256(self._table.rows.tobytes() + self._table.documents.tobytes()).hexdigest()[:16]
        return native(self._source).files() | {"the packing": f"{self._packer.length} {packing}"}


def _sampled(count: int) -> list[int]:
    """From both ends only, since each place costs a block."""
    return [*range(min(count, _SAMPLES)), *range(max(count - _SAMPLES, _SAMPLES), count)]


class _Table:
    """What measuring found, in memory or mapped from a `folder`.

    Attributes:
        lengths: Of each document.
        documents: The first document of each window, and last their number.
        rows: Likewise, the first row.
        groups: The windows that start at a block of the source, and last their number.
    """

    NAMES = ("lengths", "documents", "rows", "groups")

    def __init__(self, arrays: Sequence[np.ndarray], folder: Path | None = None) -> None:
        self.lengths, self.documents, self.rows, self.groups = self._arrays = arrays
        self._folder = folder

    def __reduce__(self) -> Any:
        return (_Table.open, (self._folder,)) if self._folder else (_Table, (self._arrays,))

    @staticmethod
    def arrays(packer: _Packer, edges: np.ndarray, parts: list[np.ndarray]) -> list[np.ndarray]:
        lengths = np.concatenate([np.zeros(0, np.int32), *parts])
        tokens = np.r_[0, np.cumsum(np.maximum(lengths, 0), dtype=np.int64)]
        at_edges, size, documents, groups, edge = tokens[edges], packer.window_tokens, [0], [0], 0
        while edge < len(edges) - 1:
            start, edge = at_edges[edge], int(at_edges.searchsorted(at_edges[edge] + size))
            if edge >= len(edges) - 1 or tokens[-1] - at_edges[edge] < size:
                edge = len(edges) - 1
            count = max(int(at_edges[edge] - start) // size, 1)
            inner = tokens.searchsorted(start + (at_edges[edge] - start) * np.arange(1, count) // count)
            documents += sorted({*inner.tolist(), int(edges[edge])})
            groups.append(len(documents) - 1)
        rows = [len(packer.arrange(lengths[first:stop].tolist())) for first, stop in itertools.pairwise(documents)]
        return [lengths, np.array(documents), np.cumsum([0, *rows]), np.array(groups)]

    @classmethod
    def write(cls, packer: _Packer, edges: np.ndarray, parts: list[np.ndarray], folder: Path) -> None:
        for name, array in zip(cls.NAMES, cls.arrays(packer, edges, parts), strict=True):
            np.save(folder / f"{name}.npy", array)

    @classmethod
    def open(cls, folder: Path) -> "_Table":
        try:
            return cls([np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in cls.NAMES], folder)
        except (OSError, ValueError, EOFError) as error:
            raise SourceError(f"What pack has measured is damaged ({error}). Delete {folder}.") from None

    def discard(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


class _PackedStream:
    def __init__(self, stream: Stream, packer: _Packer) -> None:
        self._stream, self._packer, self._epoch = stream, packer, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> "_PackedRows":
        return _PackedRows(self._stream, self._packer, self._epoch)


class _PackedRows(Iterator[dict[str, np.ndarray]]):
    """The rows of an iterable. Their state is the iterable's at the start of the window, and the rows given since."""

    def __init__(self, stream: Stream, packer: _Packer, epoch: int) -> None:
        self._stream, self._packer, self._epoch = stream, packer, epoch
        self.set_state({"source": None, "documents": 0, "rows": 0})

    def get_state(self) -> dict[str, Any]:
        return self._state

    def set_state(self, state: dict[str, Any]) -> None:
        self._state, self._generator = state, self._rows(**state)

    def __next__(self) -> dict[str, np.ndarray]:
        return next(self._generator)

    def close(self) -> None:
        self._generator.close()

    def _rows(self, source: Any, documents: int, rows: int) -> Generator[dict[str, np.ndarray], None, None]:
        with contextlib.closing(Cursor(self._stream.iterable, self._epoch, source)) as cursor:
            cursor.skip(documents if source is None else 0)
            while window := self._window(cursor, documents):
                arranged = self._packer.arrange([len(arrays[0]) for arrays in window])
                for done, pieces in enumerate(arranged[rows:], rows + 1):
                    self._state = {"source": source, "documents": documents, "rows": done}
                    yield self._packer.row(pieces, [window[number] for number, _, _ in pieces])
                source, documents, rows = cursor.state(), documents + len(window), 0

    def _window(self, cursor: Cursor, first: int) -> list[list[np.ndarray]]:
        window, tokens = [], 0
        for number, example in enumerate(cursor.examples, first):
            window.append(self._packer.arrays(read(self._stream.holding({number: example}), number, (0, 0, number))))
            if (tokens := tokens + len(window[-1][0])) >= self._packer.window_tokens:
                break
        return window
