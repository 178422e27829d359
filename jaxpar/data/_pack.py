"""Documents packed into rows of one length.

Neighbouring documents form a *window*, and `_Packer` arranges each window on its own. There are two ways to the rows.
`Packed` measures all documents first, so it has a length and a host reads only the documents of its own rows. A stream
fills one window after another, so it starts at once, and every host reads all documents.
"""

import bisect
import contextlib
import functools
import itertools
import logging
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxpar import cluster
from jaxpar._errors import InputError, check_count
from jaxpar.data._given import as_source
from jaxpar.data._mix import Mixture
from jaxpar.data._native import NEVER_SKIPPED, MapInOrder, Native, SourceError, native, survey
from jaxpar.data._order import USUAL_STRANDS, Blocks, Permutation, hashed
from jaxpar.data._sources import Key, Mapped, read, where_is, why_unreadable
from jaxpar.data._streams import Cursor, Epoch, Find, Items, Stream, alone, as_stream
from jaxpar.data._workers import Lru, ordered_map
from jaxpar.storage import digest

_log = logging.getLogger("jaxpar")

STREAMED = "the streamed packing"  # Its name in `files`, which tells how a stored run began.
_MOST_MEASURED = 10_000  # `fit` streams more documents than this. New runs would get other rows if it changed.
_MOST_TOKENS = 1 << 24
_UNREADABLE = -1
_TRAINED = "trained"
_PART = 2048  # How many documents a worker measures at a time, unless a block has more.
_CHUNK = 16  # How many documents of a stream a worker reads at a time. They come from one strand.
_STRAND_TOKENS = 1 << 20  # How many tokens are shuffled together, for a source that has no windows of its own.
_IN_THIS_THREAD: MapInOrder = functools.partial(ordered_map, workers=0)

Piece = tuple[int, int, int]
"""A document, and a range of its tokens."""
Document = list[np.ndarray]
"""One array for each field that is packed. After those that were asked for comes `trained`, if it has that."""


def pack(
    source: Any,
    length: int,
    field: str | Sequence[str] = "tokens",
    *,
    measure: bool | None = None,
    split: bool | None = None,
) -> Any:
    """Rows of `length` tokens, with `segments` and `positions`. No token is lost.

    A document that fits a row stays whole; a longer one is cut into pieces. `segments` numbers a row's documents or
    pieces from 1, and is 0 on padding. `positions` counts from 0 in each. Mask attention and the loss by `segments`.

    Args:
        field: The documents' field of tokens, or several fields with a value for each token. Others are left out,
            except for the `trained` that `jaxpar.lm.chat` gives.
        measure: Whether `fit` reads all documents first. It then knows the number of rows, and each host reads only
            its own. Otherwise it starts at once, and every host packs all documents as they come. By default it
            measures up to 10,000 documents. `len`, indexing, a sampler, `evaluate` and `predict` always measure.
        split: Whether a document that is longer than a row is cut, or else refused. By default only conversations,
            which have `trained`, are refused, since an answer would lose its question.
    """
    check_count("length", length)
    if length > _MOST_TOKENS:
        raise InputError(
            f"pack makes rows of at most {_MOST_TOKENS:,} tokens, not {length:,}. Pass the model's length."
        )
    fields = (field,) if isinstance(field, str) else tuple(field)
    if not fields or {"segments", "positions"} & set(fields):
        raise InputError(f"pack needs a field of tokens other than 'segments' and 'positions', not {field!r}.")
    source, packer = as_source(source, may_be_empty=True), _Packer(int(length), fields, measure, split)
    if isinstance(source, Stream):
        if measure:
            raise InputError("pack can't measure an iterable. Leave out measure=, or read the files with shards.")
        return packer.stream(source, _IN_THIS_THREAD)
    if not isinstance(source, Mixture):
        return Packed(source, packer)
    # The weights are shares of documents. As shares of rows, they give the same with no state to keep.
    rows = [Packed(each, packer) for each in source.sources]
    return Mixture(
        rows,
        lambda: source.shares * [len(each) for each in rows] / np.diff(source.starts),
        lambda map_in_order: packer.stream(source, map_in_order) if packer.streams(source.starts[-1]) else None,
    )


