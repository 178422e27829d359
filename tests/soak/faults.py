"""Faults that strike while a job runs. Each is planted in its victim, which knows when the moment has come."""

import contextlib
import functools
import json
import os
import resource
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import jax

from jaxpar import _activity
from jaxpar.report import _logbook
from jaxpar.storage import Location
from jaxpar.storage._stores import Bucket

KINDS = {"kill": signal.SIGKILL, "sigterm": signal.SIGTERM, "freeze": signal.SIGSTOP, "full disk": None}
# What a user or a clean-up script does to the run's files. Rank 0 does it for them, and the job has to go on.
SIDE_FILES = ["tensorboard", "logs", "report.html", "config.json"]
FILE_KINDS = ["delete a side file"] * 3 + ["delete checkpoints", "delete frozen weights", "move away"]
SAVE_EVERY, STEPS = 3, 46
UNSAVED = 2 * SAVE_EVERY + 1  # One save may be on its way, and the next about to start. Rank 0 may be a step behind.
# How many chances at each moment may be passed over, on rank 0 and on the others.
MOMENTS = {"start": (120, 10), "training": (5, 5), "save": (60, 8), "validation": (8, 4), "report": (12, None)}
EVENT = "@soak "
_DISK_EVENTS = {"open", "os.listdir", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate", "shutil.rmtree"}


def tell(event, **facts):
    os.write(1, f"\n{EVENT}{json.dumps({event: facts})}\n".encode())


@dataclass(frozen=True)
class Fault:
    """It strikes `delay` seconds after the `chance`th request to the store, step or example of its moment."""

    kind: str
    moment: str
    rank: int
    chance: int
    delay: float
    free_bytes: int = 0
    side_file: str = ""

    @property
    def is_destructive(self):
        """Whether the run can't be resumed until its next save has made up for this fault of its files."""
        return self.kind != "delete a side file" or self.side_file == "config.json"

    @classmethod
    def draw(cls, rng, processes):
        moment = rng.choice([*MOMENTS, "save"])
        first, others = MOMENTS[moment]
        rank = rng.choice([0, rng.randrange(processes)]) if others else 0
        chance, delay = rng.randrange(others if rank else first), rng.choice([0, rng.uniform(0, 0.005)])
        return cls(rng.choice(list(KINDS)), moment, rank, chance, delay, rng.choice([0, rng.randrange(3000)]))

    @classmethod
    def draw_for_files(cls, rng, is_on_disk):
        kind = rng.choice([each for each in FILE_KINDS if is_on_disk or each != "move away"])
        moment = rng.choice(["training", "save", "save", "validation"])
        chance, delay = rng.randrange(MOMENTS[moment][0]), rng.choice([0, rng.uniform(0, 0.005)])
        return cls(kind, moment, 0, chance, delay, side_file=rng.choice(SIDE_FILES))


class Trap:
    """Holds one process's faults. `fault` ends the job, and `file_faults` come before it."""

    def __init__(self, fault, file_faults, out):
        self._out, self._waiting = out, {each: 0 for each in (*file_faults, fault) if each}
        self.step, self.has_struck = None, False
        self._quiet_until, self._striking = -1, threading.Lock()
        if not self._waiting:
            return
        if fault and fault.moment == "report":
            _logbook._PAGE_SECONDS = 0  # The page is then written after each save, not every five minutes.
        sys.addaudithook(
            lambda event, given: event in _DISK_EVENTS and str(given[0]).startswith(out) and self._touch(str(given[0]))
        )
        for name in ("stat", "read", "entries", "write", "copy", "delete"):
            setattr(Bucket, name, self._watching(getattr(Bucket, name)))

    def _watching(self, request):
        @functools.wraps(request)
        def watched(bucket, key, *rest, **options):
            self._touch(key)
            return request(bucket, key, *rest, **options)

        return watched

    def _touch(self, path):
        if self.step is None:
            self.reach("start")
        elif threading.current_thread() is threading.main_thread():
            if _activity.current()["what"] == "writing the report":
                self.reach("report")
        elif "/checkpoints" in path:
            self.reach("save")

    def reach(self, moment):
        # A job whose checkpoints were taken away is left alone until it has had time to make new ones.
        if self._striking.locked() or (self.step or 0) <= self._quiet_until:
            return
        for fault in [each for each in list(self._waiting) if each.moment == moment]:
            self._waiting[fault] += 1
            if self._waiting[fault] == fault.chance + 1:
                threading.Timer(fault.delay, self._strike, [fault]).start() if fault.delay else self._strike(fault)

    def _strike(self, fault):
        with self._striking:
            if self.has_struck:
                return
            if (self.step or 0) <= self._quiet_until:
                self._waiting[fault] = 0
            elif fault.kind in KINDS:
                self._end_job(fault)
            elif self.step and self.step < STEPS - UNSAVED:  # Nothing can bring back what is deleted at the very end.
                self._disturb_files(fault)

    def _end_job(self, fault):
        self.has_struck = True
        with contextlib.suppress(OSError):
            tell("struck", step=self.step)
        if number := KINDS[fault.kind]:
            os.kill(os.getpid(), number)
        else:  # Past this limit, writes are cut short and fail as on a full disk. The shared cache is spared.
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e9)
            resource.setrlimit(resource.RLIMIT_FSIZE, (fault.free_bytes, resource.RLIM_INFINITY))

    def _disturb_files(self, fault):
        name = {"delete checkpoints": "checkpoints", "delete frozen weights": "checkpoints/frozen", "move away": ""}
        target, moved = Location.of(self._out) / name.get(fault.kind, fault.side_file), None  # A link, not its target.
        if not target.exists():
            return
        if fault.kind == "move away":
            Path(self._out).resolve().rename(moved := f"{self._out}-moved-{os.urandom(4).hex()}")
        else:
            target.delete()
        if fault.is_destructive:
            self._quiet_until = self.step + UNSAVED
        tell("files", kind=fault.kind, moment=fault.moment, step=self.step, moved=moved)
