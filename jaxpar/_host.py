"""Settings of this process that make training on a CPU faster, and the one switch that turns all tuning off."""

import contextlib
import ctypes
import mmap
import os
import platform
import threading
import time
from collections.abc import Iterator

from jaxpar._errors import check_choice

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_TRIMMER, _LARGE_GROWTH = "jaxpar-heap", 1 << 28


def is_tuned() -> bool:
    """Whether jaxpar may tune JAX, XLA and the process for speed. JAXPAR_TUNING=off says that it may not."""
    setting = os.environ.get("JAXPAR_TUNING") or "on"
    check_choice("JAXPAR_TUNING", setting, ("on", "off"))
    return setting == "on"


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def keep_freed_memory() -> None:
    """Stops glibc from returning the temporaries that XLA frees after every step, and from faulting them in again.

    The process then stays near its peak size. A user who has tuned malloc in the environment is left alone.
    """
    has_own_settings = "GLIBC_TUNABLES" in os.environ or any(name.startswith("MALLOC_") for name in os.environ)
    if is_tuned() and platform.libc_ver()[0] == "glibc" and not has_own_settings:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_ARENA_MAX, 1)  # A thread's own arena would still map each block above 64 MB anew.
        if not any(thread.name == _TRIMMER for thread in threading.enumerate()):
            threading.Thread(target=_trim_after_growth, args=(libc,), name=_TRIMMER, daemon=True).start()


def _trim_after_growth(libc: ctypes.CDLL) -> None:
    """Gives the heap's holes back whenever it has grown by much, before the new part has been filled.

    glibc often can't reuse the hole of an aligned block for the next step's, so the peak would be a multiple of it.
    """
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_void_p, [ctypes.c_ssize_t]
    trimmed = libc.sbrk(0)
    while True:
        time.sleep(0.1)
        if libc.sbrk(0) > trimmed + _LARGE_GROWTH:
            release_freed_memory()
            trimmed = libc.sbrk(0)
        trimmed = min(trimmed, libc.sbrk(0))


def release_freed_memory() -> None:
    """Returns freed memory to the system after rare and large work, whose holes a step's buffers seldom fit."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class MappedFile(mmap.mmap):
    """A file of weights that is mapped for reading, so that a host needs to hold only the part that it is using."""


def release_pages(array: object) -> None:
    """If this array views a `MappedFile`, lets go of what has been read of that. It can be read again at any time."""
    while hasattr(array, "base"):
        array = array.base
    if isinstance(array, MappedFile) and hasattr(array, "madvise"):
        array.madvise(mmap.MADV_DONTNEED)


@contextlib.contextmanager
def patient_threads() -> Iterator[None]:
    """On Linux, threads started inside keep their share of the CPU but preempt no other thread when they wake.

    Gloo's network thread otherwise spins on a lock whose holder it has just preempted, which can double a step's time.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # Another system, or a sandbox that forbids it.
            if is_tuned() and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