class _Packer:
    """Holds the arguments of `pack`, and makes rows of a window of documents."""

    def __init__(self, length: int, fields: tuple[str, ...], measure: bool | None, split: bool | None) -> None:
        self.length, self.fields, self._measure, self._split = length, fields, measure, split
        self._names = tuple(dict.fromkeys((*fields, _TRAINED)))
        # A window leaves half a row empty on average, and is held in memory.
        self.window_tokens = length * min(max(_STRAND_TOKENS // length, 64), 256)

    def streams(self, documents: int) -> bool:
        return documents > _MOST_MEASURED if self._measure is None else not self._measure

    def read(self, source: Any, index: int, key: Key) -> Document:
        document = read(source, index, key)
        if not isinstance(document, Mapping):
            document = {self.fields[0]: document}
        if missing := [name for name in self.fields if name not in document]:
            raise SourceError(f"pack needs the field {missing[0]!r}, but a document has {list(document)}. Pass field=.")
        arrays = [np.atleast_1d(document[name]) for name in self._names if name in document]
        for name, array in zip(self._names, arrays, strict=False):
            if array.dtype.kind in "SU":
                raise SourceError(f"pack needs numbers, but {name!r} is text. Tokenise it first, with jaxpar.data.map.")
            if array.dtype.kind not in "biuf" or array.shape != (len(arrays[0]),):
                raise ValueError(f"{name!r} needs one number per token, but is {array.dtype}{list(array.shape)}")
        if len(arrays[0]) > self.length and not (_TRAINED not in document if self._split is None else self._split):
            raise SourceError(
                f"{where_is(source, index) or f'Document {index}'} has {len(arrays[0])} tokens, but a row has "
                f"{self.length}. Make the rows longer, shorten or remove that document, or let pack cut it: split=True."
            )
        return arrays

    def arrange(self, lengths: Sequence[int]) -> list[list[Piece]]:
        """Returns the pieces of each row, by best fit from the longest document down.

        An unreadable document gets a row of its own, so that skipping that row loses nothing else.
        """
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

    def row(self, pieces: Sequence[Piece], documents: Sequence[Document]) -> dict[str, np.ndarray]:
        counts = np.array([stop - start for _, start, stop in pieces])
        if len(set(map(len, documents))) > 1:
            raise SourceError(f"Only some of the documents have {_TRAINED!r}. Give the others one that is all true.")
        filled = {
            name: np.concatenate([arrays[n][a:b] for (_, a, b), arrays in zip(pieces, documents, strict=True)])
            for n, name in enumerate(self._names[: len(documents[0])])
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

    def try_read(self, source: Any, index: int, key: Key) -> Document | str:
        """Returns a document, or the reason why it can't be read."""
        try:
            return self.read(source, index, key)
        except NEVER_SKIPPED:
            raise
        except Exception as error:
            return why_unreadable(source, index, error)

    def stream(self, source: Any, map_in_order: MapInOrder) -> Stream:
        """Packs as the documents come. An item is a row, or the reason why a document can't be read."""
        settings = {} if isinstance(source, Stream) else {STREAMED: str(self.length)}
        documents = as_stream(source, _CHUNK * USUAL_STRANDS)
        items = functools.partial(self._rows, documents, None if documents is source else map_in_order)
        return Stream(items, _readable_row, {"the documents": source}, settings, documents.is_endless)

    def _rows(self, stream: Stream, map_in_order: MapInOrder | None, epoch: Epoch, state: Any, cursor: Cursor) -> Items:
        """Yields one epoch. Its state is that of the documents at the start of the window, and the rows given since.

        Workers read ahead, and rows are shuffled, only with `map_in_order`. An iterable has none: its state must be
        taken between two windows, and its order is its own.
        """
        state = state or {"source": None, "documents": 0, "rows": 0}
        first, skipped = state["documents"], state["rows"]
        seed, number = (epoch.seed, epoch.number) if map_in_order else (0, 0)
        with contextlib.ExitStack() as stack:
            inner = Cursor(stream, epoch, {"state": state["source"], "taken": first})
            stack.callback(inner.close)
            keyed = ((item, (seed, number, place)) for place, item in enumerate(inner, first))
            chunks = iter(lambda: _Chunk(itertools.islice(keyed, _CHUNK if map_in_order else 1)), [])
            reading = (map_in_order or _IN_THIS_THREAD)(functools.partial(self._read_chunk, stream.find), chunks)
            stack.callback(reading.close)
            documents = itertools.chain.from_iterable(reading)
            while True:
                state = {"source": first if map_in_order else inner.mark()["state"], "documents": first}
                window, count = self._window(documents)
                if not count:
                    return
                rows = self.arrange([_UNREADABLE if isinstance(each, str) else len(each[0]) for each in window])
                if map_in_order and epoch.shuffle:
                    order = Permutation(len(rows), int(hashed(seed, number)[0]), first)
                    rows = [rows[place] for place in order.between(0, len(rows))]
                for done, pieces in enumerate(rows[skipped:], skipped + 1):
                    cursor.state = functools.partial(dict, state, rows=done)
                    found = [window[document] for document, _, _ in pieces]
                    yield found[0] if isinstance(found[0], str) else self.row(pieces, found)
                first, skipped = first + count, 0

    def _read_chunk(self, find: Find, chunk: "_Chunk") -> list[Document | str]:
        return [self.try_read(*find(item), key) for item, key in chunk]

    def _window(self, documents: Iterable[Document | str]) -> tuple[list[Any], int]:
        """Takes a window's worth of documents. Returns those that aren't empty, and how many it took."""
        window, tokens, count = [], 0, 0
        for document in documents:
            size = self.length if isinstance(document, str) else len(document[0])
            window += [document] if size else []
            count, tokens = count + 1, tokens + size
            if tokens >= self.window_tokens:
                break
        return window, count


class _Chunk(list[tuple[Any, Key]]):
    def __str__(self) -> str:  # For the message of a worker that dies.
        return "documents to pack"


def _readable_row(item: Any) -> tuple[Any, int]:
    if isinstance(item, str):
        raise InputError(f"its document is missing. {item}")
    return alone(item)


class _Table(NamedTuple):
    """What measuring the documents has found.

    Attributes:
        lengths: The number of tokens in each document.
        documents: The first document of each window, and last the number of documents.
        rows: The first row of each window, and last the number of rows.
        groups: The windows that start at a block of the source, and last the number of windows.
    """

    lengths: np.ndarray
    documents: np.ndarray
    rows: np.ndarray
    groups: np.ndarray


def _table_of(packer: _Packer, edges: np.ndarray, lengths: np.ndarray) -> _Table:
    """Cuts documents into windows of about equal size, at the `edges` of the source's blocks where it can."""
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
    return _Table(lengths, np.array(documents), np.cumsum([0, *rows]), np.array(groups))


class Packed(Native):
    """The rows of a source with a length. Its documents are measured when the first row or the length is needed."""

    def __init__(self, source: Any, packer: _Packer) -> None:
        self._source, self._packer = source, packer
        self._measured: _Table | None = None
        self._windows: Lru[list[list[Piece]]] = Lru(1 << 20)
        self._long: Lru[Document] = Lru(2 * USUAL_STRANDS * _STRAND_TOKENS)

    def parts(self) -> dict[str, Any]:
        return {"the documents": self._source}

    def streamed(self, map_in_order: MapInOrder) -> Stream | None:
        return self._packer.stream(self._source, map_in_order) if self._packer.streams(len(self._source)) else None

    def prepare(self, map_in_order: MapInOrder) -> None:
        super().prepare(map_in_order)
        if all(cluster.gather(self._measured is None)):
            self._measure(map_in_order, together=True)

    @property
    def _table(self) -> _Table:
        return self._measured or self._measure(_IN_THIS_THREAD, together=False)

    def _measure(self, map_in_order: MapInOrder, *, together: bool) -> _Table:
        count, blocks = len(self._source), native(self._source).blocks()
        if count and isinstance(self._source, Mapped) and _draws_randomly(self._source):
            _log.warning("A map before pack draws the same random numbers in every epoch. Map the rows to vary them.")
        edges = blocks.starts if blocks else np.arange(count + 1)
        cuts = np.unique(np.r_[edges[edges.searchsorted(np.arange(0, count, _PART))], count]).tolist()
        parts = list(itertools.starmap(range, itertools.pairwise(cuts)))
        lengths = survey("Measuring documents", self._lengths, parts, map_in_order, together=together)
        table = self._measured = _table_of(self._packer, edges, np.concatenate([np.zeros(0, np.int32), *lengths]))
        if blocks and count:  # A strand now reads whole groups of blocks.
            native(self._source).make_room(2 * int(np.diff(table.documents[table.groups]).max()))
        return table

    def _document(self, number: int) -> Document:
        return self._packer.read(self._source, number, (0, 0, number))

    def _lengths(self, part: range) -> np.ndarray:
        lengths, failures = np.full(len(part), _UNREADABLE, np.int32), []
        native(self._source).fetch(np.array(part))
        for place, number in enumerate(part):
            if isinstance(document := self._packer.try_read(self._source, number, (0, 0, number)), str):
                failures.append(document)
                if len(failures) == min(len(self._source), 100) == number + 1:
                    raise InputError(f"pack can't read any of the first documents. {failures[0]}")
            else:
                lengths[place] = len(document[0])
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
                raise SourceError(
                    f"Document {number} has {len(documents[-1][0])} tokens, but "
                    f"{'was unreadable' if count == _UNREADABLE else f'had {count}'} when pack measured it. If its "
                    "source or a map has changed, call pack again. If a map is random, let it draw from its rng alone."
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
        packing = digest([self._table.rows.tobytes(), self._table.documents.tobytes()], 16)
        return native(self._source).files() | {"the packing": f"{self._packer.length} {packing}"}


def _draws_randomly(source: Mapped) -> bool:
    """Tells whether a map draws from its generator for the first example."""
    rng = np.random.default_rng(0)
    with contextlib.suppress(Exception):
        read(source, 0, (0, 0, 0), rng)
    return rng.bit_generator.state != np.random.default_rng(0).bit_generator.state
