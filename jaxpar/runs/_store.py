"""Saves and restores a train state. All hosts call every method; rank 0 alone decides and touches the catalog.

A save ends in the background and through the folder alone, whatever the loop is doing: each host writes its share and
a receipt, and rank 0 collects the receipts into the manifest. Every save has a token in the names of its files, so a
job that was only frozen can't write over its successor's arrays.
"""

import concurrent.futures
import contextlib
import functools
import io
import json
import logging
import math
import re
import threading
import time
import uuid
import weakref
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpar import cluster
from jaxpar._activity import doing, waiting_for
from jaxpar._errors import InputError
from jaxpar._host import release_freed_memory
from jaxpar.cluster import on_first_rank
from jaxpar.runs import _arrays
from jaxpar.runs._catalog import (
    MANIFEST,
    PARTIAL,
    SHARED,
    Catalog,
    Checkpoints,
    Manifest,
    Score,
    completed,
    folder_of,
    ranked,
    worth_keeping,
)
from jaxpar.runs._loading import WEIGHTS, resuming, stored_arrays
from jaxpar.steps import TrainState
from jaxpar.storage import Location, digest, for_each

_LEAST_SHARED = 1 << 16  # The bytes from which a frozen weight is stored once for all checkpoints.
_GRACE_SECONDS, _LONGEST_PAUSE_SECONDS = 30.0, 0.5
_MOST_FAILURES = 5  # After this many saves in a row have lost their files, the run ends rather than go on unsaved.
_GONE = "its files were moved or deleted while it was written"
_log = logging.getLogger("jaxpar")


@dataclass
class _Save:
    """One save on its way.

    Attributes:
        shares: This host's arrays, by the folder that they go to.
        attachments: The large arrays of the loop's progress, by file.
        content: All that the manifest says, apart from the files' checksums.
        deadline: When rank 0 stops waiting for receipts. It is set once all hosts have written theirs.
    """

    step: int
    token: str
    score: Score | None
    shares: dict[str, dict[str, np.ndarray]]
    attachments: dict[str, np.ndarray]
    content: Manifest
    deadline: float = math.inf


