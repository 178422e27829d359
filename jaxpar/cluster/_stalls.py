"""Deciding, from the ranks' heartbeats, whether the job is stuck and who is to blame."""

import logging
import os
from dataclasses import dataclass, field

from jaxpar._errors import InputError, shorten

HEARTBEAT_SECONDS = 0.5
_ADVICE = "If it was only slow, put it in `with jaxpar.cluster.slow_work(...)`, or raise JAXPAR_TIMEOUT."
RESTARTING_NETWORK_SECONDS = 10.0  # Where a launcher restarts the job, giving a machine up too soon costs little.
_DEFAULT_TIMEOUT = 600.0
_SHORTEST_TIMEOUT = 2.0
_SILENCE_SECONDS = 3.0
_AFTER_EXIT_SECONDS = 30.0
_LENIENCE = 10  # How many timeouts work gets that may be alive.

_log = logging.getLogger("jaxpar")


@dataclass(frozen=True)
class Timeouts:
    """The seconds allowed for a stall or a silence, for joining, and for a machine that acknowledges nothing."""

    stall: float
    start: float
    network: float


def read_timeouts(given: float | None) -> Timeouts:
    stall = _seconds("JAXPAR_TIMEOUT", given, _DEFAULT_TIMEOUT)
    is_restarted = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    network = _seconds("JAXPAR_NETWORK_TIMEOUT", None, RESTARTING_NETWORK_SECONDS if is_restarted else stall)
    return Timeouts(stall, _seconds("JAXPAR_START_TIMEOUT", None, stall), network)


def _seconds(variable: str, given: float | None, default: float) -> float:
    value = os.environ.get(variable, default) if given is None else given
    try:
        if _SHORTEST_TIMEOUT <= float(value) <= 1e6:
            return float(value)
    except ValueError:
        pass
    raise InputError(f"The timeout ({variable}) must be from {_SHORTEST_TIMEOUT:g} to 1e6 seconds, not {value!r}.")


@dataclass(frozen=True)
class Beat:
    """What a rank says of itself: `_activity.current()`, the line of the user's code, and whether it uses a CPU."""

    what: str = "joining"
    kind: str = "busy"
    slow: bool = False
    serial: int = 0
    step: int | None = None
    place: str = ""
    computing: bool = False

    def __str__(self) -> str:
        return self.what + (f" ({self.place})" if self.place else "") + f" after step {self.step}" * bool(self.step)

    @property
    def pace(self) -> float:
        """How fast the timeout runs. Using a CPU proves little by itself: an endless loop does, and NCCL's waits."""
        computing = self.computing and self.kind != "waiting"
        if self.kind == "patient" or (self.slow and computing):
            return 0.0
        return 1 / _LENIENCE if self.slow or computing else 1.0


@dataclass
class Status:
    """A rank as the hub last heard of it. `spent` is how much of the timeout its present activity has used."""

    beat: Beat = field(default_factory=Beat)
    silence: float = 0.0
    spent: float = 0.0
    finished: bool = False


class Watch:
    """Keeps a clock for each rank, and for the job as a whole, that runs while nothing moves on."""

    def __init__(self, timeout: float) -> None:
        self.ranks: dict[int, Status] = {}
        self._timeout = timeout
        self._waited = 0.0  # How much of the timeout has been spent waiting, since any rank last moved on.
        self._unmoved = 0.0  # The seconds since then.

    def hear(self, rank: int, beat: Beat) -> None:
        status = self.ranks[rank]
        if beat.serial != status.beat.serial:
            status.spent = self._waited = self._unmoved = 0.0
        status.beat, status.silence = beat, 0.0

    def advance(self, seconds: float) -> None:
        for status in self.ranks.values():
            status.silence += seconds
            status.spent += seconds * status.beat.pace
        beats = {rank: status.beat for rank, status in self.ranks.items() if not status.finished}
        if any(beat.kind == "waiting" for beat in beats.values()):
            self._waited += seconds * min(beat.pace for beat in beats.values())
        before, self._unmoved = self._unmoved, self._unmoved + seconds
        if before // self._timeout < self._unmoved // self._timeout and self.find_stall() is None:
            slow = {rank: beat for rank, beat in beats.items() if beat.pace < 1}
            if slow and any(beat.kind in ("waiting", "limited") or beat.slow for beat in beats.values()):
                _log.warning("Still waiting after %.0f s, since this may be alive: %s.", self._unmoved, _listed(slow))

    def find_stall(self) -> str | None:
        """Describes the stall, or gives None if there is none."""
        timeout, ranks = self._timeout, self.ranks
        finished = [rank for rank, status in ranks.items() if status.finished]
        overdue = self._waited > (min(timeout, _AFTER_EXIT_SECONDS) if finished else timeout)

        for rank, status in ranks.items():
            # A frozen rank's last word may have been that it was waiting, like the ranks that now wait for it.
            if status.silence > (min(timeout, _SILENCE_SECONDS) if overdue else timeout):
                return frozen(rank, status.silence, str(status.beat))
        for rank, status in ranks.items():
            if status.beat.kind == "limited" and status.spent > timeout:
                return f"rank {rank} has stalled: it has been {status.beat} for over {timeout:g} s. {_ADVICE}"
        if not overdue:
            return None
        if finished:
            return exited_early(finished)
        beats = {rank: status.beat for rank, status in ranks.items()}
        blamed = {rank: beat for rank, beat in beats.items() if beat.kind != "waiting"} or beats
        return f"the job has stalled for over {timeout:g} s: {_listed(blamed)}. {_ADVICE}"


def _listed(beats: dict[int, Beat]) -> str:
    return shorten((f"rank {rank} is {beat}" for rank, beat in beats.items()), 8, "; ")


def frozen(rank: int, silence: float, activity: str) -> str:
    return f"rank {rank} has been silent for {silence:.0f} s: it is frozen or cut off. It was {activity}."


def lost(rank: int, silence: float, activity: str) -> str:
    return f"rank {rank}'s machine has not answered for {silence:.0f} s: it is gone or cut off. It was {activity}."


def died(rank: int, activity: str) -> str:
    return f"rank {rank} died while {activity}."


def exited_early(ranks: list[int]) -> str:
    return f"rank {shorten(ranks)} ended its program while the others still needed it."
