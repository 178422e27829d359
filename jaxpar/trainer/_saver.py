"""A trainer's link to its run folder: resuming from it, claiming it, and saving into it when a save is due."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxpar import cluster
from jaxpar._errors import InputError
from jaxpar.checkpoint._direction import is_higher_better
from jaxpar.checkpoint._location import Location
from jaxpar.checkpoint._policy import Checkpoints, Score
from jaxpar.checkpoint._run_folder import check_same_run, write_config, writing
from jaxpar.checkpoint._store import Restore, Store
from jaxpar.cluster._group import on_first_rank
from jaxpar.cluster._logs import log_to_file
from jaxpar.report._records import find_metric
from jaxpar.steps._state import TrainState
from jaxpar.trainer._outputs import Outputs


class NoFolder:
    """What the loop asks of a store. This one keeps nothing, for a trainer with no `out`."""

    AFTER_A_STOP = "Nothing is saved without out."
    folder: Location | None = None
    has_checkpoint = False

    def find(self, which: str | int, like: TrainState) -> Restore:
        raise InputError("This trainer has no run folder to restore from. Make it with out=.")

    def claimed(self, fit_settings: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def score(self, record: Mapping[str, float], *, expects_validation: bool) -> Score | None:
        return None

    def is_due(self, step: int, finished_epoch: int | None, score: Score | None) -> bool:
        return False

    def minutes_are_up(self) -> bool:
        return False

    def begin(self, step: int) -> None: ...
    def log(self, kind: str, record: Mapping[str, Any]) -> None: ...
    def save(self, state: TrainState, score: Score | None, progress: Callable[[], dict[str, Any]]) -> None: ...
    def show(self, seconds: Mapping[str, float], *, now: bool = False) -> None: ...
    def wait(self) -> None: ...


class Saver(NoFolder):
    AFTER_A_STOP = "The run is saved; the same command continues it."
    folder: Location

    def __init__(
        self,
        folder: Location,
        policy: Checkpoints,
        settings: Mapping[str, Any],
        model: Mapping[str, Any],
        metadata: Any,
        retired: Sequence[str],
    ) -> None:
        self.folder, self._policy, self._retired = folder, policy, retired
        self._settings, self._model, self._metadata = settings, model, metadata
        self._store = Store(folder, policy)
        self._outputs: Outputs | None = None  # On rank 0, once training has begun.
        on_first_rank(lambda: check_same_run(folder, settings, model, retired))
        self._newest = max(self._store.steps(), default=None)
        self.has_checkpoint = self._newest is not None
        self._saved_at = time.monotonic()

    def find(self, which: str | int, like: TrainState) -> Restore:
        restore = self._store.find(which, like, self._retired)
        self._newest = max(self._store.steps())
        return restore

    @contextlib.contextmanager
    def claimed(self, fit_settings: Mapping[str, Any]) -> Iterator[None]:
        """Holds the folder for one `fit`, once it is sure to hold this run and no other."""
        settings = {**self._settings, **fit_settings}
        with writing(self.folder):
            on_first_rank(lambda: check_same_run(self.folder, settings, self._model, self._retired))
            if max(self._store.steps(), default=None) != self._newest:
                raise InputError(
                    f"Another run has written to {self.folder} since this trainer read it. "
                    "Call restore('latest') to continue that run, or use another folder."
                )
            self._settings = settings
            with log_to_file((self.folder / "logs").path):
                try:
                    yield
                except BaseException:
                    # Other hosts may never finish their part of a save, so only a lone one waits for it.
                    if cluster.world_size() == 1:
                        with contextlib.suppress(OSError):
                            self._store.wait()
                        self._newest = max(self._store.steps(), default=None)
                    raise
            cluster.barrier()

    def begin(self, step: int) -> None:
        """Prepares the folder for training that goes on from `step`."""
        self._store.clear_after(step)

        def write() -> None:
            write_config(self.folder, self._settings, self._model, self._metadata)
            self._outputs = Outputs(self.folder, step)

        on_first_rank(write)
        self._newest = max(self._store.steps(), default=None)
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        self._store.wait()

    def score(self, record: Mapping[str, float], *, expects_validation: bool) -> Score | None:
        validated = any(key.startswith("val/") for key in record)
        if self._policy.best_by is None:
            key = next((key for key in record if key.startswith("val/") and key.endswith("/loss")), None)
        else:
            key = find_metric(self._policy.best_by, record) if validated or not expects_validation else None
        return (
            Score(key, record[key], is_higher_better(self._policy.best_by or "loss", self._policy.higher_is_better))
            if key
            else None
        )

    def minutes_are_up(self) -> bool:
        self._store.check()
        minutes = self._policy.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def is_due(self, step: int, finished_epoch: int | None, score: Score | None) -> bool:
        steps, epochs = self._policy.every_steps, self._policy.every_epochs
        if (steps and step % steps == 0) or (epochs and finished_epoch and finished_epoch % epochs == 0):
            return True
        return score is not None and self._store.is_among_best(step, score)

    def save(self, state: TrainState, score: Score | None, progress: Callable[[], dict[str, Any]]) -> None:
        self._newest, self._saved_at = self._store.save(state, score, progress()), time.monotonic()

    def log(self, kind: str, record: Mapping[str, Any]) -> None:
        if self._outputs:
            self._outputs.add(kind, record)

    def show(self, seconds: Mapping[str, float], *, now: bool = False) -> None:
        if self._outputs:
            self._outputs.show(seconds, now=now)
