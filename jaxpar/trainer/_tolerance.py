"""How much may go wrong before a run stops."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from jaxpar import cluster
from jaxpar._errors import InputError, check_count, shorten

_log = logging.getLogger("jaxpar")
CAUSES = (
    "Likely causes: a label outside the classes, NaN or infinity in the data, a log or a square root of zero in the "
    "loss, or too high a learning rate."
)


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """Limits on faults that a run steps over.

    Attributes:
        non_finite_steps: `fit` raises an error at this many steps in a row with a NaN or an infinity, and skips fewer.
            With 1, the first is an error. An overflow that only float16's loss scale has caused is never one.
        unreadable_examples: The skip limit. Up to this many different examples whose loading raises are masked like
            padding, counted and listed, in each `fit`, `evaluate` or `predict`. With 0, the first one is an error.
    """

    non_finite_steps: int = 1
    unreadable_examples: int = 0

    def __post_init__(self) -> None:
        check_count("non_finite_steps", self.non_finite_steps)
        check_count("unreadable_examples", self.unreadable_examples, 0)


def warn_of_non_finite_score() -> None:
    _log.warning("The evaluation's loss is not finite. %s", CAUSES)


class Unreadable:
    """The examples masked so far, with the reasons, by index."""

    def __init__(self, limit: int, known: Mapping[int, str] | None = None) -> None:
        self.reasons, self._limit = dict(known or {}), limit
        self._told = set(self.reasons)

    def add(self, reasons: Mapping[int, str]) -> None:
        self.reasons.update(reasons)
        if reasons and len(self.reasons) > self._limit:
            listed = shorten((self.reasons[index] for index in sorted(self.reasons)), 10, "\n")
            raise InputError(
                f"{len(self.reasons)} examples can't be read, more than the skip limit of {self._limit}. "
                f"Repair them or raise the limit.\n{listed}"
            )

    def share(self) -> None:
        """Pools what each host has found, and reports the new examples. All hosts must call it."""
        if not self._limit:
            return
        for found in cluster.gather({index: why for index, why in self.reasons.items() if index not in self._told}):
            self.add(found)
        for index in sorted(self.reasons.keys() - self._told):
            _log.warning("%s. It is skipped.", self.reasons[index].rstrip("."))
        self._told.update(self.reasons)
