"""Predictions on a disk: one `.npy` file per output, with every example's row in its place from the start."""

import contextlib
import io
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxpar._errors import InputError
from jaxpar.cluster import rank, world_size
from jaxpar.storage import Location, OnDisk, scratch_folder

Outputs = Mapping[str, Mapping[str, Any]]
"""By name, each output's "file", "dtype", and the "shape" of a row."""

_STATUS = {"file": "status.npy", "shape": [], "dtype": "uint8"}
_INPUTS = {"file": "inputs.npy", "shape": [], "dtype": "uint32"}


class RowsInPlace:
    """Each host writes and marks its own rows: through files, not maps, so memory stays bounded."""

    LONGEST_FLUSH_GAP = 1.0
    is_full = False

    def __init__(self, folder: Location, outputs: Outputs) -> None:
        self._folder, self._outputs = folder, outputs
        self._unmarked: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def _path(self, output: Mapping[str, Any]) -> Path:
        if not isinstance(self._folder, OnDisk):
            raise InputError(f"The predictions in {self._folder} were begun on a disk. Finish them there.")
        return self._folder.path / output["file"]

    def set_length(self, length: int) -> None:
        """Makes the files, or gives those that have grown their number of rows."""
        for output in [*self._outputs.values(), _INPUTS, _STATUS]:
            self._resize(output, length)

    def _resize(self, output: Mapping[str, Any], length: int) -> None:
        self._path(output).touch()
        with self._path(output).open("r+b") as file:
            start = file.write(_header(output, length))
            file.truncate(start + length * math.prod(output["shape"]) * np.dtype(output["dtype"]).itemsize)

    def add(self, indices: np.ndarray, rows: Mapping[str, np.ndarray], status: np.ndarray, inputs: np.ndarray) -> None:
        for name, leaf in rows.items():
            self._write_rows(self._outputs[name], indices, leaf)
        self._unmarked.append((indices, status, inputs))

    def flush(self) -> None:
        if self._unmarked:
            for output in self._outputs.values():
                with self._path(output).open("r+b") as file:
                    os.fsync(file.fileno())
            indices, status, inputs = map(np.concatenate, zip(*self._unmarked, strict=True))
            self._write_rows(_INPUTS, indices, inputs)
            self._write_rows(_STATUS, indices, status)
        self._unmarked = []

    def status(self) -> np.ndarray:
        """Of all rows written so far, also where the header doesn't count them yet."""
        return np.frombuffer((self._folder / "status.npy").read(), np.uint8, offset=self._open(_STATUS).offset)

    def inputs(self) -> np.ndarray:
        """For one host, before any writes: it gives the file as many rows as `status` has."""
        self._resize(_INPUTS, len(self.status()))
        return np.load(self._path(_INPUTS))

    def length(self) -> int:
        return len(self._open(_STATUS))

    def arrays(self) -> list[np.memmap]:
        return [self._open(output) for output in self._outputs.values()]

    def _open(self, output: Mapping[str, Any]) -> np.memmap:
        file = self._folder / output["file"]
        try:
            if isinstance(file, OnDisk):
                return np.load(file.path, mmap_mode="r")
            with scratch_folder() as scratch:
                (scratch / file.name).write_bytes(file.read())
                return np.load(scratch / file.name, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{file} is damaged ({error}). Predict again into another folder.") from None

    def _write_rows(self, output: Mapping[str, Any], indices: np.ndarray, rows: np.ndarray) -> None:
        if not len(indices):
            return
        start, breaks = len(_header(output, 0)), np.flatnonzero(np.diff(indices) != 1) + 1
        with self._path(output).open("r+b") as file:
            if world_size() > 1:
                # Unless it sees a lock on a part of the file, NFS may write whole pages, over other hosts' rows.
                with contextlib.suppress(OSError):
                    os.lseek(file.fileno(), rank(), os.SEEK_SET)
                    os.lockf(file.fileno(), os.F_TLOCK, 1)
            for first, run in zip(indices[np.r_[0, breaks]], np.split(rows, breaks), strict=True):
                file.seek(start + int(first) * rows[0].nbytes)
                file.write(run.tobytes())


def _header(output: Mapping[str, Any], length: int) -> bytes:
    """NumPy pads it to one size for any length."""
    stream, descriptor = io.BytesIO(), np.lib.format.dtype_to_descr(np.dtype(output["dtype"]))
    header = {"descr": descriptor, "fortran_order": False, "shape": (length, *output["shape"])}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()
