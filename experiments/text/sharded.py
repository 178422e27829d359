"""Shards as one table."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar
from experiments.shared.tables import Row, Table
from experiments.shared.text_files import decoded

SHARD_SUFFIXES = (".parquet", ".jsonl.gz", ".tfrecord", ".array_record")


class Shards:
    """The files of one split. A row's line is the number of its record, from 1."""

    suffix = "shards"

    def __init__(self, files: Any) -> None:
        self._source: Any = jaxpar.data.shards(files)
        self._name = str(files) if isinstance(files, str) else f"{files[0]}{' and the rest' * (len(files) > 1)}"

    def __str__(self) -> str:
        return self._name

    def digest(self) -> str:
        table = self.table()
        digest = hashlib.sha256(ascii(table.header).encode())
        for row in table.rows():
            digest.update(ascii(row.cells).encode())
        return digest.hexdigest()

    def table(self) -> Table:
        if not len(self._source):
            raise jaxpar.InputError(f"{self} is empty.")
        # Hugging Face gives the label -1 to all examples of a set that has none.
        ends = self._source[0], self._source[-1]
        header = [name for name in ends[0] if not (name == "label" and all(end.get(name) == -1 for end in ends))]

        def rows() -> Iterator[Row]:
            for number, record in enumerate(self._source, 1):
                cells = [_cell(record.get(name), f"{name!r} in record {number} of {self}") for name in header]
                yield Row(cells, number, Path(self._name), "record")

        return Table(Path(self._name), header, len(header), rows)


TableFile = Path | Shards


def _cell(value: Any, origin: str) -> Any:
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    return decoded(value, origin) if isinstance(value, bytes) else value
