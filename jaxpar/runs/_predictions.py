"""Prediction folders. A row is marked as finished only after it is stored, and marks are per example, so a killed job
resumes with any batch size on any topology. Each row has a checksum of its input, by which a rerun knows its data.
"""

import json
import math
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar._trees import PyTree, named_leaves
from jaxpar.cluster import on_first_rank
from jaxpar.runs._rows_in_parts import RowsInParts
from jaxpar.runs._rows_in_place import RowsInPlace
from jaxpar.storage import Location, OnDisk, PathLike, strict_json

IN_PLACE, IN_PARTS = 1, 2  # The format versions.
TO_DO, DONE, SKIPPED = range(3)
_INDEX = "predictions.json"
_PROBED_ROWS, _PROBED_VALUES = 16, 32
_ROUNDING = 0.05  # Of an output's largest value. bfloat16 on other hardware stays well within it.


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


class _FetchedOnUse(Predictions):
    """`predict` returns on every host, and most of them have no use for all the rows."""

    def __init__(self, fetch: Callable[[], PyTree], skipped: list[int]) -> None:
        vars(self).update(_fetch=fetch, skipped=skipped)

    @cached_property
    def arrays(self) -> PyTree:
        return vars(self)["_fetch"]()


def load_predictions(out: PathLike | Location) -> Predictions:
    """Opens what `Trainer.predict(..., out=out)` wrote. From a bucket, it is downloaded when `arrays` is first used."""
    folder = Location.of(out)
    if not (folder / _INDEX).exists():
        raise InputError(f"{folder} holds no predictions: it has no {_INDEX}. Name the folder given to predict.")
    index = (folder / _INDEX).read_versioned(IN_PARTS)
    rows = _rows_of(folder, index)
    status = rows.status()[: rows.length()]
    if (unfinished := np.count_nonzero(status == TO_DO)) or not len(status):
        missing = f"{unfinished} of {len(status)} rows are" if unfinished else "the end of their iterable is"
        raise InputError(
            f"The predictions in {folder} are unfinished: {missing} missing. Run the same command again to finish them."
        )
    skipped = np.flatnonzero(status == SKIPPED).tolist()
    if isinstance(folder, OnDisk):
        return Predictions(_rebuild(index["structure"], rows.arrays()), skipped)
    return _FetchedOnUse(lambda: _rebuild(index["structure"], rows.arrays()), skipped)


