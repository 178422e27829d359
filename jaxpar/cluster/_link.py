"""A rank's connection to the hub, and the values that cross it. Its threads run even if the main thread is stuck."""

import contextlib
import dataclasses
import gc
import logging
import os
import queue
import sys
import sysconfig
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import Any, NoReturn

import msgpack

from jaxpar import _activity
from jaxpar._errors import InputError
from jaxpar.cluster._environment import Address
from jaxpar.cluster._stalls import HEARTBEAT_SECONDS, Timeouts, died, frozen, lost
from jaxpar.cluster._wire import connect, frame, is_unanswered, read

_log = logging.getLogger("jaxpar")
_LIBRARIES = (str(Path(__file__).parent.parent), *(sysconfig.get_path(name) for name in ("stdlib", "purelib")), "<")
_COMPUTING_CORES = 0.1  # Heartbeats and a progress bar take far less.
_TUPLE, _SET, _PATH, _ARRAY, _SCALAR, _BIG_INTEGER = range(6)
_KINDS: dict[int, Callable[..., Any]] = {
    _TUPLE: lambda *items: items,
    _SET: lambda *items: set(items),
    _PATH: Path,
    _BIG_INTEGER: lambda digits: int(digits, 16),
}


class Link:
    """Sends this rank's offers and heartbeats to the hub, and ends the process when the hub says so or is lost."""

    def __init__(self, hub: Address, rank: int, size: int, token: bytes, timeouts: Timeouts) -> None:
        self.rank, self.size, self._timeouts = rank, size, timeouts
        self._socket = connect(hub, token, timeouts.start)
        self._sending = threading.Lock()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._hub_activity = "joining"
        self._silence = 0.0
        self._over = False

    def join(self, about: dict[str, Any]) -> list[dict[str, Any]]:
        """Waits for all ranks, and returns what each said about itself, with its address."""
        self._send({"type": "hello", "rank": self.rank, "size": self.size, "about": about})
        for work in (self._listen, self._beat, self._watch_hub):
            threading.Thread(target=work, name="jaxpar-link", daemon=True).start()
        return self._replies.get()

    def exchange(self, name: str, value: Any) -> list[Any]:
        def offer(piece: Any) -> list[Any]:
            with _activity.waiting_for(f"the other ranks at {name}"):
                self._send({"type": "offer", "name": name, "value": piece})
                return self._replies.get()

        # The hub may hold a copy of a piece for each rank.
        return exchange_in_pieces(value, offer, max(1 << 16, (1 << 21) // self.size))

    def finish(self) -> None:
        """Waits for the other ranks to finish too, however long they work on alone."""
        self._send({"type": "finished"})
        while not self._over:
            self._replies.get()

    def abort(self, message: str, status: int, *, everywhere: bool) -> NoReturn:
        self._send({"type": "abort", "message": message, "status": status, "everywhere": everywhere})
        time.sleep(5)  # The listener ends the process as soon as the hub answers.
        _exit(message, status)

    def _send(self, message: dict[str, Any]) -> None:
        data = frame(message)
        with self._sending, contextlib.suppress(OSError):  # The listener reports a lost hub.
            self._socket.sendall(data)

    def _beat(self) -> None:
        computing = False
        while not self._over:
            activity = _activity.current()
            place = "" if activity["kind"] == "waiting" else _user_code()
            self._send({"type": "beat", "beat": {**activity, "place": place, "computing": computing}})
            used, began = time.process_time(), time.monotonic()
            time.sleep(HEARTBEAT_SECONDS)
            computing = time.process_time() - used > _COMPUTING_CORES * (time.monotonic() - began)

    def _watch_hub(self) -> None:
        # Counted in beats, not by the clock, so that time in which this process was suspended is left out.
        while not self._over:
            time.sleep(HEARTBEAT_SECONDS)
            self._silence += HEARTBEAT_SECONDS
            limit = self._timeouts.network
            is_lost = self._silence > limit and is_unanswered(self._socket, limit)
            if (is_lost or self._silence > self._timeouts.stall) and not self._over:
                reason = (lost if is_lost else frozen)(0, self._silence, self._hub_activity)
                _exit(f"jaxpar: stopping, because {reason}", 1)

    def _listen(self) -> None:
        while not self._over:
            try:
                message = read(self._socket)
            except (OSError, ValueError):
                _exit(f"jaxpar: stopping, because {died(0, self._hub_activity)}", 1)
            self._silence = 0.0
            if message["type"] == "beat":
                self._hub_activity = message["activity"]
            elif message["type"] == "abort":
                _exit(message["message"] if message["everywhere"] or self.rank == 0 else None, message["status"])
            else:
                self._over = message["values"] is None
                self._replies.put(message["values"])


def _user_code() -> str:
    """The innermost line of the program's own code that the main thread is in."""
    collects = gc.isenabled()
    gc.disable()  # On Python 3.11 a collection during the walk lets the main thread run on, and free its frames.
    try:
        inner: Any = sys._current_frames()[threading.main_thread().ident or 0]
        while inner.f_code.co_filename.startswith(_LIBRARIES):
            inner = inner.f_back
        return f"{Path(inner.f_code.co_filename).name}, line {inner.f_lineno}"
    except (AttributeError, KeyError):  # No frame is the user's. Whatever the cause, the heartbeats must go on.
        return ""
    finally:
        if collects:
            gc.enable()


def _exit(message: str | None, status: int) -> NoReturn:
    """Ends the process at once. An orderly exit would wait for collectives that will never finish."""
    # Writing can block on a full pipe, or on a lock that the stuck main thread holds.
    last_resort = threading.Timer(3, os._exit, [status])
    last_resort.daemon = True
    with contextlib.suppress(RuntimeError):
        last_resort.start()
    with contextlib.suppress(OSError, ValueError):
        if message is not None:
            os.write(2, f"{message}\n".encode(errors="backslashreplace"))
            _log.debug("%s", message)
        sys.stdout.flush()
    os._exit(status)


def encode(value: Any) -> list[memoryview]:
    """A value as bytes: its outline, and then each array straight from its own memory, so that few copies exist."""
    arrays: list[memoryview] = []
    packer = msgpack.Packer(
        default=lambda each: _plain(each, arrays), strict_types=True, autoreset=False, unicode_errors="surrogateescape"
    )
    packer.pack(value)
    return [packer.getbuffer(), *arrays]


def decode(parts: Iterable[Any]) -> Any:
    """Arrays take over the memory of their parts."""
    outline, *arrays = parts

    def restored(items: list[Any]) -> Any:
        if not items or not isinstance(items[0], msgpack.ExtType):
            return items
        if (kind := items[0].code) in _KINDS:
            return _KINDS[kind](*items[1:])
        import numpy as np

        _, number, dtype, shape = items
        array = np.ndarray(shape, np.dtype(dtype), arrays[number])
        return array[()] if kind == _SCALAR else array

    return msgpack.unpackb(outline, list_hook=restored, strict_map_key=False, unicode_errors="surrogateescape")


def _plain(value: Any, arrays: list[memoryview]) -> Any:
    """What msgpack lacks becomes a list that starts with a mark of its kind."""

    def marked(kind: int, *items: Any) -> list[Any]:
        return [msgpack.ExtType(kind, b""), *items]

    if hasattr(value, "__array__"):
        import numpy as np

        array = np.asarray(value, order="C")
        if not array.dtype.hasobject and not array.dtype.names:
            dtype = array.dtype.str if array.dtype.isbuiltin != 2 else array.dtype.name  # bfloat16 has only a name.
            arrays.append(array.reshape(-1).view(np.uint8).data)
            return marked(_SCALAR if isinstance(value, np.generic) else _ARRAY, len(arrays) - 1, dtype, [*array.shape])
    if isinstance(value, tuple | set | frozenset):
        return marked(_TUPLE if isinstance(value, tuple) else _SET, *value)
    if isinstance(value, PurePath):
        return marked(_PATH, str(value))
    if isinstance(value, int):
        return marked(_BIG_INTEGER, hex(value))
    plain: Any
    for plain in (dict, list, str, float):
        if isinstance(value, plain):
            return plain(value)
    hint = " For a dataclass, send dataclasses.asdict(value)." if dataclasses.is_dataclass(value) else ""
    raise InputError(
        f"A {type(value).__name__} can't be sent to other hosts. Send numbers, strings, bytes, paths or arrays, "
        f"in lists, tuples, sets or dicts.{hint}"
    )


def exchange_in_pieces(value: Any, exchange: Callable[[Any], list[Any]], piece_bytes: int) -> list[Any]:
    """Every rank's value, by as many calls of `exchange` as the largest needs. A small one takes one."""
    unsent = deque(encode(value))
    sizes, pieces = zip(*exchange([[len(part) for part in unsent], _take(unsent, piece_bytes)]), strict=True)
    received = [[bytearray(size) for size in each] for each in sizes]
    unfilled = [deque(memoryview(part) for part in parts) for parts in received]
    while True:
        for rooms, piece in zip(unfilled, pieces, strict=True):
            for data in piece:
                _advance(rooms, len(data))[:] = data
        if not any(unfilled):
            return [decode(received.pop(0)) for _ in sizes]
        pieces = tuple(exchange(_take(unsent, piece_bytes)))


def _take(parts: deque[memoryview], room: int) -> list[bytes]:
    piece = []
    while parts and room:
        piece.append(bytes(_advance(parts, room)))
        room -= len(piece[-1])
    return piece


def _advance(parts: deque[memoryview], size: int) -> memoryview:
    """Takes up to `size` bytes off the first part."""
    first = parts.popleft()
    if len(first) > size:
        parts.appendleft(first[size:])
    return first[:size]
