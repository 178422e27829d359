"""Where the time of a `fit` goes."""

import logging
import time
from collections.abc import Mapping

_log = logging.getLogger("jaxpar")

WAITING, COMPILING, STEPPING, VALIDATING, SAVING, CALLBACKS = PHASES = (
    "waiting for data",
    "compiling",
    "stepping",
    "validating",
    "saving",
    "callbacks",
)
_STARVED_SHARE, _STARVED_SECONDS = 0.3, 2.0


class Stopwatch:
    """Every moment belongs to one phase, so the phases add up to the whole."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._since, self._warned = time.perf_counter(), False

    def charge(self, phase: str) -> None:
        """Gives `phase` the time since the last call."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._since
        self._since = now

    def warn_if_starved(self) -> None:
        waiting = self.seconds[WAITING]
        if not self._warned and waiting > max(_STARVED_SECONDS, _STARVED_SHARE * (waiting + self.seconds[STEPPING])):
            self._warned = True
            _log.warning(
                "The loader is the limit: the devices waited for data for %.0f%% of the training time. Raise workers, "
                "or make examples cheaper to load.",
                100 * waiting / (waiting + self.seconds[STEPPING]),
            )


def describe_time(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values())
    parts = (f"{phase} {spent:.1f} s ({spent / total:.0%})" for phase, spent in seconds.items() if spent)
    return f"{total:.1f} s: {', '.join(parts)}"
