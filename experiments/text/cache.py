"""A table tokenised once per host into a memory-mapped cache, which is named after everything that it depends on."""

import copy
import hashlib
import json
import logging
import re
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar
from experiments.shared.caches import cached
from experiments.shared.tables import JSON_SUFFIXES, Row
from experiments.text import labels
from experiments.text.columns import Columns
from experiments.text.sharded import Shards, TableFile

log = logging.getLogger("jaxpar.experiments")

_ROWS_AT_ONCE = 4096
_TOTALS = re.compile(r"((grand )?totals?|sum|count|average|mean|summe|gesamt\w*|合计|总计)?:?", re.IGNORECASE)
_ROW = np.dtype([("start", "<i8"), ("length", "<i4"), ("first_length", "<i4"), ("label", "<i4")])


class Tokenised:
    """The examples of one file.

    Attributes:
        ids: The tokens of all examples, end to end.
        rows: For each example: its `start` in `ids`, its `length`, that of its first text, and its `label`.
        labels: Each label's spelling, in the order of the numbers in `rows`, with the line that first has it.
        is_text: Whether the file is delimited text, whose first row may be a header or units.
        names: A digest of the texts and labels, the same however the file was saved.
    """

    def __init__(
        self, file: TableFile, tokenizer: Any, max_length: int, columns: Callable[[], Columns], choices: object
    ) -> None:
        """`choices` are JSON values that hold whatever decides the `columns`, besides the file."""
        self.file = file
        contents = file.digest() if isinstance(file, Shards) else _digest(file)
        inputs = contents, file.suffix, json.loads(tokenizer.to_str()), max_length, choices
        folder, index = cached("tokens", inputs, lambda target: _build(columns(), tokenizer, max_length, target))
        try:
            self.ids = np.asarray(np.memmap(folder / "ids.int32", "<i4", "r", shape=index["tokens"]))
            self.rows = np.asarray(np.memmap(folder / "rows.records", _ROW, "r", shape=index["rows"]))
        except (OSError, ValueError) as error:
            raise jaxpar.InputError(f"The cache of {file} is damaged ({error}). Delete {folder}.") from None
        self.is_text: bool = index["is_text"]
        self.labels: dict[str, int] = index["labels"]
        self.pairs: bool = index["pairs"]
        self.names: list[str] = [index["digest"]]
        log.info("In %s, %s.", file, index["columns"])
        if index["cut"]:
            log.info("%d of the %d examples in %s are cut to --max-length.", index["cut"], len(self), file)

    def __len__(self) -> int:
        return len(self.rows)


def _digest(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise jaxpar.InputError(f"Can't read {file}: {error.strerror}.") from None


def _build(columns: Columns, tokenizer: Any, max_length: int, folder: Path) -> object:
    log.info("Tokenising %s into the cache.", columns.table.file)
    numbers: dict[str | None, int] = {}
    first_lines: dict[str, int] = {}
    counts: Counter[str] = Counter()
    digest, examples = hashlib.sha256(), columns.examples()
    tokens = rows = cut = 0
    cutting = copy.deepcopy(tokenizer)
    cutting.enable_truncation(max_length)
    with (folder / "ids.int32").open("wb") as all_ids, (folder / "rows.records").open("wb") as all_rows:
        while chunk := list(islice(examples, _ROWS_AT_ONCE)):
            inputs = [tuple(texts) if texts[1:] else texts[0] for _, texts, _ in chunk]
            encodings = cutting.encode_batch(inputs)
            full = [each for each, encoding in zip(inputs, encodings, strict=True) if len(encoding) == max_length]
            cut += sum(len(whole) > max_length for whole in tokenizer.encode_batch(full))
            records = []
            for (row, texts, label), encoding in zip(chunk, encodings, strict=True):
                digest.update(json.dumps([texts, label]).encode())
                if label is not None:
                    first_lines.setdefault(label, row.line)
                    counts[label] += 1
                length, number = len(encoding), numbers.setdefault(label, len(numbers))
                records.append((tokens, length, length - sum(encoding.type_ids), number))
                tokens += length
            all_ids.write(np.concatenate([encoding.ids for encoding in encodings]).astype("<i4").tobytes())
            all_rows.write(np.array(records, _ROW).tobytes())
            rows += len(records)
    if not rows:
        raise jaxpar.InputError(f"{columns.table.file} has a header but no example.")
    if label is not None and labels.is_number(label) and counts[label] == 1 and len(counts) > 2:
        _refuse_totals(row, texts, label, counts)
    index = {"rows": rows, "tokens": tokens, "cut": cut, "labels": first_lines, "pairs": len(columns.texts) == 2}
    index["is_text"] = row.unit == "line" and columns.table.file.suffix.lower() not in JSON_SUFFIXES
    return index | {"digest": digest.hexdigest(), "columns": str(columns)}


def _refuse_totals(row: Row, texts: list[str], label: str, counts: Counter[str]) -> None:
    """For a last row whose label is a number that no other has."""
    numbers = {float(other): count for other, count in counts.items() if other != label and labels.is_number(other)}
    total = sum(number * count for number, count in numbers.items())
    is_sum = float(label) == total > 2 * max(numbers, default=0) + 1
    if is_sum or (all(map(_TOTALS.fullmatch, texts)) and (any(texts) or float(label) > max(numbers, default=0) + 1)):
        raise jaxpar.InputError(f"The label {label!r} in {row} seems to be a total, not a class. Remove that row.")
