"""A rank's connection to the hub. Its threads run whatever the main thread is stuck in, and end the process for it."""

import contextlib
import logging
import os
import queue
import sys
import sysconfig
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from jaxpar import _activity
from jaxpar.cluster._environment import Address
from jaxpar.cluster._stalls import HEARTBEAT_SECONDS, Timeouts, died, frozen, lost
from jaxpar.cluster._values import exchange_in_pieces
from jaxpar.cluster._wire import connect, frame, is_unanswered, read

_log = logging.getLogger("jaxpar")
_LIBRARIES = (str(Path(__file__).parent.parent), *(sysconfig.get_path(name) for name in ("stdlib", "purelib")), "<")
_COMPUTING_CORES = 0.1  # Heartbeats and a progress bar take far less.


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
    frame_: Any = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame_ is not None and frame_.f_code.co_filename.startswith(_LIBRARIES):
        frame_ = frame_.f_back
    return "" if frame_ is None else f"{Path(frame_.f_code.co_filename).name}, line {frame_.f_lineno}"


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
