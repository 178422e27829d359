"""Saves on their way. Each host writes its share and a receipt; rank 0 collects the receipts into the manifest.

All that happens in the background, through the folder alone, so a checkpoint becomes final whatever the loop is doing.
Every save writes into folders of its own, so a run that was only frozen can't write over its successor's arrays.
"""

import concurrent.futures
import contextlib
import functools
import io
import json
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxpar import cluster
from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar._host import release_freed_memory
from jaxpar.cluster import on_first_rank
from jaxpar.runs import _arrays
from jaxpar.runs._catalog import PARTIAL, Catalog
from jaxpar.runs._manifest import folder_of
from jaxpar.runs._policy import Checkpoints, Score
from jaxpar.storage import InBucket, Location, for_each

_GRACE_SECONDS, _LONGEST_PAUSE_SECONDS = 30.0, 0.5


@dataclass
class Save:
    """
    Attributes:
        token: Tells this save's files from those of any other.
        shares: This host's arrays, by the folder that they go to.
        attachments: Arrays of the progress, by file.
        content: The manifest's, without the files.
        flush: Writes what else must be stored before the checkpoint is final.
        confirm: Raises if the folder is no longer this run's.
    """

    step: int
    token: str
    score: Score | None
    shares: dict[str, dict[str, np.ndarray]]
    attachments: dict[str, np.ndarray]
    content: dict[str, Any]
    flush: Callable[[], None]
    confirm: Callable[[], None]


class Writer:
    """
    Attributes:
        files: On rank 0, the checksums of the checkpoint that the next one may take folders from.
    """

    def __init__(self, catalog: Catalog, policy: Checkpoints) -> None:
        self._catalog, self._policy = catalog, policy
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="jaxpar-save")
        self._running: list[tuple[Save, Future[None], Future[None]]] = []
        self._given_up = threading.Event()
        self.files: dict[str, int] = {}

    def start(self, save: Save) -> None:
        if not self._running:
            self._given_up.clear()
        self._running.append((save, self._thread.submit(self._write, save), self._thread.submit(self._commit, save)))

    @property
    def has_failed(self) -> bool:
        """Never waits. `wait` then says why."""
        return bool(self._running) and self._given_up.is_set()

    def wait(self) -> None:
        """On all hosts: returns once every save is final, or raises on all of them."""
        running, self._running = self._running, []
        for save, written, committed in running:
            with doing("writing a checkpoint", slow=True, patient=isinstance(self._catalog.run, InBucket)):
                cause = self._cause_of_failure(written) or self._cause_of_failure(committed)
            if cause:
                self._given_up.set()
                concurrent.futures.wait([future for each in running for future in each[1:]])
                cluster.barrier()
                with contextlib.suppress(OSError, InputError):
                    on_first_rank(functools.partial(self._delete_drafts, save))
                raise OSError(
                    f"The checkpoint of step {save.step} couldn't be saved in {self._catalog.folder}: {cause}\n"
                    "The earlier checkpoints are whole. If the disk is full, free some space and run the same command "
                    "again."
                ) from written.exception() or committed.exception()

    def _delete_drafts(self, save: Save) -> None:
        save.confirm()
        self._catalog.delete_drafts()

    def _cause_of_failure(self, work: Future[None]) -> str | None:
        error = work.exception()
        return next(filter(None, cluster.gather((str(error)[:400] or repr(error)) if error else "")), None)

    def wind_up(self) -> None:
        """After an error, on any host alone: gives the saves time to become final, though others may never finish."""
        running, self._running = self._running, []
        with doing("finishing a checkpoint after an error", patient=True), contextlib.suppress(OSError, InputError):
            for save, written, committed in running:
                if written.exception():
                    break
                deadline = time.monotonic() + _GRACE_SECONDS
                is_alone = cluster.world_size() == 1
                concurrent.futures.wait([committed], None if is_alone else _GRACE_SECONDS)
                while cluster.rank() and self._receipt(save).exists() and time.monotonic() < deadline:
                    time.sleep(0.1)
        self._given_up.set()

    def _receipt(self, save: Save, state: str = "done") -> Location:
        return self._catalog.at(save.step) / f"{save.token}-{state}-{cluster.rank()}{PARTIAL}"

    def _write(self, save: Save) -> None:
        with self._giving_up_on_failure():
            self._receipt(save, "begun").mark()
            files: dict[str, int] = {}
            while save.shares:
                name, share = save.shares.popitem()
                name = f"{name}/{_arrays.host_folder(jax.process_index())}"
                with self._catalog.file(save.step, name).filling() as path:
                    files |= {f"{name}/{file}": crc for file, crc in _arrays.write(path, share).items()}
                del share
            while save.attachments:
                name, array = save.attachments.popitem()
                np.save(buffer := io.BytesIO(), array)
                self._catalog.file(save.step, name).write(content := buffer.getvalue())
                files[name] = zlib.crc32(content)
            self._receipt(save).write(json.dumps(files))
        release_freed_memory()

    def _commit(self, save: Save) -> None:
        if cluster.rank():
            return
        with self._giving_up_on_failure():
            folder, pause = self._catalog.at(save.step), 0.005
            while len(receipts := folder.names(f"{save.token}-done-")) < cluster.world_size():
                if self._given_up.wait(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS)):
                    raise OSError("another host didn't write its share")
                if pause == _LONGEST_PAUSE_SECONDS:
                    save.confirm()  # A run that has taken the folder over deletes the receipts.
                    if not self._receipt(save).exists():
                        raise OSError("another process has deleted its files")
            named = {info["folder"] for info in save.content["arrays"].values()}
            files = {name: crc for name, crc in self.files.items() if folder_of(name) in named}
            for receipt in for_each(lambda name: json.loads((folder / name).read()), receipts):
                files |= receipt
            save.flush()
            save.confirm()
            self._catalog.commit(save.step, save.score, {**save.content, "files": files}, self._policy)
            self.files = files
            for_each(lambda name: (folder / name).delete(), folder.names(f"{save.token}-"))

    @contextlib.contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        """A later save may name the arrays of this one, so it must not go on alone."""
        if self._given_up.is_set():
            raise OSError("an earlier part of the save failed")
        try:
            yield
        except BaseException:
            self._given_up.set()
            raise
