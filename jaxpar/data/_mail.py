"""Messages between a loader process and its parent, and the worker's side of the exchange."""

import array
import contextlib
import faulthandler
import gc
import io
import mmap
import os
import pickle
import queue
import socket
import struct
import sys
import tempfile
import threading
import traceback
from typing import IO, Any

import cloudpickle
import numpy as np

from jaxpar._errors import InputError
from jaxpar._host import keep_freed_memory

BEGIN, TASK, END, SHOW, ANSWER = range(5)
_HEADER = struct.Struct("BQ")
_ALIGNMENT = 64  # At which a CPU device takes an array without copying it.


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A memory map is opened again, not copied."""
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


def write(value: Any) -> IO[bytes]:
    """A nameless file with the number of parts, their sizes, the pickle, and its arrays."""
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


def read(descriptor: int, *, shared: bool = False) -> Any:
    """Closes the descriptor. With `shared`, arrays stay in the file, and so are held once for all its readers."""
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


def send(connection: socket.socket, kind: int, job: int, letter: IO[bytes] | None) -> None:
    socket.send_fds(connection, [_HEADER.pack(kind, job)], [letter.fileno()] if letter else [])


def receive(connection: socket.socket) -> tuple[int, int, int] | None:
    """The kind, the job and the letter's descriptor; None once the other side has ended."""
    with contextlib.suppress(OSError):
        header, descriptors, _, _ = socket.recv_fds(connection, _HEADER.size, 1)
        if header:
            kind, job = _HEADER.unpack(header)
            return kind, job, descriptors[0] if descriptors else -1
    return None


def cannot_send(error: Exception) -> InputError:
    return InputError(
        f"The data can't be sent to loader processes: pickling it gave {type(error).__name__}: {error}. Let the data "
        "set open files, locks and connections on first use, or pass a number of threads as workers."
    )


def serve(descriptor: int) -> None:
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    faulthandler.enable()
    keep_freed_memory()
    gc.freeze()  # Otherwise collections keep walking through all that JAX has imported.
    inbox: queue.SimpleQueue[tuple[int, int, int]] = queue.SimpleQueue()
    jobs: dict[int, Any] = {}
    ended: set[int] = set()

    def listen() -> None:
        """In a thread, so that even a blocked worker shows its stack, and ends with its parent."""
        while message := receive(connection):
            if message[0] == SHOW:
                faulthandler.dump_traceback()
            elif message[0] == END:
                ended.add(message[1])
            inbox.put(message)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        kind, job, letter = inbox.get()
        if kind == BEGIN:
            try:
                jobs[job] = read(letter, shared=True)
            except Exception as error:
                jobs[job] = cannot_send(error)
        elif kind == END:
            del jobs[job]
        elif kind == TASK:
            with _answer(None if job in ended else jobs[job], letter) as answer, contextlib.suppress(OSError):
                sys.stdout.flush()
                send(connection, ANSWER, job, answer)


def _answer(fn: Any, task: int) -> IO[bytes]:
    """The result, the error and its traceback."""
    try:
        item = read(task)
        if isinstance(fn, Exception):
            raise fn
        return write((fn and fn(item), None, ""))
    except Exception as error:
        trace = traceback.format_exc()
        try:
            return write((None, pickle.loads(cloudpickle.dumps(error)), trace))
        except Exception:
            return write((None, RuntimeError(f"{type(error).__name__}: {error}"), trace))
