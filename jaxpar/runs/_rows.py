"""The rows of a prediction folder, with each row's status and the checksum of its input.

Rows belong in one `.npy` file per output, where each has its place from the start, and on a disk they go straight
there. Hosts can't share a file in a bucket, so there they store their rows in parts, which a reader puts in place.
"""

import contextlib
import io
import math
import os
import shutil
import time
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar.cluster import rank, world_size
from jaxpar.storage import Location, for_each, scratch_folder

IN_PLACE, IN_PARTS = 1, 2  # The format versions: a folder of version 2 has nothing but parts.
Part = dict[str, np.ndarray]
"""Some rows of each output, by the stem of its file's name, with their "indices", "status" and "inputs"."""

_MARKS: dict[str, dict[str, Any]] = {
    "inputs": {"shape": [], "dtype": "uint32"},
    "status": {"shape": [], "dtype": "uint8"},
}
_PART_BYTES = 32 << 20
_FLUSH_SECONDS, _LONGEST_PART_SECONDS = 1.0, 60.0


class Rows:
    """Reads a folder's rows, or writes this host's. A row is marked as finished only after it is stored.

    Args:
        index: The content of the folder's `predictions.json`.
    """

    def __init__(self, folder: Location, index: Mapping[str, Any]) -> None:
        self._folder, self._has_files = folder, index["format_version"] == IN_PLACE
        # The first release didn't note the length. Its folders have a status for each row from the start.
        self.length: int = index["length"] if "length" in index else len(self._stored("status"))
        self._outputs = {output["file"].removesuffix(".npy"): output for output in index["outputs"].values()}
        self._stems = dict(zip(index["outputs"], self._outputs, strict=True))
        self._parts = (folder / "marks").names()
        self._in_place = folder.local if self._has_files and not self._parts else None
        self._waiting: list[Part] = []
        self._bytes, self._flushed, self._flush_gap = 0, time.monotonic(), _FLUSH_SECONDS

    def make_room(self) -> None:
        """Makes the files, or gives those that have grown their number of rows. One host calls it."""
        if self._in_place:
            _resize(self._in_place, self._outputs | _MARKS, self.length)

    def mend(self, length: int) -> None:
        """Gives a folder the file of checksums if it has none, as those of early releases do. One host calls it."""
        if self._in_place:
            _resize(self._in_place, {"inputs": _MARKS["inputs"]}, length)

    def add(self, indices: np.ndarray, rows: Mapping[str, np.ndarray], status: np.ndarray, inputs: np.ndarray) -> None:
        values = {self._stems[name]: leaf for name, leaf in rows.items()}
        if self._in_place:
            _place(self._in_place, self._outputs, indices, values)
            values = {}
        if len(indices):
            self._waiting.append(values | {"indices": indices, "status": status, "inputs": inputs})
            self._bytes += sum(leaf.nbytes for leaf in values.values())
        if self._bytes >= _PART_BYTES or time.monotonic() - self._flushed > self._flush_gap:
            self.flush()

    def flush(self) -> None:
        """Stores the rows that were added, and then marks them."""
        if not self._waiting:
            return
        part = {key: np.concatenate([each[key] for each in self._waiting]) for key in self._waiting[0]}
        with doing("storing predictions", patient=self._folder.is_remote):
            if self._in_place:
                for stem in self._outputs:
                    with (self._in_place / f"{stem}.npy").open("r+b") as file:
                        os.fsync(file.fileno())
                _place(self._in_place, _MARKS, part["indices"], part)
            else:
                name = f"{uuid.uuid4().hex}.npz"
                write_part(self._folder / "rows" / name, part)
                write_part(self._folder / "marks" / name, {key: part[key] for key in ("indices", *_MARKS)})
                self._flush_gap = min(2 * self._flush_gap, _LONGEST_PART_SECONDS)
        self._waiting, self._bytes, self._flushed = [], 0, time.monotonic()

    def marks(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's status, and its input's checksum or 0. A row that was unreadable at any try counts as skipped."""
        parts = for_each(lambda name: read_part(self._folder / "marks" / name), self._parts)
        length = max([self.length, *(part["indices"].max() + 1 for part in parts)])
        found = {}
        for stem in _MARKS:
            stored = self._stored(stem)
            found[stem] = np.pad(stored, (0, max(length - len(stored), 0)))
            for part in parts:
                found[stem][part["indices"]] = np.maximum(found[stem][part["indices"]], part.get(stem, 0))
        status, inputs = found["status"], found["inputs"]
        return status, np.pad(inputs, (0, max(len(status) - len(inputs), 0)))[: len(status)]

    def _stored(self, mark: str) -> np.ndarray:
        """All that a file of marks holds. The header of one that grows doesn't count its rows yet."""
        file, form = self._folder / f"{mark}.npy", _MARKS[mark]
        if not self._has_files or (mark == "inputs" and not file.exists()):
            return np.zeros(0, form["dtype"])
        with _damage_of(file):
            return np.frombuffer(file.read(), form["dtype"], offset=len(_header(form, 0)))

    def arrays(self) -> list[np.memmap]:
        """Maps of the outputs. Rows in parts are first put together in files that last as long as the maps."""
        if self._in_place:
            return self._mapped(self._in_place)
        status, inputs = self.marks()
        with scratch_folder() as scratch:
            for name in (f"{stem}.npy" for stem in self._outputs if self._has_files):
                with _damage_of(self._folder / name), (self._folder / name).open() as source:
                    with (scratch / name).open("wb") as copy:
                        shutil.copyfileobj(source, copy)
                    np.load(scratch / name, mmap_mode="r")
            _resize(scratch, self._outputs, self.length)

            def put_in_place(name: str) -> None:
                part = read_part(self._folder / "rows" / name)
                indices = part["indices"]
                counts = (part["status"] == status[indices]) & (part.get("inputs", 0) == inputs[indices])
                _place(scratch, self._outputs, indices[counts], {stem: part[stem][counts] for stem in self._outputs})

            for_each(put_in_place, self._parts)
            return self._mapped(scratch)

    def _mapped(self, folder: Path) -> list[np.memmap]:
        maps = []
        for stem in self._outputs:
            with _damage_of(self._folder / f"{stem}.npy"):
                maps.append(np.load(folder / f"{stem}.npy", mmap_mode="r"))
        return maps


def _resize(folder: Path, forms: Mapping[str, Any], length: int) -> None:
    for stem, form in forms.items():
        (folder / f"{stem}.npy").touch()
        with (folder / f"{stem}.npy").open("r+b") as file:
            start = file.write(_header(form, length))
            file.truncate(start + length * math.prod(form["shape"]) * np.dtype(form["dtype"]).itemsize)


def _place(folder: Path, forms: Mapping[str, Any], indices: np.ndarray, part: Part) -> None:
    """Writes through files, not maps, so that memory stays bounded."""
    breaks = np.flatnonzero(np.diff(indices) != 1) + 1
    for stem, form in forms.items() if len(indices) else ():
        start, rows = len(_header(form, 0)), part[stem]
        with (folder / f"{stem}.npy").open("r+b") as file:
            if world_size() > 1:
                # Unless it sees a lock on a part of the file, NFS may write whole pages, over other hosts' rows.
                with contextlib.suppress(OSError):
                    os.lseek(file.fileno(), rank(), os.SEEK_SET)
                    os.lockf(file.fileno(), os.F_TLOCK, 1)
            for first, run in zip(indices[np.r_[0, breaks]], np.split(rows, breaks), strict=True):
                file.seek(start + int(first) * rows[0].nbytes)
                file.write(run.tobytes())


def _header(form: Mapping[str, Any], length: int) -> bytes:
    """The start of an `.npy` file. NumPy pads it to one size for any length."""
    stream, descriptor = io.BytesIO(), np.lib.format.dtype_to_descr(np.dtype(form["dtype"]))
    header = {"descr": descriptor, "fortran_order": False, "shape": (length, *form["shape"])}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()


def write_part(file: Location, part: Part) -> None:
    np.savez(content := io.BytesIO(), allow_pickle=False, **part)
    file.write(content.getvalue())


def read_part(file: Location) -> Part:
    with _damage_of(file), file.open() as content:
        return dict(np.load(content))


@contextlib.contextmanager
def _damage_of(file: Location) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{file} is damaged ({error}). Predict again into another folder.") from None
