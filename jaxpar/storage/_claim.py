"""The right to write a folder: the file system's lock where there is one, and a lease anywhere else."""

import contextlib
import errno
import itertools
import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar.storage._location import Confirm, Location
from jaxpar.storage._requests import for_each
from jaxpar.storage._writing import has_ended, is_draft, this_machine

_RENEW_SECONDS = 2.0
_LAPSE_SECONDS = 15.0
_LEAST_WATCH_SECONDS = 5.0
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_log = logging.getLogger("jaxpar")


class _Taken(Exception):
    """A live process holds the folder."""


@contextlib.contextmanager
def claimed(folder: Location, *, wait: bool = False, advice: str = "Choose a writable folder.") -> Iterator[Confirm]:
    """Makes the folder, and keeps other processes from claiming it. Gives what `Location.write` takes as `confirm`.

    Args:
        wait: Whether to wait for a process that holds the folder. By default it is refused.
        advice: Ends the message if the folder can't be written.
    """
    with contextlib.ExitStack() as held:
        with doing(f"claiming {folder}", patient=True):
            for attempt in itertools.count():
                try:
                    lock = _Lock(folder.local, held) if folder.local else None
                    confirm = lock.confirm if lock and lock.take() else held.enter_context(_Lease(folder)).confirm
                    break
                except OSError as error:
                    raise InputError(f"Can't write to {folder}: {error.strerror or error}. {advice}") from None
                except _Taken:
                    if not wait:
                        raise InputError(
                            f"Another run is writing to {folder}. Wait for it to end, or use another folder."
                        ) from None
                if attempt == 20:
                    _log.info("Waiting for another process, which holds %s.", folder)
                time.sleep(0.1)
        yield confirm


class _Lock:
    """The file system's lock on `.lock` in a folder, which the system releases when its process dies."""

    def __init__(self, folder: Path, held: contextlib.ExitStack) -> None:
        self._folder, self._held, self._confirming = folder, held, threading.Lock()

    def take(self) -> bool:
        """Returns whether this file system has locks."""
        self._folder.mkdir(parents=True, exist_ok=True)
        if os.name != "posix":
            return False
        import fcntl

        file = (self._folder / ".lock").open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            file.close()
            if isinstance(error, BlockingIOError):
                raise _Taken from None
            if error.errno not in _NO_LOCKS:
                raise
            return False
        self._file = self._held.enter_context(file)
        self._held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # Closing won't do while a forked child has it open.
        return True

    def confirm(self) -> None:
        """Makes and locks the folder anew if it has been moved or deleted."""
        with self._confirming:
            with contextlib.suppress(FileNotFoundError):
                if self._file.closed or os.path.samestat(
                    os.fstat(self._file.fileno()), (self._folder / ".lock").stat()
                ):
                    return
            try:
                self.take()
            except _Taken:
                raise InputError(f"Another run has taken over {self._folder}. This one stops.") from None


class _Lease:
    """Whoever created the highest number in `.lease/` holds the folder, and rewrites that file to show that it lives.

    A successor watches the file by its own clock, so the hosts' clocks needn't agree. A holder that was only frozen
    either finds the higher number before it makes anything final, or finds that the successor has deleted its draft.
    """

    def __init__(self, folder: Location) -> None:
        self._folder, self._files = folder, folder / ".lease"
        self._holder = {"owner": uuid.uuid4().hex, "machine": this_machine(), "pid": os.getpid()}
        self._released = threading.Event()

    def __enter__(self) -> "_Lease":
        earlier = self._numbers()
        was_released = not earlier or self._outlast(self._files / str(earlier[-1]))
        self._number = max(earlier, default=0) + 1
        self._file = self._files / str(self._number)
        self._file.create(self._sign_of_life())
        if _holder_in(self._file).get("owner") != self._holder["owner"] or self._numbers()[-1:] != [self._number]:
            raise _Taken
        drafts = [] if was_released else [self._folder / name for name in self._folder.files() if is_draft(name)]
        for_each(lambda file: file.delete(), [*drafts, *(self._files / str(number) for number in earlier)])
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

    def _outlast(self, file: Location, *, has_changed: bool = False) -> bool:
        """Waits until the last holder has gone, and returns whether it released the folder itself."""
        holder = _holder_in(file)
        if holder.get("released") or (holder.get("machine") == this_machine() and has_ended(holder["pid"])):
            return "released" in holder
        # Its age by another host's clock only shortens the watch; a live holder still has time to show itself.
        age = time.time() - holder.get("time", time.time())
        seconds = min(max(_LAPSE_SECONDS - age, _LEAST_WATCH_SECONDS), _LAPSE_SECONDS)
        _log.info("Watching for up to %.0f s whether the last run in %s is still alive.", seconds, self._folder)
        for _ in range(round(seconds / 0.5)):  # Counted in answers, since an outage silences the holder too.
            time.sleep(0.5)
            if (now := _holder_in(file)).get("released"):
                return True
            if now != holder and has_changed:
                raise _Taken
            if now != holder:  # One renewal may have been on its way when the holder froze.
                return self._outlast(file, has_changed=True)
        return False


def _holder_in(file: Location) -> dict[str, Any]:
    try:
        return json.loads(file.read())
    except (FileNotFoundError, json.JSONDecodeError):
        return {}
