"""Gloo's network thread spins on a lock whose holder it has just preempted. On a full machine that doubles a step."""

import contextlib
import os
from collections.abc import Iterator

from jaxpar._backend._switch import is_tuned


@contextlib.contextmanager
def patient_threads() -> Iterator[None]:
    """On Linux, threads started inside keep their share of the CPU but preempt no other thread when they wake."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # Another system, or a sandbox that forbids it.
            if is_tuned() and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