def _rows_of(folder: Location, index: Mapping[str, Any]) -> RowsInPlace | RowsInParts:
    if index["format_version"] == IN_PLACE:
        return RowsInPlace(folder, index["outputs"])
    return RowsInParts(folder, index["outputs"], index["length"])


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
    """One host's part in filling a prediction folder."""

    def __init__(self, folder: Location, length: int | None, origin: Mapping[str, Any]) -> None:
        """
        Args:
            length: None lets the folder grow. It then counts no row until `finish`.
            origin: Identifies the weights, the data and the seed; a folder made from others is refused.
        """
        self._folder, self._length, self._origin = folder, length, json.loads(strict_json(origin))
        self._index: dict[str, Any] = {}
        self._rows: RowsInPlace | RowsInParts | None = None
        self._flushed, self._flush_gap = time.monotonic(), 1.0
        names = folder.names()
        if _INDEX in names:
            self._index = (folder / _INDEX).read_versioned(IN_PARTS)
            self._check_origin(self._index["origin"])
            self._rows = _rows_of(folder, self._index)
        elif any(name.endswith(".npy") for name in names) and ".starting" not in names:
            raise InputError(f"{folder} holds .npy files that jaxpar didn't write. Use another folder.")

    def _check_origin(self, saved: Mapping[str, Any]) -> None:
        for what, ours in self._origin.items():
            # An example that was unreadable at one of the two times has no digest to compare.
            if any(saved[what][key] != ours[key] for key in ours.keys() & saved[what].keys()):
                raise InputError(f"The predictions in {self._folder} were made with other {what}. Use another folder.")

    def marks(self) -> tuple[np.ndarray, np.ndarray]:
        """On one host, before any writes: each row's status, and its input's checksum or 0 if that isn't known."""
        if self._rows:
            return self._rows.status(), self._rows.inputs()
        return np.zeros(self._length or 0, np.uint8), np.zeros(self._length or 0, np.uint32)

    def must_compare(self, status: np.ndarray) -> bool:
        """Whether the folder is finished, and only reading all the data tells whether that has changed since.

        An unfinished one goes on as if it had never stopped, and such a job wouldn't look back either.
        """
        data = self._origin["data"]
        is_whole = data.keys() in ({"length", "arrays"}, {"length", "examples"})
        is_finished = bool(self._index.get("length")) and not (status == TO_DO).any()
        return is_finished and not (is_whole and self._index["origin"]["data"] == data)

    def check(self, indices: np.ndarray, rows: PyTree, readable: np.ndarray) -> None:
        """Refuses the outputs of another function, and writes nothing."""
        if self._index and (outputs := _outputs(rows)) != self._index["outputs"]:
            raise InputError(
                f"The predict function gives {_summary(outputs)}, but {self._folder} holds "
                f"{_summary(self._index['outputs'])}. Use another folder."
            )
        probe = self._index.get("probe", {"indices": []})
        _, here, there = np.intersect1d(indices[readable], probe["indices"], return_indices=True)
        for name, values in _probed(rows, np.flatnonzero(readable)[here]).items() if len(here) else ():
            stored = np.array(probe["values"][name])
            if np.mean((abs(values - stored[there]) > _ROUNDING * abs(stored).max(initial=0)).any(1)) > 0.5:
                raise InputError(
                    f"The predict function gives other values of {name or 'its output'} than {self._folder} holds for "
                    "the same examples. Use another folder."
                )

    def write(self, indices: np.ndarray, rows: PyTree, readable: np.ndarray, inputs: np.ndarray) -> None:
        """All hosts make their first call together, even with no row."""
        self.check(indices, rows, readable)
        leaves = named_leaves(rows)
        if self._rows is None:
            places = np.flatnonzero(readable)[:_PROBED_ROWS]
            contents = {
                "outputs": _outputs(rows),
                "structure": _outline(rows, iter(range(len(leaves)))),
                "probe": {"indices": indices[places], "values": _probed(rows, places)},
            }
            self._index = on_first_rank(lambda: self._create(json.loads(strict_json(contents))))
            self._rows = _rows_of(self._folder, self._index)
        self._rows.add(indices, leaves, np.where(readable, DONE, SKIPPED).astype(np.uint8), inputs)
        if self._rows.is_full or time.monotonic() - self._flushed > self._flush_gap:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            with doing("storing predictions", patient=not isinstance(self._folder, OnDisk)):
                self._rows.flush()
            self._flushed, self._flush_gap = time.monotonic(), min(2 * self._flush_gap, self._rows.LONGEST_FLUSH_GAP)

    def finish(self, length: int) -> None:
        """Once all hosts have flushed: gives a folder that has grown its number of rows."""
        if self._index and not self._length:
            self._set_length(self._index, length)

    def _create(self, contents: dict[str, Any]) -> dict[str, Any]:
        (self._folder / ".starting").mark()  # Tells a rerun that the files are ours, though the index is missing.
        version = IN_PLACE if isinstance(self._folder, OnDisk) else IN_PARTS
        index = {"format_version": version, "origin": self._origin, **contents}
        self._set_length(index, self._length or 0)
        (self._folder / ".starting").delete()
        return index

    def _set_length(self, index: dict[str, Any], length: int) -> None:
        index["length"] = length
        _rows_of(self._folder, index).set_length(length)
        (self._folder / _INDEX).write(strict_json(index, indent=2) + "\n")


def checksums(batch: PyTree, slots: np.ndarray) -> np.ndarray:
    """Of these rows of a batch; never 0. Zeros at the end don't count, since a collate function may add any number."""
    found = [0] * len(slots)
    for field in jax.tree.leaves(batch):
        rows = np.asarray(field)
        found = [zlib.crc32(rows[x].tobytes().rstrip(b"\0") + b"|", crc) for x, crc in zip(slots, found, strict=True)]
    return np.maximum(np.array(found, np.uint32), 1)


def _probed(rows: PyTree, places: np.ndarray) -> dict[str, np.ndarray]:
    """Some values of these rows. A function can't be told from another by its code, so it is known by its results."""
    probed = {}
    for name, leaf in named_leaves(rows).items():
        flat = leaf[places].reshape(len(places), math.prod(leaf.shape[1:])).real
        probed[name] = np.nan_to_num(flat[:, :: flat.shape[1] // _PROBED_VALUES + 1].astype(float), posinf=0, neginf=0)
    return probed


def _outputs(rows: PyTree) -> dict[str, Any]:
    return {
        name: {"file": f"output-{number}.npy", "shape": list(leaf.shape[1:]), "dtype": str(leaf.dtype)}
        for number, (name, leaf) in enumerate(named_leaves(rows).items())
    }


def _summary(outputs: Mapping[str, Any]) -> str:
    return ", ".join(f"{name!r} {output['dtype']}{output['shape']}" for name, output in outputs.items())
