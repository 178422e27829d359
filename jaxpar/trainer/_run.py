"""A trainer's run folder: resuming from it, claiming it, recording what a rerun changes, and saving into it."""

import contextlib
import dataclasses
import errno
import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxpar import cluster
from jaxpar._activity import doing
from jaxpar._errors import InputError, shorten
from jaxpar._trees import PyTree
from jaxpar.cluster import claimed_by_all, log_to_file, on_first_rank
from jaxpar.report import Logbook, find_metric, read_records
from jaxpar.runs import (
    CONFIG,
    Checkpoints,
    Config,
    History,
    Score,
    Store,
    changes_between,
    completed,
    differ,
    is_higher_better,
    read_config,
    require_same_run,
)
from jaxpar.steps import TrainState
from jaxpar.storage import Location, Log, claimed, strict_json
from jaxpar.trainer._identity import example_of
from jaxpar.trainer._validation import Validation

Fingerprints = Mapping[str, Callable[[], dict[str, str]]]
"""Functions that digest the "data" and the "validation". Only rank 0 calls them."""

_SAVE_ATTEMPTS = 3
_log = logging.getLogger("jaxpar")


class Run:
    """All hosts call each method, unless it says otherwise. Only rank 0 reads, compares and writes `config.json`.

    Args:
        own: How the program describes itself, apart from what only `fit` knows.
        trace: Digests the losses, given the text that describes the fields of an example.
        constants: The hyperparameters that the optimizer started with.

    Attributes:
        stored_settings: The settings that the folder held when the trainer was made.
        newest: The step of the newest checkpoint that this trainer knows of.
    """

    def __init__(
        self,
        folder: Location,
        policy: Checkpoints,
        own: Config,
        trace: Callable[[str], dict[str, Any]],
        constants: Mapping[str, Any],
        logbook: Logbook,
    ) -> None:
        self.folder, self.history = folder, History(folder)
        self._given, self._own, self._trace, self._logbook = policy, own, trace, logbook
        self._store = Store(folder, constants, self._flush)
        self.newest = self._store.newest_step()
        with doing("opening the run", patient=True):
            self.stored_settings = on_first_rank(lambda: (self._stored({}) or {"settings": {}})["settings"])
        self._store.policy = completed(policy, self.stored_settings.get("checkpoints", {}))
        own["settings"]["checkpoints"] = dataclasses.asdict(self._store.policy)
        self._old: Config | None = None  # What config.json said at the claim, until the differences are recorded.
        self._new: Config = {}  # How this program describes itself at the claim.
        self._config: Config = {}  # What config.json is to say.
        self._saved_at = time.monotonic()
        # The step last saved or restored. The folder's later checkpoints and lines belong to another course of the run.
        self._base, self._lines_are_ours, self._is_validating = 0, False, False

    def _stored(self, fit_settings: Mapping[str, Any]) -> Config | None:
        """Reads the config of the run that this program continues, if there is one. Another run is refused."""
        has_results = self.newest is not None or any(Log(self.folder, "metrics.jsonl").lines())
        if not (self.folder / CONFIG).exists():
            if has_results:
                raise InputError(f"{self.folder} holds results but no {CONFIG}. Restore it, or use another folder.")
            return None
        stored = read_config(self.folder)
        if not has_results:  # A first attempt that failed at once leaves nothing to protect.
            return None
        model = self._own["model"] if self.newest is None else {}  # Otherwise the checkpoint itself is compared.
        require_same_run(self.folder, stored, {**self._own["settings"], **fit_settings}, model)
        return stored

    def find(self, which: str | int, like: TrainState, but: int | None) -> tuple[Callable[[], TrainState], Any]:
        """Returns a function that reads a checkpoint's state, and the loop's progress. See `Store.find`."""
        self._base, read, progress = self._store.find(which, like, but)
        self.newest = self._store.newest_step()
        self._lines_are_ours, self._is_validating = False, bool(progress.get("pending"))
        return read, progress

    @contextlib.contextmanager
    def claimed(self, fit_settings: Mapping[str, Any], data: Fingerprints) -> Iterator[None]:
        """Holds the folder, once it is sure to hold this run and no other."""
        with claimed_by_all(self.folder) as confirm:
            self._logbook.confirm = self._store.catalog.confirm = confirm
            self._edition = on_first_rank(lambda: self._describe(fit_settings, data))
            if (newest := self._store.newest_step()) != self.newest and newest is not None:
                raise InputError(
                    f"Another run has written to {self.folder} since this trainer read it. "
                    "Call restore('latest') to continue that run, or use another folder."
                )
            own_log = Log(self.folder / "logs", f"rank-{cluster.rank()}.log")
            with self._closing(own_log.close), self._closing(self._logbook.close_files), log_to_file(own_log.append):
                try:
                    yield
                    self._store.wait()
                except BaseException as error:
                    self._store.wind_up()
                    if cluster.world_size() == 1:
                        with contextlib.suppress(OSError):
                            self.newest = self._store.newest_step()
                    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                        raise OSError(
                            f"The disk is full ({error.strerror}). The checkpoints in {self.folder} are whole, so "
                            "free some space, and the same command goes on from them."
                        ) from None
                    raise
            cluster.barrier()

    def _describe(self, fit_settings: Mapping[str, Any], data: Fingerprints) -> int:
        """Works out what `config.json` is to say. Returns how often the validation data has changed."""
        stored = self._stored(fit_settings)
        old = stored or {"settings": {}, "metadata": None, "contents": {}, "changes": []}
        contents = dict(self._own["contents"])
        with doing("comparing the data and the loss with the run's", slow=True):
            for name, compute in data.items():
                contents[name] = compute()
                states = old["contents"].get(f"{name}_states", [])
                if any(not differ(state, contents[name]) for state in states):
                    contents[name] = old["contents"][name]  # The run's own callbacks made it so.
                elif states and differ(old["contents"][name], contents[name]):
                    contents[f"{name}_states"] = []
                if differ(old["contents"].get(name), contents[name]) and differ(contents[name], compute()):
                    contents[name] = {}  # Data that draws its own random numbers differs even from itself.
            if data and "example" in old["contents"]:
                contents |= self._trace(old["contents"]["example"])
        new = {**self._own, "settings": {**self._own["settings"], **fit_settings}, "contents": contents}
        self._old, self._new = None if self.newest is None else stored, json.loads(strict_json(new))
        is_revalidated = differ(old["contents"].get("validation"), contents.get("validation"))
        if (self._store.policy.best_by or "loss").endswith("loss"):  # Another loss has another scale.
            scored = "loss" if contents.get("eval_loss", {}).get("terms") == "those of the loss" else "eval_loss"
            was, now = (each.get(scored, {}).get("terms") for each in (old["contents"], contents))
            is_comparable = old["contents"].get("traced_by") == contents.get("traced_by")
            is_revalidated |= bool(is_comparable and was and now and was != now)
        edition = old["contents"].get("validation_edition", 0) + is_revalidated
        self._config = {
            **self._new,
            "settings": {**({} if fit_settings else old["settings"]), **self._new["settings"]},
            "metadata": old["metadata"] if self._new["metadata"] is None else self._new["metadata"],
            "contents": {**old["contents"], **contents, "validation_edition": edition},
            "changes": old["changes"],
        }
        return edition

    def note_example(self, batch: PyTree) -> None:
        """Records the losses' digests, once a first batch has shown what an example is like. It is up to rank 0."""
        if cluster.rank() == 0 and not self._config["contents"].get("loss", {}).get("terms"):
            with doing("recording the loss", patient=True):
                self._config["contents"] |= self._trace(example_of(batch))
                self._write_config()

    def note_data(self, data: Fingerprints) -> None:
        """Records what callbacks have made of the data, so that a rerun which finds it so takes it for the same."""

        def note() -> None:
            contents = self._config["contents"]
            for name, compute in data.items() if self._old is None else ():
                if differ(contents[name], now := compute()):
                    contents[f"{name}_states"] = [*contents.get(f"{name}_states", [])[-50:], now]
                    self._write_config()

        with doing("recording the data", slow=True):
            on_first_rank(note)

    def refuse_changes(self, *, validates: bool) -> None:
        """For a `fit` with no step left to take: raises if the run's results aren't what this program would give.

        With `validates`, the last validation is still to come, so its data may differ.
        """

        def check() -> None:
            if self._old is None:
                return
            limits = [(self._new["settings"][f"{unit}s"], unit) for unit in ("step", "epoch")]
            # A program may train in stages. What counts is how the run was described until it reached this limit.
            stages = (x for x in self._old["changes"] if "before" in x)
            ended = (x["before"] for x in stages if any(end is not None and end <= x[unit] for end, unit in limits))
            changes = list(changes_between(old := next(ended, self._old), self._new))
            if refused := [x.text for x in changes if x.alters == "weights" or (x.alters and not validates)]:
                raise InputError(
                    f"The run in {self.folder} has no step left to take, and this program has "
                    f"{shorten(refused, 10, '; ')}. The stored results aren't this program's, so use another folder. "
                    "To go on from them, raise epochs or steps; to score them, call evaluate without fit."
                )
            if changes and not validates:
                _log.warning("This program has %s.", shorten((x.text for x in changes), 10, "; "))
            if old["contents"].get("traced_by") not in (None, self._new["contents"].get("traced_by")):
                _log.warning("The run was made with other libraries or devices, so its loss can't be compared.")
            elif not old["contents"].get("loss", {}).get("terms"):
                _log.warning("The run holds no record of its loss, so that can't be compared with this program's.")

        on_first_rank(check)

    @contextlib.contextmanager
    def claimed_alone(self, step: int) -> Iterator[None]:
        """Holds the folder for lines that are logged outside `fit`. Only rank 0 calls it."""
        with claimed(self.folder) as self._logbook.confirm, self._closing(self._logbook.close_files):
            if not self._config:
                self._describe({}, {})
                if self.newest is None:
                    self._write_config()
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

    def begin(self, step: int, epoch: int, *, rewinds: bool = True) -> None:
        """Prepares the folder for a run that goes on from `step`. Without `rewinds`, lines that are ours stay."""
        self._store.clear_after(min(step, self._base))
        self.newest = self._store.newest_step()

        def write() -> None:
            self._record_changes(step, epoch)
            self._write_config()
            lines = read_records(self.folder)
            if self.newest is None and not self._lines_are_ours and any(x["kind"] != "log" for x in lines):
                _log.warning(
                    "%s has logged steps but no checkpoint, so the run starts again. Either checkpoints/ was deleted, "
                    "or the run was stopped before its first save.",
                    self.folder,
                )
            if rewinds or not self._lines_are_ours:
                self._rewind(step)

        with doing("preparing the run folder", patient=True):
            on_first_rank(write)
        self._saved_at = time.monotonic()

    def _record_changes(self, step: int, epoch: int) -> None:
        # After a rollback, a later change holds from here on.
        place = {"step": step, "epoch": epoch}
        recorded = [x | place if x["step"] > step else x for x in self._config["changes"]]
        old, self._old = self._old, None
        if old and (changes := list(changes_between(old, self._new))):
            recorded.append({**place, "what": [x.text for x in changes]})
            if any(x.alters == "weights" or (x.alters and not self._is_validating) for x in changes):
                recorded[-1]["before"] = {key: old[key] for key in ("versions", "settings", "metadata", "contents")}
            what = shorten(recorded[-1]["what"], 10, "; ")
            _log.warning("The run in %s goes on with %s. To start a new run, use another folder.", self.folder, what)
        self._config["changes"] = recorded

    def _rewind(self, step: int) -> None:
        step = step if self._lines_are_ours else min(step, self._base)
        self._logbook.rewind(step, is_validating=self._is_validating and not self._lines_are_ours)
        self._lines_are_ours = True

    def score(self, record: Mapping[str, float], validation: Validation | None) -> Score | None:
        """Picks from a record the number that ranks its checkpoint, if it has one."""
        validated, policy = any(key.startswith("val/") for key in record), self._store.policy
        if validation is None and not str(policy.best_by).startswith("train/"):
            policy = self._given  # A remembered metric may be one that only a validation has.
        if policy.best_by is None:
            key = next((key for key in record if key.startswith("val/") and key.endswith("/loss")), None)
        else:
            key = find_metric(policy.best_by, record) if validated or validation is None else None
        if key is None:
            return None
        direction = is_higher_better(policy.best_by or "loss", policy.higher_is_better)
        is_averaged = validation is not None and key.startswith(validation.averaged)
        return Score(key, record[key], direction, self._edition if key.startswith("val/") else 0, is_averaged)

    def wants_to_save(self) -> bool:
        """Whether this host's clock, or a save that failed in the background, calls for one. The hosts vote on it."""
        minutes = self._store.policy.every_minutes
        return self._store.has_failed or (minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes)

    def is_due(self, step: int, finished_epoch: int | None, score: Score | None) -> bool:
        """Whether the policy asks for a save at this step. All hosts get the same answer."""
        steps, epochs = self._store.policy.every_steps, self._store.policy.every_epochs
        if (steps and step % steps == 0) or (epochs and finished_epoch and finished_epoch % epochs == 0):
            return True
        return score is not None and self._store.is_among_best(step, score)

    def save(
        self, state: TrainState, score: Score | None, progress: Any, *, provisional: bool = False, wait: bool = False
    ) -> None:
        """Starts a save. With `wait`, it returns once that is final."""
        for _ in range(_SAVE_ATTEMPTS):
            self.newest = self._base = self._store.save(state, score, progress, provisional=provisional)
            if not provisional:
                self._saved_at = time.monotonic()
            if not wait or self._store.wait():
                return
        raise OSError(f"Step {self.newest} couldn't be saved: something keeps deleting the files in {self.folder}.")

    def _write_config(self) -> None:
        (self.folder / CONFIG).write(strict_json(self._config, 2) + "\n", self._logbook.confirm)

    def _flush(self) -> None:
        if not (self.folder / CONFIG).exists():  # The run was moved or deleted while it trained.
            self._write_config()
        self._logbook.flush()