class Store:
    """Writes and reads the checkpoints of one run.

    Args:
        constants: The hyperparameters that the program's optimizer started with.
        flush: Runs on rank 0 before a checkpoint becomes final, to store whatever must not be older than that.
    """

    def __init__(self, run: Location, constants: Mapping[str, Any], flush: Callable[[], None] = lambda: None) -> None:
        self.catalog, self.policy = Catalog(run), completed(Checkpoints(), {})
        self._constants, self._flush = dict(constants), flush
        self._thread = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="jaxpar-save")
        self._running: list[tuple[_Save, concurrent.futures.Future[None], concurrent.futures.Future[None]]] = []
        self._given_up = threading.Event()
        self._scores: dict[int, Score | None] = {}
        self._own_steps: set[int] = set()
        self._failures_in_a_row = 0
        self._files: dict[str, int] = {}  # On rank 0, the checksums of the files that the next checkpoint may name too.
        self._forget()

    def _remember(self, step: int | None, content: Manifest, arrays: Mapping[str, Any]) -> None:
        """Notes the checkpoint last saved or restored, whose arrays the next one needn't write again."""
        self._step, self._described, self._cuts = step, content["arrays"], content["cuts"]
        self._stored = {name: weakref.ref(array) for name, array in arrays.items() if isinstance(array, jax.Array)}

    def _forget(self) -> None:
        self._remember(None, {"arrays": {}, "cuts": {}}, {})

    def newest_step(self) -> int | None:
        self.wait()
        with doing("listing the checkpoints", patient=True):
            return max(on_first_rank(self.catalog.steps), default=None)

    def find(
        self, which: str | int, like: TrainState, but: int | None
    ) -> tuple[int, Callable[[], TrainState], dict[str, Any]]:
        """Returns a checkpoint's step, a function that reads its state, and the loop's progress.

        The checkpoint must fit `like`. The step `but` doesn't count as the latest.
        """
        self.wait()
        self.catalog.forget()
        with doing("checking a checkpoint", patient=True):
            manifest = self.catalog.choose(which, together=True, but=but, falls_back=which == "latest")
        loading = resuming(self.catalog.run, _arrays.Reader(self.catalog, manifest), like, self._constants)

        def read() -> TrainState:
            state = loading()
            as_stored = {name: x for name, x in stored_arrays(state).items() if loading.sources.get(name) == name}
            self._remember(manifest["step"], manifest, as_stored)
            self._files = manifest["files"]
            return state

        return manifest["step"], read, loading.reader.progress()

    def clear_after(self, step: int) -> None:
        """Makes room to go on from `step`. Later checkpoints, damaged or left by a rewind, are moved, not deleted."""
        self.wait()

        def clear() -> None:
            self.catalog.delete_drafts()
            for later in (other for other in self.catalog.steps() if other > step):
                place = self.catalog.set_aside(later)
                _log.warning("Training goes on from step %d, so the checkpoint of %d is now %s.", step, later, place)

        with doing("tidying the checkpoints", patient=True):
            on_first_rank(clear)
            self._scores = self._stored_scores()
        self._own_steps = set(self._scores)
        if self._step not in self._scores:
            self._forget()

    def _stored_scores(self) -> dict[int, Score | None]:
        plain = on_first_rank(lambda: [(step, x and vars(x)) for step, x in self.catalog.scores().items()])
        return {step: Score(**score) if score else None for step, score in plain}

    def is_among_best(self, step: int, score: Score) -> bool:
        return step in ranked(self._scores | {step: score})[: self.policy.keep_best]

    def save(
        self, state: TrainState, score: Score | None, progress: Mapping[str, Any], *, provisional: bool = False
    ) -> int:
        """Returns the step as soon as the state may be donated. The rest happens in the background.

        A second save of one step writes only the arrays that have changed.
        """
        step, arrays = int(np.asarray(state.step)), stored_arrays(state)
        if step != self._step or any(cluster.gather(self.has_failed)):  # Waiting takes all hosts.
            self.wait()
        if (last := self._step) is not None and not self._running:
            with doing("looking for the last checkpoint", patient=True):
                if not on_first_rank((self.catalog.at(last) / MANIFEST).exists):
                    self._start_over()
        token, same = self._unchanged(arrays if step == self._step else {})
        was_scored = score is None and (score := self._scores.get(step)) is not None
        if was_scored and any(WEIGHTS + name not in same for name in state.weights):
            self.wait()
            place, score, same = on_first_rank(lambda: str(self.catalog.set_aside(step))), None, set()
            _log.warning("The weights have changed since step %d was scored, so that one is now %s.", step, place)
        if step == self._step:
            with doing("copying a linked checkpoint", patient=True):
                on_first_rank(lambda: self.catalog.replace_link(step))
        described, fresh = self._assign(arrays, same, {WEIGHTS + name for name in state.frozen}, token)
        with waiting_for(f"the start of the save of step {step}", slow=True):
            shares = {folder: share for folder, each in fresh.items() if (share := _arrays.copy_to_host(each))}
        cuts = {info["cut"]: self._cuts[info["cut"]] for info in described.values() if "cut" in info}
        plain, large = _arrays.split_progress(progress, f"progress-{token}") if cluster.rank() == 0 else ({}, {})
        content: Manifest = {"arrays": described, "cuts": cuts, "hyperparameters": self._constants}
        save = _Save(step, token, score, shares, large, content | {"provisional": provisional, "progress": plain})
        if not self._running:
            self._given_up.clear()
        written, committed = (self._thread.submit(self._attempt, work, save) for work in (self._write, self._commit))
        self._running.append((save, written, committed))
        self._remember(step, content, arrays)
        self._own_steps.add(step)
        if not provisional:
            self._scores[step] = score
            self._scores = {other: self._scores[other] for other in worth_keeping(self._scores, self.policy)}
        return step

    def _unchanged(self, arrays: Mapping[str, Any]) -> tuple[str, set[str]]:
        """Agrees on a new token, and on the arrays that are still the very objects that were last saved or read."""
        same = {name for name, stored in self._stored.items() if name in arrays and stored() is arrays[name]}
        same = {name for name in same if str(arrays[name].dtype) == self._described[name]["dtype"]}
        wishes = cluster.gather((uuid.uuid4().hex[:12], digest(repr(sorted(same)))))
        return wishes[0][0], same if len({each for _, each in wishes}) == 1 else set()

    def _assign(
        self, arrays: Mapping[str, Any], same: set[str], frozen: set[str], token: str
    ) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """Returns the manifest's entry for each array, and by folder the arrays that no earlier save holds."""
        described = _arrays.describe(arrays)
        fresh: dict[str, dict[str, Any]] = {}
        for name, array in arrays.items():
            info, earlier = described[name], self._described.get(name, {})
            if name in frozen and name not in same and _arrays.can_digest(array) and array.nbytes >= _LEAST_SHARED:
                with waiting_for("the digest of a frozen weight"):
                    info["digest"] = _arrays.device_digest(array)
            if name in same or ("digest" in info and info.items() <= earlier.items()):
                described[name] = earlier
                continue
            info["folder"] = SHARED + token if "digest" in info else f"arrays-{token}"
            fresh.setdefault(info["folder"], {})[name] = array
            if cut := _arrays.cut_of(array):
                info["cut"] = digest(repr(cut), 8)
                self._cuts = self._cuts | {info["cut"]: cut}
        return described, fresh

    def _receipt(self, save: _Save, state: str = "done") -> Location:
        return self.catalog.at(save.step) / f"{save.token}-{state}-{cluster.rank()}{PARTIAL}"

    def _attempt(self, work: Callable[[_Save], None], save: _Save) -> None:
        """Runs a part of a save. A later save may name this one's arrays, so all give up with the first that fails."""
        if self._given_up.is_set():
            raise OSError("an earlier part of the save failed")
        try:
            work(save)
        except BaseException:
            self._given_up.set()
            raise

    def _write(self, save: _Save) -> None:
        self.catalog.confirm()
        (begun := self._receipt(save, "begun")).mark()
        files: dict[str, int] = {}
        try:
            while save.shares:
                name, share = save.shares.popitem()
                name = f"{name}/{_arrays.host_folder(jax.process_index())}"
                with self.catalog.file(save.step, name).filling() as path:
                    files |= {f"{name}/{file}": crc for file, crc in _arrays.write(path, share).items()}
                del share
        except Exception as error:
            if begun.is_remote or begun.exists():
                raise
            raise FileNotFoundError(_GONE) from error
        while save.attachments:
            name, array = save.attachments.popitem()
            np.save(buffer := io.BytesIO(), array)
            self.catalog.file(save.step, name).write(content := buffer.getvalue())
            files[name] = zlib.crc32(content)
        self._receipt(save).write(json.dumps(files))
        release_freed_memory()

    def _commit(self, save: _Save) -> None:
        if cluster.rank():
            return
        folder, pause = self.catalog.at(save.step), 0.005
        while len(receipts := folder.names(f"{save.token}-done-")) < cluster.world_size():
            if self._given_up.wait(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS)):
                raise OSError("another host didn't write its share")
            if pause == _LONGEST_PAUSE_SECONDS:
                self.catalog.confirm()  # A job that has taken the folder over deletes the receipts.
                if not self._receipt(save).exists() or time.monotonic() > save.deadline:
                    raise FileNotFoundError(_GONE)
        named = {info["folder"] for info in save.content["arrays"].values()}
        files = {name: crc for name, crc in self._files.items() if folder_of(name) in named}
        for receipt in for_each(lambda name: json.loads((folder / name).read()), receipts):
            files |= receipt
        self._flush()
        self.catalog.commit(save.step, save.score, {**save.content, "files": files}, self.policy)
        self._files = files
        for_each(lambda name: (folder / name).delete(), folder.names(f"{save.token}-"))

    @property
    def has_failed(self) -> bool:
        """Whether a save has failed on this host. It never waits."""
        return bool(self._running) and self._given_up.is_set()

    def wait(self) -> bool:
        """Returns True once every save is final, or False if one lost its files, so that another should be made.

        Any other failure is raised on all hosts.
        """
        running, self._running = self._running, []
        for save, written, committed in running:
            with doing("writing a checkpoint", slow=True, patient=self.catalog.run.is_remote):
                cause = _cause_of_failure(written)
                save.deadline = time.monotonic() + _GRACE_SECONDS
                if not (cause := cause or _cause_of_failure(committed)):
                    self._failures_in_a_row = 0
                    continue
                self._given_up.set()
                concurrent.futures.wait([future for each in running for future in each[1:]])
            self._forget()
            cluster.barrier()
            try:
                on_first_rank(functools.partial(self._tidy, save, is_gone=cause == _GONE))
            except (OSError, InputError) as error:
                cause = str(error) if cause == _GONE else cause
            self._failures_in_a_row += 1
            if cause != _GONE or self._failures_in_a_row > _MOST_FAILURES:
                raise OSError(
                    f"The checkpoint of step {save.step} couldn't be saved in {self.catalog.folder}: "
                    f"{cause.rstrip('.')}. The earlier checkpoints are whole, and the same command goes on from them."
                )
            self._start_over()
            return False
        return True

    def _tidy(self, failed: _Save, *, is_gone: bool) -> None:
        self.catalog.confirm()
        if is_gone:  # What was written after its receipts had gone is a draft too.
            self._receipt(failed, "begun").mark()
        self.catalog.delete_drafts()

    def _start_over(self) -> None:
        """Stops relying on earlier saves, after their files have vanished."""
        self._forget()
        self.catalog.forget()
        self._scores = self._stored_scores()
        if not self._scores.keys() <= self._own_steps:
            raise InputError(
                f"Another run has taken the place of {self.catalog.run}. This one stops, and leaves it be."
            )
        _log.warning(
            "Files of the run in %s were moved or deleted while it trained. It is saved there again, whole.",
            self.catalog.run,
        )

    def wind_up(self) -> None:
        """Gives the saves time to become final after an error. Any host may call it alone."""
        running, self._running = self._running, []
        with doing("finishing a checkpoint after an error", patient=True), contextlib.suppress(OSError, InputError):
            for save, written, committed in running:
                if written.exception():
                    break
                deadline = time.monotonic() + _GRACE_SECONDS
                concurrent.futures.wait([committed], None if cluster.world_size() == 1 else _GRACE_SECONDS)
                while cluster.rank() and self._receipt(save).exists() and time.monotonic() < deadline:
                    time.sleep(0.1)
        self._given_up.set()
        self._forget()


def _cause_of_failure(work: concurrent.futures.Future[None]) -> str | None:
    """Waits for a part of a save, and returns in one line why it failed on the first host where it did."""
    cause = ""
    if error := work.exception():
        _log.debug("A save failed.", exc_info=error)
        cause = " ".join(str(error).split())[:400] or repr(error)
        # A folder that is deleted while it is being made gives FileExistsError, as does a broken link in its place.
        has_vanished = isinstance(error, FileExistsError) and not Path(error.filename).is_symlink()
        # TensorStore passes the system's error on only as text.
        if has_vanished or isinstance(error, FileNotFoundError) or "No such file or directory" in str(error):
            cause = _GONE
        if full := re.search("No space left on device|Disk quota exceeded|File too large", str(error)):
            cause = f"the disk is full ({full[0]}). Free some space"
    return next(filter(None, cluster.gather(cause)), None)
