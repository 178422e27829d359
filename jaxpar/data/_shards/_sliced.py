"""A run of a source's records, such as all but those held out."""

from typing import Any

import numpy as np

from jaxpar._errors import InputError
from jaxpar.data._native import Native
from jaxpar.data._strands import Blocks


class Sliced(Native):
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
        return dict(self._source.files(), **{"the slice": f"{self._records.start}:{self._records.stop}"})
