"""What this process is doing, kept so that a failure or a stall can be described."""

import itertools
from types import TracebackType
from typing import Any

_serials = itertools.count(1)
_stack: list["_Activity"] = []


class _Activity:
    __slots__ = ("kind", "serial", "what")

    def __init__(self, what: str, kind: str) -> None:
        self.what, self.kind, self.serial = what, kind, next(_serials)

    def __enter__(self) -> None:
        _stack.append(self)

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        _stack.remove(self)
        if error is not None:
            vars(error).setdefault("_jaxpar_activity", self.what)


def doing(what: str, *, limited: bool = False, patient: bool = False) -> _Activity:
    """Work of this process alone. It is a stall if it keeps other processes waiting past the timeout.

    Args:
        limited: A stall past the timeout even if nobody waits.
        patient: Never a stall, as long as the process lives. For work with a timeout of its own, like a download.
    """
    return _Activity(what, "limited" if limited else "patient" if patient else "busy")


def waiting_for(what: str) -> _Activity:
    """A wait that only ends if the other processes do their part."""
    return _Activity(f"waiting for {what}", "waiting")


def current() -> dict[str, Any]:
    stack = _stack.copy() or [_OWN_CODE]
    kind = "patient" if any(activity.kind == "patient" for activity in stack) else stack[-1].kind
    return {"what": stack[-1].what, "kind": kind, "serial": stack[-1].serial}


def during(error: BaseException) -> str:
    """The innermost activity that an exception ended."""
    return vars(error).get("_jaxpar_activity", _OWN_CODE.what)


_OWN_CODE = _Activity("running its own code", "busy")
