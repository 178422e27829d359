"""From files to rows of inputs and targets."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar
from experiments.shared.corpus import Corpus
from experiments.shared.splits import SPLIT_NAMES
from experiments.shared.tables import read_table
from experiments.shared.text_files import decoded, read_text

_COLUMNS = ("tokens", "input_ids", "text", "content", "sentence", "document")
_SHARDS = (".parquet", ".jsonl", ".jsonl.gz", ".json.gz", ".ndjson", ".npy", ".bin", ".tfrecord", ".array_record")
_WHOLE = (".txt", ".tsv", ".csv", ".json")

Encode = Callable[[str], Sequence[int]]


def corpus(
    location: str, column: str | None, val: str | None, encoding: str | None, splits: Collection[str] = SPLIT_NAMES
) -> Corpus:
    """The documents of each split, as dicts with one field: a text or its tokens."""
    return Corpus(location, _SHARDS + _WHOLE, _Reader(column, encoding), val, splits)


class _Reader:
    def __init__(self, column: str | None, encoding: str | None) -> None:
        self._column, self._encoding = column, encoding

    def __call__(self, files: Any) -> Any:
        names = files if isinstance(files, list) else [files]
        whole = [name for name in names if str(name).lower().endswith(_WHOLE)]
        if 0 < len(whole) < len(names):
            shard = next(name for name in names if name not in whole)
            raise jaxpar.InputError(f"{whole[0]} and {shard} are of one split but differ in format. Keep one format.")
        if whole:
            found: Any = [{"text": text} for name in names for text in self._texts(jaxpar.cluster.fetch(name))]
        else:
            found = jaxpar.data.shards(files)
            if len(found):
                found = jaxpar.data.shards(files, columns=[self._choose(list(found[0]), found.describe(0))])
        return found

    def _texts(self, file: Path) -> list[str]:
        if file.suffix.lower() == ".txt":
            return [line.strip() for line in read_text(file, self._encoding).split("\n") if line.strip()]
        table = read_table(file, [*_COLUMNS, *filter(None, [self._column])], self._encoding)
        if table.header is None and table.width > 1:
            raise jaxpar.InputError(f"{file} has no column named text. Name the one to read as --text-column.")
        column = table.header.index(self._choose(table.header, file)) if table.header else 0
        return [row.cells[column] for row in table.rows()]

    def _choose(self, columns: list[str], origin: object) -> str:
        """Returns `--text-column`, or else the first of the usual names that is among `columns`."""
        by_name = {name.strip().lower(): name for name in columns}
        wanted = [self._column.lower()] if self._column else _COLUMNS
        if found := [by_name[name] for name in wanted if name in by_name]:
            return found[0]
        raise jaxpar.InputError(
            f"{origin} has the columns {', '.join(columns)}, and none named {' or '.join(wanted)}. Name the text's as "
            "--text-column or, if that record is no document, remove it."
        )


def shifted(documents: Any, encode: Encode, end: int, vocabulary: int) -> Any:
    """Each document's `targets`, and the `inputs` before them. Shifting before packing loses none at a row's edge."""
    return jaxpar.data.map(documents, partial(_shift, encode, end, vocabulary))


def _shift(encode: Encode, end: int, vocabulary: int, document: dict[str, Any], _: Any) -> dict[str, np.ndarray]:
    [(column, content)] = document.items()
    if isinstance(content, bytes):
        content = decoded(content, repr(column))
    if isinstance(content, str):
        # JSON can spell half of an emoji, which no tokenizer accepts.
        content = [end, *encode(re.sub("[\ud800-\udfff]", "\ufffd", content)), end]
    tokens = np.asarray(content)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise jaxpar.InputError(f"{column!r} holds neither a text nor tokens, but {content!r:.40}.")
    if tokens.size and not 0 <= tokens.min() <= tokens.max() < vocabulary:
        raise jaxpar.InputError(f"It has tokens from {tokens.min()} to {tokens.max()}, but the model has {vocabulary}.")
    return {"inputs": tokens[:-1].astype(np.int32), "targets": tokens[1:].astype(np.int32)}


def one_to_a_row(length: int, document: dict[str, np.ndarray], _: Any) -> dict[str, np.ndarray]:
    """What `jaxpar.data.pack` would make of this document alone."""
    if (count := len(document["inputs"])) > length:
        raise jaxpar.InputError(f"It has {count} tokens, more than --length {length}. Raise that, or use --pack.")
    row = document | {"segments": np.ones(count, np.int32), "positions": np.arange(count, dtype=np.int32)}
    return {name: np.pad(values, (0, length - count)) for name, values in row.items()}


class Numbered:
    """Documents with their `number` on each token, by which a row's results find their way back."""

    def __init__(self, documents: Any) -> None:
        self._documents = documents

    def __len__(self) -> int:
        return len(self._documents)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        document = self._documents[index]
        return document | {"number": np.full(len(document["inputs"]), index, np.int32)}
