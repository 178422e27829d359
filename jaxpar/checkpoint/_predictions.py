"""Prediction folders: one `.npy` file per output, with every example's row in its place from the start.

`status.npy` says which rows are finished. A row is marked only after it is on disk, and marks are per example, so a
killed job resumes with any batch size on any topology. Each host writes and marks its own rows.
"""

import contextlib
import io
import json
import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpar._errors import InputError
from jaxpar._files._writing import PathLike, read_versioned, strict_json, write_atomically
from jaxpar._trees import PyTree, named_leaves
from jaxpar.cluster._group import on_first_rank, rank, world_size

FORMAT_VERSION = 1
TO_DO, DONE, SKIPPED = range(3)
_INDEX, _STATUS = "predictions.json", "status.npy"
_STATUS_OUTPUT = {"file": _STATUS, "shape": [], "dtype": "uint8"}
_FLUSH_SECONDS = 1.0


@dataclass(frozen=True)
class Predictions:
    """A finished prediction folder.

    Attributes:
        arrays: What the predict function returned, as read-only memory maps with one row per example, in input order.
            Dicts, lists and tuples keep their form; named tuples and dataclasses become dicts.
        skipped: The indices of unreadable examples, whose rows are zero.
    """

    arrays: PyTree
    skipped: list[int]


def load_predictions(out: PathLike) -> Predictions:
    """Opens what `Trainer.predict(..., out=out)` wrote."""
    folder = Path(out).expanduser()
    if not (folder / _INDEX).is_file():
        raise InputError(f"{folder} holds no predictions: it has no {_INDEX}. Name the folder given to predict.")
    index = read_versioned(folder / _INDEX, FORMAT_VERSION)
    status = _open(folder / _STATUS)
    if (unfinished := np.count_nonzero(status == TO_DO)) or not len(status):
        missing = f"{unfinished} of {len(status)} rows are" if unfinished else "the end of their iterable is"
        raise InputError(
            f"The predictions in {folder} are unfinished: {missing} missing. Run the same command again to finish them."
        )
    arrays = [_open(folder / output["file"]) for output in index["outputs"].values()]
    return Predictions(_rebuild(index["structure"], arrays), np.flatnonzero(status == SKIPPED).tolist())


def _open(path: Path) -> np.memmap:
    try:
        return np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged ({error}). Predict again into another folder.") from None


def _outline(tree: PyTree, numbers: Any) -> Any:
    """The nesting of `tree` as JSON, with each array replaced by its number."""
    if tree is None:
        return None
    children, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    if jax.tree_util.treedef_is_leaf(structure) and children:
        return next(numbers)
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [_outline(child, numbers) for _, child in children]}
    keys = [getattr(path[0], "key", jax.tree_util.keystr(path, simple=True)) for path, _ in children]
    return {"dict": [[key, _outline(child, numbers)] for key, (_, child) in zip(keys, children, strict=True)]}


def _rebuild(outline: Any, arrays: list[np.memmap]) -> PyTree:
    if not isinstance(outline, dict):
        return None if outline is None else arrays[outline]
    [(kind, items)] = outline.items()
    if kind == "dict":
        return {key: _rebuild(item, arrays) for key, item in items}
    return (tuple if kind == "tuple" else list)(_rebuild(item, arrays) for item in items)


