"""Deciding, from the ranks' heartbeats, whether the job is stuck and who is to blame."""

from collections.abc import Mapping
from dataclasses import dataclass

from jaxpar._errors import shorten

HEARTBEAT_SECONDS = 0.5
RAISE_TIMEOUT = "If it was only slow, raise the timeout (jaxpar.init(timeout=...) or JAXPAR_TIMEOUT)."
_SILENCE_SECONDS = 3.0
_AFTER_EXIT_SECONDS = 30.0


@dataclass
class Status:
    """A rank as the hub last heard of it. Times are on the hub's clock."""

    heard: float
    since: float
    what: str = "joining"
    kind: str = "busy"
    serial: int = 0
    place: str = ""
    finished: bool = False

    @property
    def activity(self) -> str:
        return f"{self.what} ({self.place})" if self.place else self.what


def find_stall(ranks: Mapping[int, Status], now: float, timeout: float, last_patient: float) -> str | None:
    """Describes the stall, or gives None if there is none. `last_patient` is when any rank last did patient work."""
    waits = [now - max(s.since, last_patient) for s in ranks.values() if s.kind == "waiting" and not s.finished]
    longest_wait = max(waits, default=0.0)
    finished = [rank for rank, status in ranks.items() if status.finished]
    overdue = longest_wait > (min(timeout, _AFTER_EXIT_SECONDS) if finished else timeout)

    for rank, status in ranks.items():
        # A frozen rank's last word may have been that it was waiting, like the ranks that now wait for it.
        if now - status.heard > (min(timeout, _SILENCE_SECONDS) if overdue else timeout):
            return frozen(rank, now - status.heard, status.activity)
    for rank, status in ranks.items():
        if status.kind == "limited" and now - status.since > timeout:
            return f"rank {rank} has stalled: it has been {status.activity} for over {timeout:g} s. {RAISE_TIMEOUT}"
    if not overdue:
        return None
    if finished:
        return exited_early(finished)
    blamed = {rank: status for rank, status in ranks.items() if status.kind != "waiting"} or ranks
    listed = shorten((f"rank {rank} is {status.activity}" for rank, status in blamed.items()), 8, "; ")
    return f"the job has stalled for over {timeout:g} s: {listed}. {RAISE_TIMEOUT}"


def frozen(rank: int, silence: float, activity: str) -> str:
    return f"rank {rank} has been silent for {silence:.0f} s: it is frozen or cut off. It was {activity}."


def died(rank: int, activity: str) -> str:
    return f"rank {rank} died while {activity}."


def exited_early(ranks: list[int]) -> str:
    return f"rank {shorten(ranks)} ended its program while the others still needed it."
