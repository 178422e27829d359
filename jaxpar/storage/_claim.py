"""The right to write a folder: the file system's lock where there is one, and a lease anywhere else."""

import contextlib
import errno
import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar.storage._location import Location, OnDisk
from jaxpar.storage._writing import has_ended, this_machine

Confirm = Callable[[], None]
"""Raises if another run has taken the folder over."""

_RENEW_SECONDS = 2.0
_LAPSE_SECONDS = 15.0
_LEAST_WATCH_SECONDS = 5.0
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_log = logging.getLogger("jaxpar")


@contextlib.contextmanager
def claimed(folder: Location) -> Iterator[Confirm]:
    """Makes the folder, and keeps other runs from writing to it."""
    with contextlib.ExitStack() as held:
        try:
            with doing(f"claiming {folder}", patient=True):
                is_locked = isinstance(folder, OnDisk) and _lock(folder, held)
                confirm = (lambda: None) if is_locked else held.enter_context(_Lease(folder)).confirm
        except OSError as error:
            raise InputError(f"Can't write to {folder}: {error.strerror or error}. Choose a writable folder.") from None
        yield confirm


def _lock(folder: OnDisk, held: contextlib.ExitStack) -> bool:
    """Returns whether this file system has locks. The system releases one when its process dies."""
    folder.path.mkdir(parents=True, exist_ok=True)
    if os.name != "posix":
        return False
    import fcntl

    file = held.enter_context((folder.path / ".lock").open("ab"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _taken(folder) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # Closing wouldn't do while a forked child has the file open.
    return True


def _taken(folder: Location) -> InputError:
    return InputError(f"Another run is writing to {folder}. Wait for it to end, or use another folder.")


class _Lease:
    """Whoever created the highest number in `.lease/` holds the folder, and rewrites that file to show that it lives.

    A successor watches the file by its own clock, so the hosts' clocks needn't agree. A holder that was only frozen
    finds the higher number before it makes anything final.
    """

    def __init__(self, folder: Location) -> None:
        self._folder, self._files = folder, folder / ".lease"
        self._holder = {"owner": uuid.uuid4().hex, "machine": this_machine(), "pid": os.getpid()}
        self._released = threading.Event()

    def __enter__(self) -> "_Lease":
        earlier = self._numbers()
        if earlier:
            self._outlast(self._files / str(earlier[-1]))
        self._number = max(earlier, default=0) + 1
        self._file = self._files / str(self._number)
        self._file.create(self._sign_of_life())
        if _holder_in(self._file).get("owner") != self._holder["owner"] or self._numbers()[-1:] != [self._number]:
            raise _taken(self._folder)
        for number in earlier:
            (self._files / str(number)).delete()
        self._renewing = threading.Thread(target=self._renew, name="jaxpar-lease", daemon=True)
        self._renewing.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewing.join(_LAPSE_SECONDS)
        if not self._renewing.is_alive():
            with contextlib.suppress(OSError, InputError):  # Then it lapses.
                self.confirm()
                self._file.write(json.dumps({"released": True}))

    def confirm(self) -> None:
        if max(self._numbers(), default=0) > self._number:
            raise InputError(
                f"Another run has taken over {self._folder}, since this one showed no sign of life for "
                f"{_LAPSE_SECONDS:.0f} s. This one stops, and leaves the folder to it."
            )

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self._files.names() if name.isdecimal())

    def _sign_of_life(self) -> bytes:
        return json.dumps({**self._holder, "time": time.time()}).encode()

    def _renew(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError, InputError):
                self._file.write(self._sign_of_life())

    def _outlast(self, file: Location) -> None:
        holder = _holder_in(file)
        if holder.get("released") or (holder.get("machine") == this_machine() and has_ended(holder["pid"])):
            return
        # Its age by another host's clock only shortens the watch; a live holder still has time to show itself.
        age = time.time() - holder.get("time", time.time())
        seconds = min(max(_LAPSE_SECONDS - age, _LEAST_WATCH_SECONDS), _LAPSE_SECONDS)
        _log.info("Watching for up to %.0f s whether the last run in %s is still alive.", seconds, self._folder)
        for _ in range(round(seconds / 0.5)):  # Counted in answers, since an outage silences the holder too.
            time.sleep(0.5)
            if (now := _holder_in(file)).get("released"):
                return
            if now != holder:
                raise _taken(self._folder)


def _holder_in(file: Location) -> dict[str, Any]:
    try:
        return json.loads(file.read())
    except (FileNotFoundError, json.JSONDecodeError):
        return {}
