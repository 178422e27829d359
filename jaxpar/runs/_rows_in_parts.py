"""Predictions in a bucket, where hosts can't share a file: each writes its rows in parts, and then their marks."""

import io
import uuid
import zipfile
from collections.abc import Mapping

import numpy as np

from jaxpar._errors import InputError
from jaxpar.runs._rows_in_place import Outputs, RowsInPlace
from jaxpar.storage import Location, OnDisk, for_each, scratch_folder

_PART_BYTES = 32 << 20


class RowsInParts:
    LONGEST_FLUSH_GAP = 60.0

    def __init__(self, folder: Location, outputs: Outputs, length: int) -> None:
        self._rows, self._marks, self._outputs, self._length = folder / "rows", folder / "marks", outputs, length
        self._waiting: list[tuple[np.ndarray, Mapping[str, np.ndarray], np.ndarray, np.ndarray]] = []
        self._bytes = 0

    def set_length(self, length: int) -> None:
        """Parts need no room made for them."""

    def length(self) -> int:
        return self._length

    def add(self, indices: np.ndarray, rows: Mapping[str, np.ndarray], status: np.ndarray, inputs: np.ndarray) -> None:
        if len(indices):
            self._waiting.append((indices, rows, status, inputs))
            self._bytes += sum(leaf.nbytes for leaf in rows.values())

    @property
    def is_full(self) -> bool:
        return self._bytes >= _PART_BYTES

    def flush(self) -> None:
        if not self._waiting:
            return
        indices, rows, status, inputs = zip(*self._waiting, strict=True)
        name, marks = f"{uuid.uuid4().hex}.npz", {"indices": np.concatenate(indices), "status": np.concatenate(status)}
        marks["inputs"] = np.concatenate(inputs)
        joined = {_key(output): np.concatenate([each[x] for each in rows]) for x, output in self._outputs.items()}
        _write(self._rows / name, joined | marks)
        _write(self._marks / name, marks)
        self._waiting, self._bytes = [], 0

    def status(self) -> np.ndarray:
        """A row that was read at one try and not at another counts as skipped, and is zero."""
        return self._highest("status", np.uint8)

    def inputs(self) -> np.ndarray:
        return self._highest("inputs", np.uint32)

    def _highest(self, mark: str, dtype: type) -> np.ndarray:
        parts = for_each(lambda name: _read(self._marks / name), self._marks.names())
        found: np.ndarray = np.zeros(max([self._length, *(part["indices"].max() + 1 for part in parts)]), dtype)
        for part in parts:
            found[part["indices"]] = np.maximum(found[part["indices"]], part.get(mark, 0))
        return found

    def arrays(self) -> list[np.memmap]:
        """Put together in temporary files, which last as long as the maps."""
        status, inputs = self.status(), self.inputs()
        with scratch_folder() as scratch:
            whole = RowsInPlace(OnDisk(scratch), self._outputs)
            whole.set_length(self._length)

            def copy(name: str) -> None:
                part = _read(self._rows / name)
                indices = part["indices"]
                counts = (part["status"] == status[indices]) & (part.get("inputs", 0) == inputs[indices])
                rows = {x: part[_key(output)][counts] for x, output in self._outputs.items()}
                whole.add(indices[counts], rows, part["status"][counts], inputs[indices[counts]])

            for_each(copy, self._marks.names())
            return whole.arrays()


def _key(output: Mapping[str, str]) -> str:
    return output["file"].removesuffix(".npy")


def _write(file: Location, arrays: Mapping[str, np.ndarray]) -> None:
    np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
    file.write(content.getvalue())


def _read(file: Location) -> dict[str, np.ndarray]:
    try:
        return dict(np.load(file.open()))
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{file} is damaged ({error}). Predict again into another folder.") from None
