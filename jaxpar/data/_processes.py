"""Loader processes, and the messages between them and their parent.

A value is written into a *letter*, a file in memory that has no name, and only its descriptor is sent. The system frees
it with its last holder, so nothing is left behind, however a process ends.
"""

import array
import contextlib
import faulthandler
import gc
import io
import itertools
import logging
import math
import mmap
import os
import pickle
import queue
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from typing import IO, Any

import cloudpickle
import numpy as np

from jaxpar._activity import doing
from jaxpar._errors import InputError, check_count
from jaxpar._host import keep_freed_memory

_log = logging.getLogger("jaxpar")

_BEGIN, _TASK, _END, _SHOW, _ANSWER = range(5)  # The kinds of messages. A job is one function, with many tasks.
_HEADER = struct.Struct("BQ")
_ALIGNMENT = 64  # A CPU device takes an array at such an address without copying it.
_AHEAD = 3  # How many tasks each worker is given in advance.
_PATIENCE_SECONDS = 60
_MOST_WORKERS = 1024
# Ctrl-C and a scheduler's notice reach every process of a job, and the parent still needs batches in order to save.
_PROGRAM = """
import signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from jaxpar.data._processes import serve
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
        with _users_letter(fn) as letter:
            if not self._workers or any(worker.has_ended for worker in self._workers):
                self.close()
                self._workers += [_Worker(number) for number in range(self.count)]
            workers = self._workers.copy()
            for worker in workers:
                worker.send(_BEGIN, job, letter)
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
                worker.send(_END, job)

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
            hint = "The system may be out of memory." if "SIGKILL" in status else "Try workers=0 to see why."
            raise InputError(f"The {worker} died {status} while reading {item}. {hint}")
        result, error, trace = answer
        if error is not None:
            error.add_note(f"In {worker}:\n{trace}")
            raise error
        return result


def _end(workers: list["_Worker"], parent: int) -> None:
    while workers and os.getpid() == parent:
        workers.pop().end()


class _Worker:
    """The parent's end of one process. Answers come in the order of the tasks."""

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
            _send(self._socket, kind, job, letter)

    def submit(self, job: int, item: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        with _users_letter(item) as letter, self._lock:
            if self.has_ended:
                future.set_result(None)
            else:
                self._futures.append(future)
                self.send(_TASK, job, letter)
        return future

    def _listen(self) -> None:
        """Copies batches out while the main thread is busy with steps."""
        while message := _receive(self._socket):
            future = self._futures.popleft()
            try:
                future.set_result(_read(message[2]))
            except Exception as error:
                future.set_exception(error)
        with self._lock:
            self.has_ended = True
            while self._futures:
                self._futures.popleft().set_result(None)
            self._socket.close()

    def show_stack(self) -> None:
        self.send(_SHOW, 0)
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


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Sends a memory map as its path, so that the receiver opens it again."""
        if isinstance(value, np.ndarray):
            base: Any = value
            while isinstance(base.base, np.ndarray):
                base = base.base
            if isinstance(base, np.memmap) and base.filename and base.mode != "c" and os.path.exists(base.filename):  # noqa: PTH110
                offset = base.offset + value.ctypes.data - base.ctypes.data
                return _mapped, (base.filename, value.shape, value.dtype, offset, value.strides)
        return super().reducer_override(value)


def _mapped(path: str, shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)


def _write(value: Any) -> IO[bytes]:
    """Returns a letter with the number of parts, their sizes, the pickle, and its arrays."""
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(stream, protocol=5, buffer_callback=buffers.append).dump(value)
    parts = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    letter: IO[bytes] = (
        os.fdopen(os.memfd_create("jaxpar"), "wb") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()  # noqa: SIM115
    )
    at = letter.write(array.array("q", [len(parts), *map(len, parts)]))
    for part in parts:
        at += letter.write(bytes(-at % _ALIGNMENT)) + letter.write(part)
    letter.flush()
    return letter


def _read(descriptor: int, *, shared: bool = False) -> Any:
    """Reads and closes a letter. With `shared`, arrays stay in it, and so are held once for all its readers."""
    try:
        size = os.fstat(descriptor).st_size
        if shared:
            content = memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY))
        else:
            spare = np.empty(size + _ALIGNMENT, np.uint8)
            content, done = spare[-spare.ctypes.data % _ALIGNMENT :][:size].data, 0
            while done < size:
                done += os.preadv(descriptor, [content[done:]], done)
    finally:
        os.close(descriptor)
    at, parts = 8 + 8 * content[:8].cast("q")[0], []
    for length in content[8:at].cast("q"):
        at += -at % _ALIGNMENT + length
        parts.append(content[at - length : at])
    return pickle.loads(parts[0], buffers=parts[1:])


def _send(connection: socket.socket, kind: int, job: int, letter: IO[bytes] | None) -> None:
    socket.send_fds(connection, [_HEADER.pack(kind, job)], [letter.fileno()] if letter else [])


def _receive(connection: socket.socket) -> tuple[int, int, int] | None:
    """Returns a message's kind, job and letter, or None once the other side has ended."""
    with contextlib.suppress(OSError):
        header, descriptors, _, _ = socket.recv_fds(connection, _HEADER.size, 1)
        if header:
            kind, job = _HEADER.unpack(header)
            return kind, job, descriptors[0] if descriptors else -1
    return None


def _users_letter(value: Any) -> IO[bytes]:
    try:
        return _write(value)
    except Exception as error:
        raise _cannot_send(error) from error


def _cannot_send(error: Exception) -> InputError:
    return InputError(
        f"The data can't be sent to loader processes: pickling it gave {type(error).__name__}: {error}. Let the data "
        "set open files, locks and connections on first use, or pass a number of threads as workers."
    )


def serve(descriptor: int) -> None:
    """Runs in a worker: answers the parent's tasks until the parent ends."""
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    faulthandler.enable()
    keep_freed_memory()
    gc.freeze()  # Otherwise collections keep walking through all that JAX has imported.
    inbox: queue.SimpleQueue[tuple[int, int, int]] = queue.SimpleQueue()
    jobs: dict[int, Any] = {}
    ended: set[int] = set()

    def listen() -> None:
        """Runs in a thread, so that even a blocked worker shows its stack, and ends with its parent."""
        while message := _receive(connection):
            if message[0] == _SHOW:
                faulthandler.dump_traceback()
            elif message[0] == _END:
                ended.add(message[1])
            inbox.put(message)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        kind, job, letter = inbox.get()
        if kind == _BEGIN:
            try:
                jobs[job] = _read(letter, shared=True)
            except Exception as error:
                jobs[job] = _cannot_send(error)
        elif kind == _END:
            del jobs[job]
        elif kind == _TASK:
            with _answer(None if job in ended else jobs[job], letter) as answer, contextlib.suppress(OSError):
                sys.stdout.flush()
                _send(connection, _ANSWER, job, answer)


def _answer(fn: Any, task: int) -> IO[bytes]:
    """Does a task, and returns a letter with its result, or with its error and the traceback."""
    try:
        item = _read(task)
        if isinstance(fn, Exception):
            raise fn
        return _write((fn and fn(item), None, ""))
    except Exception as error:
        trace = traceback.format_exc()
        try:
            return _write((None, pickle.loads(cloudpickle.dumps(error)), trace))
        except Exception:
            return _write((None, RuntimeError(f"{type(error).__name__}: {error}"), trace))
