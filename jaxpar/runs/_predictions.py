"""Prediction folders. A row is marked as finished only after it is stored, and marks are per example, so a killed job
resumes with any batch size on any topology. A rerun knows its data by a digest of all of it if that is in memory, and
otherwise by a checksum of each row's input.
"""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxpar._errors import InputError
from jaxpar._trees import PyTree, named_leaves
from jaxpar.cluster import on_first_rank
from jaxpar.runs._rows import IN_PARTS, IN_PLACE, Rows
from jaxpar.storage import Location, PathLike, strict_json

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
    rows = Rows(folder, index)
    status = rows.marks()[0][: rows.length]
    if (unfinished := np.count_nonzero(status == TO_DO)) or not len(status):
        missing = f"{unfinished} of {len(status)} rows are" if unfinished else "the end of their iterable is"
        raise InputError(
            f"The predictions in {folder} are unfinished: {missing} missing. Run the same command again to finish them."
        )
    skipped = np.flatnonzero(status == SKIPPED).tolist()
    if not folder.is_remote:
        return Predictions(_rebuild(index["structure"], rows.arrays()), skipped)
    return _FetchedOnUse(lambda: _rebuild(index["structure"], rows.arrays()), skipped)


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
    """One host's part in filling a prediction folder.

    Args:
        length: None lets the folder grow. It then counts no row until `finish`.
        origin: Identifies the weights, the data and the seed; a folder made from others is refused.
    """

    def __init__(self, folder: Location, length: int | None, origin: Mapping[str, Any]) -> None:
        self._folder, self._length, self._origin = folder, length, json.loads(strict_json(origin))
        self._index: dict[str, Any] = {}
        self._rows: Rows | None = None
        names = folder.names()
        if _INDEX in names:
            self._index = (folder / _INDEX).read_versioned(IN_PARTS)
            self._check_origin(self._index["origin"])
            self._rows = Rows(folder, self._index)
        elif any(name.endswith(".npy") for name in names) and ".starting" not in names:
            raise InputError(f"{folder} holds .npy files that jaxpar didn't write. Use another folder.")

    def _check_origin(self, saved: Mapping[str, Any]) -> None:
        for what, ours in self._origin.items():
            # An example that was unreadable at one of the two times has no digest to compare.
            if any(saved[what][key] != ours[key] for key in ours.keys() & saved[what].keys()):
                raise InputError(f"The predictions in {self._folder} were made with other {what}. Use another folder.")

    def marks(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's status, and its input's checksum or 0 if that isn't known. One host calls it, before any write."""
        if not self._rows:
            return np.zeros(self._length or 0, np.uint8), np.zeros(self._length or 0, np.uint32)
        status, inputs = self._rows.marks()
        if not self.keeps_checksums and self._index["origin"]["data"] != self._origin["data"] and not inputs.any():
            raise InputError(
                f"The predictions in {self._folder} were made with other data, or with data of another kind, which "
                "can't be compared. Use another folder."
            )
        self._rows.mend(len(status))
        return status, inputs

    @property
    def keeps_checksums(self) -> bool:
        """Rows need none if the folder was begun from data in memory, since it then has a digest of all of that."""
        data = self._index.get("origin", self._origin)["data"]
        return data.keys() not in ({"length", "arrays"}, {"length", "examples"})

    def must_compare(self, status: np.ndarray) -> bool:
        """Whether the folder is finished, and only reading all the data tells whether that has changed since.

        An unfinished one goes on as if it had never stopped, and such a job wouldn't look back either.
        """
        is_finished = bool(self._index.get("length")) and not (status == TO_DO).any()
        return is_finished and (self.keeps_checksums or self._index["origin"]["data"] != self._origin["data"])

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
        """Adds this host's rows of one step. All hosts make their first call together, even with no row."""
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
            self._rows = Rows(self._folder, self._index)
        self._rows.add(indices, leaves, np.where(readable, DONE, SKIPPED).astype(np.uint8), inputs)

    def flush(self) -> None:
        if self._rows:
            self._rows.flush()

    def finish(self, length: int) -> None:
        """Gives a folder that has grown its number of rows. One host calls it, once all have flushed."""
        if self._index and not self._length:
            self._set_length(self._index, length)

    def _create(self, contents: dict[str, Any]) -> dict[str, Any]:
        (self._folder / ".starting").mark()  # Tells a rerun that the files are ours, though the index is missing.
        version = IN_PARTS if self._folder.is_remote else IN_PLACE
        index = {"format_version": version, "origin": self._origin, **contents}
        self._set_length(index, self._length or 0)
        (self._folder / ".starting").delete()
        return index

    def _set_length(self, index: dict[str, Any], length: int) -> None:
        index["length"] = length
        Rows(self._folder, index).make_room()
        (self._folder / _INDEX).write(strict_json(index, indent=2) + "\n")


def checksums(batch: PyTree, slots: np.ndarray) -> np.ndarray:
    """A checksum, never 0, of each of these rows of a batch. Zeros at a row's end may be padding, and don't count."""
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
