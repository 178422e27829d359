"""Settings of this process that make training on a CPU faster, and the one switch that turns all tuning off."""

import contextlib
import ctypes
import mmap
import os
import platform
from collections.abc import Iterator

from jaxpar._errors import check_choice

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def is_tuned() -> bool:
    """Whether jaxpar may tune JAX, XLA and the process for speed. JAXPAR_TUNING=off says that it may not."""
    setting = os.environ.get("JAXPAR_TUNING") or "on"
    check_choice("JAXPAR_TUNING", setting, ("on", "off"))
    return setting == "on"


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
