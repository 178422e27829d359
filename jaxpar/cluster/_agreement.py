"""Checks that the hosts are running the same thing, and votes that keep them doing so."""

import time
from collections.abc import Mapping
from typing import Any

from jaxpar._errors import InputError
from jaxpar.cluster._group import exchange, world_size

_BALLOT_SECONDS = 0.5


def agree(facts: Mapping[str, Any]) -> None:
    """On all hosts: raises the same error everywhere if they differ in any fact."""
    first, *others = exchange(f"the check of {next(iter(facts))}", dict(facts))
    for name, expected in first.items():
        for rank, other in enumerate(others, start=1):
            if other.get(name) != expected:
                raise InputError(
                    f"The hosts disagree on the {name}: rank 0 has {expected}, and rank {rank} has {other.get(name)}. "
                    "All hosts must run the same program with the same settings and the whole data set."
                )


class Ballot:
    """Lets any host's wish, such as to stop or to save, take effect on all of them at the same step.

    Rank 0 spaces the votes about half a second apart, by step number, so short steps don't each pay for an exchange.
    """

    def __init__(self) -> None:
        self._alone = world_size() == 1
        self._next_step, self._last = 0, (0, time.monotonic())

    def is_due(self, step: int) -> bool:
        return step >= self._next_step

    def count(self, step: int, **wishes: int) -> dict[str, int]:
        """On all hosts: the largest value given for each wish."""
        if self._alone:
            return wishes
        (last_step, last_time), now = self._last, time.monotonic()
        steps = step - last_step if self._next_step else 0
        gap = max(1, min(2 * steps, int(steps * _BALLOT_SECONDS / max(now - last_time, 1e-6))))
        votes = exchange(f"the vote after step {step}", (gap, wishes))
        self._next_step, self._last = step + votes[0][0], (step, now)
        return {name: max(theirs[name] for _, theirs in votes) for name in wishes}