class PredictionWriter:
    """One host's part in filling a prediction folder. It writes through files, not maps, so memory stays bounded."""

    def __init__(self, folder: Path, length: int | None, origin: Mapping[str, Any]) -> None:
        """
        Args:
            length: None lets the files grow. Their headers then count no row until `finish`.
            origin: Identifies the weights, the data and the seed; a folder made from others is refused.
        """
        self._folder, self._length, self._origin = folder, length, json.loads(strict_json(origin))
        self._index: dict[str, Any] | None = None
        self._unmarked: list[tuple[np.ndarray, np.ndarray]] = []
        self._flushed = time.monotonic()
        if (folder / _INDEX).exists():
            self._index = read_versioned(folder / _INDEX, FORMAT_VERSION)
            self._check_origin(self._index["origin"])
        elif any(folder.glob("*.npy")) and not (folder / ".starting").exists():
            raise InputError(f"{folder} holds .npy files that jaxpar didn't write. Use another folder.")

    def _check_origin(self, saved: Mapping[str, Any]) -> None:
        for what, ours in self._origin.items():
            # An example that was unreadable at one of the two times has no digest to compare.
            if any(saved[what][key] != ours[key] for key in ours.keys() & saved[what].keys()):
                raise InputError(f"The predictions in {self._folder} were made with other {what}. Use another folder.")

    def status(self) -> np.ndarray:
        if self._index is None:
            return np.zeros(self._length or 0, np.uint8)
        return np.fromfile(self._folder / _STATUS, np.uint8, offset=_open(self._folder / _STATUS).offset)

    def check(self, indices: np.ndarray, rows: PyTree, readable: np.ndarray) -> None:
        """Refuses what `write` would refuse, and writes nothing."""
        if self._index is not None and (outputs := _outputs(rows)) != self._index["outputs"]:
            raise InputError(
                f"The predict function gives {_summary(outputs)}, but {self._folder} holds "
                f"{_summary(self._index['outputs'])}. Use another folder."
            )

    def write(self, indices: np.ndarray, rows: PyTree, readable: np.ndarray) -> None:
        """All hosts make their first call together, even with no row."""
        self.check(indices, rows, readable)
        leaves, outputs = named_leaves(rows), _outputs(rows)
        if self._index is None:
            self._index = on_first_rank(lambda: self._create(outputs, _outline(rows, iter(range(len(leaves))))))
        for name, leaf in leaves.items():
            self._write_rows(outputs[name], indices, leaf)
        self._unmarked.append((indices, np.where(readable, DONE, SKIPPED).astype(np.uint8)))
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._index is not None and self._unmarked:
            for output in self._index["outputs"].values():
                with (self._folder / output["file"]).open("r+b") as file:
                    os.fsync(file.fileno())
            self._write_rows(_STATUS_OUTPUT, *map(np.concatenate, zip(*self._unmarked, strict=True)))
        self._unmarked, self._flushed = [], time.monotonic()

    def finish(self, length: int) -> None:
        """Once all hosts have flushed: gives files that have grown their number of rows."""
        for output in [*self._index["outputs"].values(), _STATUS_OUTPUT] if self._index and not self._length else ():
            self._set_length(output, length, "r+b")

    def _set_length(self, output: Mapping[str, Any], length: int, mode: str) -> None:
        with (self._folder / output["file"]).open(mode) as file:
            start = file.write(_header(output, length))
            file.truncate(start + length * math.prod(output["shape"]) * np.dtype(output["dtype"]).itemsize)

    def _create(self, outputs: dict[str, Any], structure: Any) -> dict[str, Any]:
        (self._folder / ".starting").touch()  # Tells a rerun that the files are ours, though the index is missing.
        for output in [*outputs.values(), _STATUS_OUTPUT]:
            self._set_length(output, self._length or 0, "wb")
        index = {"format_version": FORMAT_VERSION, "origin": self._origin, "outputs": outputs, "structure": structure}
        write_atomically(self._folder / _INDEX, strict_json(index, indent=2) + "\n")
        (self._folder / ".starting").unlink()
        return index

    def _write_rows(self, output: Mapping[str, Any], indices: np.ndarray, rows: np.ndarray) -> None:
        if not len(indices):
            return
        start, breaks = len(_header(output, 0)), np.flatnonzero(np.diff(indices) != 1) + 1
        with (self._folder / output["file"]).open("r+b") as file:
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


def _outputs(rows: PyTree) -> dict[str, Any]:
    return {
        name: {"file": f"output-{number}.npy", "shape": list(leaf.shape[1:]), "dtype": str(leaf.dtype)}
        for number, (name, leaf) in enumerate(named_leaves(rows).items())
    }


def _summary(outputs: Mapping[str, Any]) -> str:
    return ", ".join(f"{name!r} {output['dtype']}{output['shape']}" for name, output in outputs.items())
