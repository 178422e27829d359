"""A trainer's link to its run folder: resuming from it, claiming it, and saving into it when a save is due."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxpar import cluster
from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar.cluster import log_to_file, on_first_rank
from jaxpar.report import Logbook, find_metric
from jaxpar.runs import (
    Checkpoints,
    History,
    Restore,
    Score,
    Store,
    claimed_by_all,
    completed,
    is_higher_better,
    write_config,
)
from jaxpar.steps import TrainState
from jaxpar.storage import Location, Log, claimed
from jaxpar.trainer._identity import Fingerprints, Identity

Progress = Callable[[], dict[str, Any]]


class NoFolder:
    """What the loop asks of a store. This one keeps nothing, for a trainer with no `out`."""

    AFTER_A_STOP = "Nothing is saved without out."
    folder: Location | None = None
    has_checkpoint = False

    def __init__(self) -> None:
        self.history = History(self.folder)

    def find(self, which: str | int, like: TrainState) -> Restore:
        raise InputError("This trainer has no run folder to restore from. Make it with out=.")

    def claimed(self, fit_settings: Mapping[str, Any], data: Fingerprints) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def claimed_alone(self, step: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def score(self, record: Mapping[str, float], *, expects_validation: bool) -> Score | None:
        return None

    def is_due(self, step: int, finished_epoch: int | None, score: Score | None) -> bool:
        return False

    def wants_to_save(self) -> bool:
        return False

    def begin(self, step: int, *, rewinds: bool = True) -> None: ...
    def save(
        self, state: TrainState, score: Score | None, progress: Progress, *, provisional: bool = False
    ) -> None: ...
    def wait(self) -> None: ...


class Saver(NoFolder):
    AFTER_A_STOP = "The run is saved; the same command continues it."
    folder: Location

    def __init__(
        self, folder: Location, policy: Checkpoints, identity: Identity, constants: Mapping[str, Any], logbook: Logbook
    ) -> None:
        self.folder, self._given, self._logbook = folder, policy, logbook
        super().__init__()
        with doing("opening the run", patient=True):
            stored = on_first_rank(lambda: (identity.stored_in(folder, {}) or {"settings": {}})["settings"])
        self._policy = completed(policy, stored.get("checkpoints", {}))
        settings = {**identity.settings, "checkpoints": dataclasses.asdict(self._policy)}
        self._identity = dataclasses.replace(identity, settings=settings)
        self._store = Store(folder, self._policy, constants)
        self._config: dict[str, Any] = {}
        self._newest = max(self._store.steps(), default=None)
        self.has_checkpoint = self._newest is not None
        self._saved_at = time.monotonic()
        self._provisional: int | None = None
        # The step last saved or restored. The folder's later checkpoints and lines belong to another course of the run.
        self._base, self._lines_are_ours, self._is_validating = 0, False, False

    def find(self, which: str | int, like: TrainState) -> Restore:
        restore = self._store.find(which, like, self._identity.retired, but=self._provisional)
        self._newest = max(self._store.steps())
        self._base, self._lines_are_ours = restore.step, False
        self._is_validating, self._provisional = bool(restore.progress.get("pending")), None
        return restore

    @contextlib.contextmanager
    def claimed(self, fit_settings: Mapping[str, Any], data: Fingerprints) -> Iterator[None]:
        """Holds the folder, once it is sure to hold this run and no other."""

        def edition() -> int:
            self._config = self._identity.config(self.folder, fit_settings, data)
            return self._config["contents"]["validation_edition"]

        with claimed_by_all(self.folder) as self._logbook.confirm:
            self._edition = on_first_rank(edition)
            if max(self._store.steps(), default=None) != self._newest:
                raise InputError(
                    f"Another run has written to {self.folder} since this trainer read it. "
                    "Call restore('latest') to continue that run, or use another folder."
                )
            own_log = Log(self.folder / "logs", f"rank-{cluster.rank()}.log")
            with self._closing(own_log.close), self._closing(self._logbook.close_files), log_to_file(own_log.append):
                try:
                    yield
                except BaseException:
                    self._store.wind_up()
                    if cluster.world_size() == 1:
                        with contextlib.suppress(OSError):
                            self._newest = max(self._store.steps(), default=None)
                    raise
                finally:
                    self._provisional = None
            cluster.barrier()

    @contextlib.contextmanager
    def claimed_alone(self, step: int) -> Iterator[None]:
        """For lines logged outside `fit`, on rank 0."""
        with claimed(self.folder) as self._logbook.confirm, self._closing(self._logbook.close_files):
            if not self._config:
                self._config = self._identity.config(self.folder, {}, {})
                write_config(self.folder, self._config)
            if step != self._base and not self._lines_are_ours:
                self._rewind(step)
            yield

    @contextlib.contextmanager
    def _closing(self, close: Callable[[], None]) -> Iterator[None]:
        """Closes log files afterwards. An error in that must not hide the one that ended the run."""
        harmless: tuple[type[Exception], ...] = (OSError, InputError)
        try:
            yield
            harmless = ()
        finally:
            with contextlib.suppress(*harmless), doing("uploading the logs", patient=True):
                close()

    def begin(self, step: int, *, rewinds: bool = True) -> None:
        """Prepares the folder for a run that goes on from `step`. Without `rewinds`, lines that are ours stay."""
        self._store.clear_after(min(step, self._base))

        def write() -> None:
            write_config(self.folder, self._config)
            if rewinds or not self._lines_are_ours:
                self._rewind(step)

        with doing("preparing the run folder", patient=True):
            on_first_rank(write)
        self._newest = max(self._store.steps(), default=None)
        self._saved_at = time.monotonic()

    def _rewind(self, step: int) -> None:
        step = step if self._lines_are_ours else min(step, self._base)
        self._logbook.rewind(step, is_validating=self._is_validating and not self._lines_are_ours)
        self._lines_are_ours = True

    def wait(self) -> None:
        self._store.wait()

    def score(self, record: Mapping[str, float], *, expects_validation: bool) -> Score | None:
        validated, policy = any(key.startswith("val/") for key in record), self._policy
        if not expects_validation and not str(policy.best_by).startswith("train/"):
            policy = self._given  # A remembered metric may be one that only a validation has.
        if policy.best_by is None:
            key = next((key for key in record if key.startswith("val/") and key.endswith("/loss")), None)
        else:
            key = find_metric(policy.best_by, record) if validated or not expects_validation else None
        if key is None:
            return None
        direction = is_higher_better(policy.best_by or "loss", policy.higher_is_better)
        return Score(key, record[key], direction, self._edition if key.startswith("val/") else 0)

    def wants_to_save(self) -> bool:
        """For this host's own reasons. After a failure in the background, the next save raises it on all hosts."""
        minutes = self._policy.every_minutes
        return self._store.has_failed or (minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes)

    def is_due(self, step: int, finished_epoch: int | None, score: Score | None) -> bool:
        self._provisional = None  # It is asked once the step's callbacks are over.
        steps, epochs = self._policy.every_steps, self._policy.every_epochs
        if (steps and step % steps == 0) or (epochs and finished_epoch and finished_epoch % epochs == 0):
            return True
        return score is not None and self._store.is_among_best(step, score)

    def save(self, state: TrainState, score: Score | None, progress: Progress, *, provisional: bool = False) -> None:
        step = self._store.save(
            state, score, progress(), flush=self._flush, confirm=self._logbook.confirm, provisional=provisional
        )
        self._newest, self._base, self._provisional = step, step, step if provisional else None
        if not provisional:
            self._saved_at = time.monotonic()

    def _flush(self) -> None:
        self.history.flush()
        self._logbook.flush()
