"""One start of the job, as a launcher would make it, but forked from a process that has done the imports."""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import socket
import threading
import time

from tests.soak import program
from tests.soak.faults import EVENT

TIMEOUT_SECONDS, HANG_SECONDS = 10, 150
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([program.__name__])
_FORKING = threading.Lock()  # Starting one process polls all the others, and a status can be read only once.
_PORTS = itertools.cycle(range(20000, 30000))  # Below those that outgoing connections take.


def free_port():
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", next(_PORTS))) as spare:
            return spare.getsockname()[1]


class Failure(Exception):
    pass


class Start:
    def __init__(self, out, processes, devices, strategy, fault, file_faults=()):
        self.disturbances = []
        self.fault, self.events, self._lines, self.ranks, self._readers = fault, {}, [], [], []
        self.title = f"{processes}x{devices} {strategy} into {out}, with {fault}"
        arguments = out, strategy, fault, file_faults
        job = {"WORLD_SIZE": processes, "CPU_DEVICES": devices, "COORDINATOR": f"127.0.0.1:{free_port()}"}
        job |= {"TIMEOUT": TIMEOUT_SECONDS, "START_TIMEOUT": 60, "TOKEN": os.urandom(8).hex()}
        for rank in range(processes):
            ours, theirs = _FORKS.Pipe(duplex=False)  # No file, since the disk may be full.
            environment = {f"JAXPAR_{name}": str(value) for name, value in (job | {"RANK": rank}).items()}
            self.ranks.append(_FORKS.Process(target=program.rank, args=(theirs, environment, *arguments)))
            with _FORKING, theirs:
                self.ranks[-1].start()
            self._readers.append(threading.Thread(target=self._read, args=(rank, ours), daemon=True))
            self._readers[-1].start()

    def _read(self, rank, pipe):
        with pipe, open(pipe.fileno(), errors="replace", closefd=False) as lines:
            for line in filter(str.strip, lines):
                if line.startswith(EVENT):
                    self.events |= (event := json.loads(line.removeprefix(EVENT)))
                    self.disturbances += [event["files"]] if "files" in event else []
                self._lines.append(f"[rank {rank}] {line[:400].rstrip()}")

    def __str__(self):
        return "\n".join([f"== {self.title}: exits {self.statuses}", *self._lines])

    @property
    def statuses(self):
        with _FORKING:
            return [process.exitcode for process in self.ranks]

    @property
    def is_over(self):
        return None not in self.statuses and not any(reader.is_alive() for reader in self._readers)

    @property
    def is_left_frozen(self):
        is_frozen = "struck" in self.events and self.fault.kind == "freeze"
        return is_frozen and all(x is not None for rank, x in enumerate(self.statuses) if rank != self.fault.rank)

    def signal(self, number):
        for process, status in zip(self.ranks, self.statuses, strict=True):
            with contextlib.suppress(ProcessLookupError):
                if status is None:
                    os.kill(process.pid, number)

    def wait(self, condition=lambda: False):
        deadline = time.monotonic() + HANG_SECONDS
        while not (self.is_over or condition()):
            if time.monotonic() > deadline:
                self.signal(signal.SIGUSR1)  # Prints each thread's stack.
                time.sleep(2)
                raise Failure("A start hangs.")
            time.sleep(0.02)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()
