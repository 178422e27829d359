"""Loader processes.

Whatever passes between a worker and its parent is written into a file in memory that has no name, and only the
descriptor is sent. The system frees it with its last holder, so nothing is left behind, however either of them ends.
"""

import contextlib
import itertools
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from typing import Any

from jaxpar._activity import doing
from jaxpar._errors import InputError, check_count
from jaxpar.data import _mail

_log = logging.getLogger("jaxpar")

_AHEAD = 3  # Tasks for each worker.
_PATIENCE_SECONDS = 60
_MOST_WORKERS = 1024
# Ctrl-C and a scheduler's notice reach every process of a job, and the parent still needs batches in order to save.
_PROGRAM = """
import signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from jaxpar.data._mail import serve
serve(int(sys.argv[1]))
"""
_NO_ACCELERATOR = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class Processes:
    """`workers=Processes(n)` loads examples in `n` processes, for examples that are slow in Python itself.

    The workers start with the first batch, see no accelerator, and live until this object is closed or dropped. Each
    gets a copy of the data set through cloudpickle, so open files and connections on first use, not in `__init__`.

    Args:
        timeout: The seconds after which a worker that has given no batch is an error; None waits for ever.
    """

    def __init__(self, count: int, *, timeout: float | None = 600) -> None:
        check_count("The number of processes", count)
        if count > _MOST_WORKERS:
            raise InputError(f"Processes({count}) is more than the limit of {_MOST_WORKERS}. Try one for each core.")
        if timeout is not None and not timeout > 0:
            raise InputError(f"timeout must be a number of seconds above 0, or None, not {timeout!r}.")
        if os.name != "posix":
            raise InputError("Processes needs Linux or macOS. Pass a number of threads as workers.")
        self.count, self._timeout = int(count), timeout
        self._workers: list[_Worker] = []
        self._jobs = itertools.count()
        weakref.finalize(self, _end, self._workers, os.getpid())

    def __repr__(self) -> str:
        return f"Processes({self.count})"

    def __reduce__(self) -> Any:
        return Processes, (self.count,)

    def close(self) -> None:
        """Ends the workers. They start again if they are needed."""
        _end(self._workers, os.getpid())

    def _map(self, fn: Callable[[Any], Any], items: Iterable[Any]) -> Generator[Any, None, None]:
        """Yields `fn(item)` in order. Item `k` goes to worker `k % count`, and `str(item)` names it in errors."""
        job, pending = next(self._jobs), deque[tuple[_Worker, Any, Future[Any]]]()
        try:
            letter = _mail.write(fn)
        except Exception as error:
            raise _mail.cannot_send(error) from error
        with letter:
            if not self._workers or any(worker.has_ended for worker in self._workers):
                self.close()
                self._workers += [_Worker(number) for number in range(self.count)]
            workers = self._workers.copy()
            for worker in workers:
                worker.send(_mail.BEGIN, job, letter)
        tasks = zip(items, itertools.cycle(workers))
        try:
            while True:
                for item, worker in itertools.islice(tasks, _AHEAD * self.count - len(pending)):
                    pending.append((worker, item, worker.submit(job, item)))
                if not pending:
                    return
                yield self._result(*pending.popleft())
        finally:
            for worker in workers:
                worker.send(_mail.END, job)

    def _result(self, worker: "_Worker", item: Any, future: "Future[Any]") -> Any:
        started, limit = time.monotonic(), self._timeout or math.inf
        with contextlib.nullcontext() if future.done() else doing(f"waiting for {worker}", limited=True):
            while not wait([future], min(_PATIENCE_SECONDS, started + limit - time.monotonic())).done:
                waited = time.monotonic() - started
                blocked = f"The {worker} has given nothing for {waited:.0f} s, while reading {item}."
                worker.show_stack()
                if waited >= limit:
                    self.close()
                    raise InputError(f"{blocked} It is blocked; if it is only slow, raise Processes(timeout=...).")
                _log.warning("%s Is it blocked? Its stack is printed above.", blocked)
        if (answer := future.result()) is None:
            status = worker.status()
            self.close()
            raise InputError(f"The {worker} died {status} while reading {item}.{_hint(status)}")
        result, error, trace = answer
        if error is not None:
            error.add_note(f"In {worker}:\n{trace}")
            raise error
        return result


def _hint(status: str) -> str:
    return " The system may be out of memory." if "SIGKILL" in status else " Try workers=0 to see why."


def _end(workers: list["_Worker"], parent: int) -> None:
    while workers and os.getpid() == parent:
        workers.pop().end()


class _Worker:
    def __init__(self, number: int) -> None:
        self._number, self.has_ended = number, False
        self._socket, theirs = socket.socketpair()
        self._futures: deque[Future[Any]] = deque()
        self._lock = threading.RLock()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_ONE_THREAD | dict(os.environ) | _NO_ACCELERATOR,
            )
        threading.Thread(target=self._listen, name="jaxpar-mail", daemon=True).start()

    def __str__(self) -> str:
        return f"loader worker {self._number} (process {self._process.pid})"

    def send(self, kind: int, job: int, letter: Any = None) -> None:
        with contextlib.suppress(OSError):  # Its death is reported with the task that it leaves undone.
            _mail.send(self._socket, kind, job, letter)

    def submit(self, job: int, item: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        try:
            letter = _mail.write(item)
        except Exception as error:
            raise _mail.cannot_send(error) from error
        with letter, self._lock:
            if self.has_ended:
                future.set_result(None)
            else:
                self._futures.append(future)
                self.send(_mail.TASK, job, letter)
        return future

    def _listen(self) -> None:
        """Copies batches out while the main thread is busy with steps."""
        while message := _mail.receive(self._socket):
            future = self._futures.popleft()
            try:
                future.set_result(_mail.read(message[2]))
            except Exception as error:
                future.set_exception(error)
        with self._lock:
            self.has_ended = True
            while self._futures:
                self._futures.popleft().set_result(None)
            self._socket.close()

    def show_stack(self) -> None:
        self.send(_mail.SHOW, 0)
        time.sleep(0.1)

    def status(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = self._process.wait(5)
            return f"of {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
        return "or closed its connection"

    def end(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A read from a dead mount can't be interrupted.
            self._process.wait(5)
