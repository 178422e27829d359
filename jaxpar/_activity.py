"""What this process is doing, kept so that slow work can be told from a stall, and a failure can be described."""

import itertools
from types import TracebackType
from typing import Any

_serials = itertools.count(1)
_stack: list["Activity"] = []
_step: int | None = None


class Activity:
    __slots__ = ("kind", "serial", "slow", "what")

    def __init__(self, what: str, kind: str, slow: bool = False) -> None:
        self.what, self.kind, self.slow, self.serial = what, kind, slow, next(_serials)

    def __enter__(self) -> None:
        _stack.append(self)

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        _stack.remove(self)
        if error is not None:
            vars(error).setdefault("_jaxpar_activity", self.what)


def doing(what: str, *, limited: bool = False, slow: bool = False, patient: bool = False) -> Activity:
    """Work of this process alone. It is a stall if it keeps other processes waiting past the timeout.

    Args:
        limited: A stall past the timeout even if nobody waits.
        slow: Known to take long, like a compilation. It gets more time, and has no limit while it computes.
        patient: Never a stall, as long as the process lives. For work with a timeout of its own, like a download.
    """
    return Activity(what, "patient" if patient else "limited" if limited else "busy", slow)


def waiting_for(what: str, *, slow: bool = False) -> Activity:
    """A wait that only ends if the other processes do their part. A `slow` one gets more time."""
    return Activity(f"waiting for {what}", "waiting", slow)


def reach_step(step: int) -> None:
    """Notes how many steps the run has taken."""
    global _step
    _step = step


def current() -> dict[str, Any]:
    stack = _stack.copy() or [_OWN_CODE]
    inner = stack[-1]
    return {
        "what": inner.what,
        "kind": "patient" if any(activity.kind == "patient" for activity in stack) else inner.kind,
        "slow": inner.slow if inner.kind == "waiting" else any(activity.slow for activity in stack),
        "serial": inner.serial,
        "step": _step,
    }


def during(error: BaseException) -> str:
    """The innermost activity that an exception ended."""
    return vars(error).get("_jaxpar_activity", _OWN_CODE.what)


_OWN_CODE = Activity("running its own code", "busy")
