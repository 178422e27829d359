"""Saving and restoring a train state. All hosts call every method; rank 0 alone decides and touches the catalog."""

import dataclasses
import functools
import json
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxpar import cluster
from jaxpar._activity import doing, waiting_for
from jaxpar._backend._heap import release_freed_memory
from jaxpar._errors import InputError, shorten
from jaxpar._files._writing import jsonable
from jaxpar._trees import named_leaves, shape_differences
from jaxpar.checkpoint import _arrays
from jaxpar.checkpoint._catalog import Catalog
from jaxpar.checkpoint._location import Location
from jaxpar.checkpoint._policy import Checkpoints, Score, best_of
from jaxpar.cluster._group import on_first_rank
from jaxpar.steps._state import TrainState

WEIGHTS, EMA, OPTIMIZER = "weights/", "ema/", "opt_state/"

Restore = Callable[[], tuple[TrainState, dict[str, Any]]]
"""Loads a checkpoint. Returns the state and the `progress` saved with it."""


def stored_arrays(state: TrainState) -> dict[str, jax.Array]:
    """The state by stored name. Weights share one prefix, so that a run reads the same whatever was trainable."""
    rest = dataclasses.replace(state, params={}, frozen={}, stats={})
    return {WEIGHTS + name: weight for name, weight in state.weights.items()} | named_leaves(rest)


def shapes_under(prefix: str, described: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): info["shape"] for name, info in described.items() if name.startswith(prefix)}


def without_retired(saved: dict[str, Any], wanted: Collection[str], retired: Sequence[str]) -> dict[str, Any]:
    """Leaves out what a released version stored for leaves that don't learn any more."""
    endings = tuple(f"/{name}" for name in retired)
    return {name: info for name, info in saved.items() if name in wanted or not name.endswith(endings)}


class Store:
    def __init__(self, run: Location, policy: Checkpoints) -> None:
        self._catalog, self._policy = Catalog(run), policy
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        self.wait()
        return on_first_rank(self._catalog.steps)

    def find(self, which: str | int | None, like: TrainState, retired: Sequence[str] = ()) -> Restore:
        """Checks a checkpoint against `like`. The result doesn't hold on to `like`, so only one state need exist."""
        self.wait()
        with doing("checking a checkpoint", patient=True):
            manifest = on_first_rank(lambda: self._catalog.choose(which))
        arrays = stored_arrays(like)
        saved = without_retired(manifest["arrays"], arrays, retired)
        for prefix, what in ((WEIGHTS, "model"), (OPTIMIZER, "optimizer or trainable filter")):
            if differences := shape_differences(*(shapes_under(prefix, a) for a in (saved, _arrays.describe(arrays)))):
                raise InputError(
                    f"The run in {self._catalog.run} was made with another {what}: {shorten(differences, 3, '; ')}. "
                    "Use another folder; jaxpar.load_weights can start a new run from this one's weights."
                )
        # A scalar or loss scale that is new keeps its initial value, and a new average starts at the weights.
        new = {name: array for name, array in arrays.items() if name not in saved and not name.startswith(EMA)}
        return functools.partial(self._read, manifest, like.shapes(), new)

    def _read(self, manifest: dict[str, Any], like: TrainState, new: dict[str, Any]) -> tuple[TrainState, Any]:
        wanted = stored_arrays(like)
        release_freed_memory()
        with waiting_for("the restore of a checkpoint"):
            path = self._catalog.at(manifest["step"]).path
            arrays = new | _arrays.read(path, {name: x for name, x in wanted.items() if name in manifest["arrays"]})
        release_freed_memory()
        for name in wanted:
            if name not in arrays:
                arrays[name] = arrays[WEIGHTS + name.removeprefix(EMA)].copy()

        rest = dataclasses.replace(like, params={}, frozen={}, stats={})
        rest = jax.tree.unflatten(jax.tree.structure(rest), [arrays[name] for name in named_leaves(rest)])
        params, frozen, stats = (
            {name: arrays[WEIGHTS + name] for name in part} for part in (like.params, like.frozen, like.stats)
        )
        return dataclasses.replace(rest, params=params, frozen=frozen, stats=stats), manifest["progress"]

    def clear_after(self, step: int) -> None:
        self.wait()
        on_first_rank(lambda: self._catalog.clear_after(step))

    def is_among_best(self, step: int, score: Score) -> bool:
        self.wait()
        return on_first_rank(lambda: step in best_of(self._catalog.scores() | {step: score}, self._policy))

    def save(self, state: TrainState, score: Score | None, progress: dict[str, Any]) -> int:
        """Returns the step once the state may be donated. The rest happens in the background, until the next call."""
        self.wait()
        step, arrays = int(np.asarray(state.step)), stored_arrays(state)
        # Through JSON now: callbacks go on changing their state, and an unfit one should fail here.
        content = {"arrays": _arrays.describe(arrays), "progress": json.loads(json.dumps(progress, default=jsonable))}
        try:
            with waiting_for(f"the start of the save of step {step}"):
                writing = _arrays.start_writing(self._catalog.at(step).draft.path, arrays)
        except Exception as error:
            raise self._failure(step, error) from error

        def finish() -> None:
            try:
                writing.result()
                release_freed_memory()
                if cluster.rank() == 0:
                    self._catalog.commit(step, score, content)
                    self._catalog.prune(self._policy)
            except Exception as error:
                raise self._failure(step, error) from error

        background = ThreadPoolExecutor(1, thread_name_prefix="jaxpar-save")
        self._saving = background.submit(finish)
        background.shutdown(wait=False)
        return step

    def check(self) -> None:
        """Raises if the save in the background has failed. Never waits."""
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            with waiting_for("a checkpoint to be written"):
                saving.result()

    def _failure(self, step: int, error: Exception) -> OSError:
        self._catalog.at(step).draft.delete()
        return OSError(
            f"The checkpoint of step {step} couldn't be saved in {self._catalog.folder}: {str(error)[:300]}\n"
            "The earlier checkpoints are whole. If the disk is full, free some space and run the same command again."
        )
