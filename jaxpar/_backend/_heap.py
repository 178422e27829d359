"""On a CPU, XLA frees its temporaries after every step. Left alone, glibc returns them and faults them in again."""

import ctypes
import os
import platform

from jaxpar._backend._switch import is_tuned

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """The process then stays near its peak size. A user who has tuned malloc in the environment is left alone."""
    has_own_settings = "GLIBC_TUNABLES" in os.environ or any(name.startswith("MALLOC_") for name in os.environ)
    if is_tuned() and platform.libc_ver()[0] == "glibc" and not has_own_settings:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_ARENA_MAX, 1)  # A thread's own arena would still map each block above 64 MB anew.


def release_freed_memory() -> None:
    """After work that is rare and large, such as a save. A step's buffers seldom fit the holes that it leaves."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
