"""Saving and restoring a train state. All hosts call every method; rank 0 alone decides and touches the catalog."""

import hashlib
import json
import logging
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpar import cluster
from jaxpar._activity import doing, waiting_for
from jaxpar.cluster import on_first_rank
from jaxpar.runs import _arrays, _manifest
from jaxpar.runs._catalog import Catalog
from jaxpar.runs._digest import can_digest, digest
from jaxpar.runs._loading import resuming
from jaxpar.runs._matching import WEIGHTS, stored_arrays
from jaxpar.runs._policy import Checkpoints, Score, best_of, worth_keeping
from jaxpar.runs._reading import ARRAY_FILE
from jaxpar.runs._writer import Save, Writer
from jaxpar.steps import TrainState
from jaxpar.storage import Location, jsonable

_LEAST_SHARED_BYTES = 1 << 16
_MOST_NUMBERS_IN_JSON = 1 << 12
_log = logging.getLogger("jaxpar")


class Restore(NamedTuple):
    """A checkpoint that fits. Its state is yet to be `read`."""

    step: int
    read: Callable[[], TrainState]
    progress: dict[str, Any]


class Store:
    """
    Args:
        constants: The hyperparameters that the optimizer started with.
    """

    def __init__(self, run: Location, policy: Checkpoints, constants: Mapping[str, Any]) -> None:
        self._catalog, self._policy, self._constants = Catalog(run), policy, dict(constants)
        self._writer = Writer(self._catalog, policy)
        self._scores: dict[int, Score | None] = {}
        self._forget()

    def _forget(self) -> None:
        self._step: int | None = None  # Of the checkpoint last saved or restored, whose arrays the next may name.
        self._described: dict[str, Any] = {}
        self._cuts: dict[str, Any] = {}
        self._stored: dict[str, weakref.ref[jax.Array]] = {}

    def _remember(self, step: int, content: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
        self._step, self._described, self._cuts = step, content["arrays"], content["cuts"]
        self._stored = {name: weakref.ref(array) for name, array in arrays.items() if isinstance(array, jax.Array)}

    def steps(self) -> list[int]:
        self.wait()
        with doing("listing the checkpoints", patient=True):
            return on_first_rank(self._catalog.steps)

    def find(self, which: str | int | None, like: TrainState, retired: Sequence[str], but: int | None) -> Restore:
        """Checks a checkpoint against `like`. `but` is a step that doesn't count as the latest."""
        self.wait()
        self._catalog.forget()
        with doing("checking a checkpoint", patient=True):
            manifest = self._catalog.choose(which, together=True, but=but, falls_back=which == "latest")
        loading = resuming(self._catalog, manifest, like, retired, self._constants)

        def restore() -> TrainState:
            state = loading()
            as_stored = {name: x for name, x in stored_arrays(state).items() if loading.sources.get(name) == name}
            self._remember(manifest["step"], manifest, as_stored)
            self._writer.files = manifest["files"]
            return state

        return Restore(manifest["step"], restore, loading.reader.progress())

    def clear_after(self, step: int) -> None:
        """Makes room to go on from `step`. Later checkpoints, damaged or left by a rewind, are moved, not deleted."""
        self.wait()

        def clear() -> list[Any]:
            self._catalog.delete_drafts()
            for later in (other for other in self._catalog.steps() if other > step):
                place = self._catalog.set_aside(later)
                _log.warning(
                    "Training goes on from step %d, so the checkpoint of step %d is now %s.", step, later, place
                )
            return [(other, score and vars(score)) for other, score in self._catalog.scores().items()]

        with doing("tidying the checkpoints", patient=True):
            self._scores = {other: score and Score(**score) for other, score in on_first_rank(clear)}
        if self._step not in self._scores:
            self._forget()

    def is_among_best(self, step: int, score: Score) -> bool:
        return step in best_of(self._scores | {step: score}, self._policy)

    def save(
        self,
        state: TrainState,
        score: Score | None,
        progress: Mapping[str, Any],
        *,
        flush: Callable[[], None] = lambda: None,
        confirm: Callable[[], None] = lambda: None,
        provisional: bool = False,
    ) -> int:
        """Returns the step once the state may be donated. The rest happens in the background.

        A second save of one step writes only the arrays that have changed. A `provisional` checkpoint lasts until
        the next, and causes no other to be deleted.
        """
        step, arrays = int(np.asarray(state.step)), stored_arrays(state)
        if step != self._step or self._writer.has_failed:
            self.wait()
        same = self._unchanged(arrays) if step == self._step else set()
        token, same = _agreed(same)
        if score is None and (score := self._scores.get(step)) and any(WEIGHTS + x not in same for x in state.weights):
            score, same = None, self._set_aside(step)
        if step == self._step and on_first_rank(self._catalog.at(step).is_link):
            on_first_rank(lambda: str(self._catalog.set_aside(step)))
            same = set()
        described, fresh = self._assign(arrays, same, {WEIGHTS + name for name in state.frozen}, token)
        with waiting_for(f"the start of the save of step {step}", slow=True):
            shares = {folder: _arrays.copy_to_host(each) for folder, each in fresh.items()}
        cuts = {info["cut"]: self._cuts[info["cut"]] for info in described.values() if "cut" in info}
        plain, attachments = _as_json(progress, f"progress-{token}") if cluster.rank() == 0 else ({}, {})
        content: dict[str, Any] = {"arrays": described, "cuts": cuts, "hyperparameters": self._constants}
        content |= {"provisional": provisional, "progress": plain}
        shares = {folder: share for folder, share in shares.items() if share}
        self._writer.start(Save(step, token, score, shares, attachments, content, flush, confirm))
        self._remember(step, content, arrays)
        if not provisional:
            self._scores[step] = score
            self._scores = {other: self._scores[other] for other in worth_keeping(self._scores, self._policy)}
        return step

    def _unchanged(self, arrays: Mapping[str, Any]) -> set[str]:
        """An array on a device never changes, so it is enough to know that it is the same object."""
        same = (name for name, stored in self._stored.items() if name in arrays and stored() is arrays[name])
        return {name for name in same if str(arrays[name].dtype) == self._described[name]["dtype"]}

    def _set_aside(self, step: int) -> set[str]:
        self.wait()
        place = on_first_rank(lambda: str(self._catalog.set_aside(step)))
        _log.warning("The weights have changed since step %d was scored, so that checkpoint is now %s.", step, place)
        return set()

    def _assign(
        self, arrays: Mapping[str, Any], same: set[str], frozen: set[str], token: str
    ) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """The manifest's entries, and by folder the arrays that no earlier save holds."""
        described = _arrays.describe(arrays)
        fresh: dict[str, dict[str, Any]] = {}
        for name, array in arrays.items():
            info, earlier = described[name], self._described.get(name, {})
            if name in frozen and name not in same and can_digest(array) and array.nbytes >= _LEAST_SHARED_BYTES:
                with waiting_for("the digest of a frozen weight"):
                    info["digest"] = digest(array)
            if name in same or ("digest" in info and info.items() <= earlier.items()):
                described[name] = earlier
                continue
            info["folder"] = f"{_manifest.SHARED}/{token}" if "digest" in info else f"arrays-{token}"
            fresh.setdefault(info["folder"], {})[name] = array
            if cut := _arrays.cut_of(array):
                info["cut"] = hashlib.sha256(repr(cut).encode()).hexdigest()[:8]
                self._cuts = self._cuts | {info["cut"]: cut}
        return described, fresh

    @property
    def has_failed(self) -> bool:
        return self._writer.has_failed

    def wait(self) -> None:
        try:
            self._writer.wait()
        except OSError:
            self._forget()
            raise

    def wind_up(self) -> None:
        """After an error, on any host alone."""
        self._writer.wind_up()
        self._forget()


def _agreed(same: set[str]) -> tuple[str, set[str]]:
    """A new token, and the arrays that are unchanged on all hosts."""
    wishes = cluster.gather((uuid.uuid4().hex[:12], hashlib.sha256(repr(sorted(same)).encode()).digest()))
    return wishes[0][0], same if len({each for _, each in wishes}) == 1 else set()


def _as_json(progress: Mapping[str, Any], folder: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Made now, since the loop goes on changing it. Large arrays are named, and returned by file."""
    attachments: dict[str, np.ndarray] = {}

    def plain(value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.size <= _MOST_NUMBERS_IN_JSON:
            return jsonable(value)
        are_counts = value.dtype.kind == "i" and value.min() >= 0  # Those of a confusion matrix are mostly small.
        dtype = np.min_scalar_type(value.max()) if are_counts else value.dtype
        attachments[name := f"{folder}/{len(attachments)}.npy"] = value.astype(dtype)
        return {ARRAY_FILE: name}

    return json.loads(json.dumps(progress, default=plain)), attachments
