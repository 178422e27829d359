"""A fault is planted in its victim, which knows when the moment has come."""

import contextlib
import functools
import json
import os
import resource
import signal
import sys
import threading
from dataclasses import dataclass

import jax

from jaxpar import _activity
from jaxpar.report import _logbook
from jaxpar.storage._bucket import Bucket

KINDS = {"kill": signal.SIGKILL, "sigterm": signal.SIGTERM, "freeze": signal.SIGSTOP, "full disk": None}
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
    free_bytes: int

    @classmethod
    def draw(cls, rng, processes):
        moment = rng.choice([*MOMENTS, "save"])
        first, others = MOMENTS[moment]
        rank = rng.choice([0, rng.randrange(processes)]) if others else 0
        chance, delay = rng.randrange(others if rank else first), rng.choice([0, rng.uniform(0, 0.005)])
        return cls(rng.choice(list(KINDS)), moment, rank, chance, delay, rng.choice([0, rng.randrange(3000)]))


class Trap:
    def __init__(self, fault, out):
        self._fault, self._chances, self.step = fault, 0, None
        self.has_struck = False
        if fault is None:
            return
        if fault.moment == "report":
            _logbook._PAGE_SECONDS = 0  # The page is then written after each save, not every five minutes.
        sys.addaudithook(
            lambda event, given: event in _DISK_EVENTS and str(given[0]).startswith(out) and self._touch(str(given[0]))
        )
        for name in ("read", "write", "create", "_write_if", "delete", "keys"):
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
        if self._fault and moment == self._fault.moment:
            self._chances += 1
            if self._chances == self._fault.chance + 1:
                threading.Timer(self._fault.delay, self._strike).start() if self._fault.delay else self._strike()

    def _strike(self):
        self.has_struck = True
        with contextlib.suppress(OSError):
            tell("struck", step=self.step)
        if number := KINDS[self._fault.kind]:
            os.kill(os.getpid(), number)
        else:  # Past this limit, writes are cut short and fail as on a full disk. The shared cache is spared.
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e9)
            resource.setrlimit(resource.RLIMIT_FSIZE, (self._fault.free_bytes, resource.RLIM_INFINITY))
