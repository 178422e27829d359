"""Timing contenders in turn, so that a machine whose speed drifts treats all of them alike."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Comparison:
    """One rate per round for each contender. The first is jaxpar; ratios are to the second.

    Attributes:
        compile_seconds: How much longer each contender's first, uncounted run took than its median one.
    """

    name: str
    unit: str
    rates: dict[str, list[float]]
    compile_seconds: dict[str, float]
    target: float | None

    @property
    def ratios(self) -> list[float]:
        ours, theirs = list(self.rates.values())[:2]
        return [a / b for a, b in zip(ours, theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


def interleave(
    name: str, runs: dict[str, Callable[[], int]], *, rounds: int, target: float | None = None, unit: str = "examples/s"
) -> Comparison:
    """Each run does some work, waits for it to finish, and returns how many units it did."""

    def timed(run: Callable[[], int]) -> tuple[int, float]:
        start = time.perf_counter()
        return run(), time.perf_counter() - start

    first = {contender: timed(run) for contender, run in runs.items()}
    rates: dict[str, list[float]] = {contender: [] for contender in runs}
    for number in range(rounds):
        for contender in reversed(runs) if number % 2 else runs:
            units, seconds = timed(runs[contender])
            rates[contender].append(units / seconds)
    extra = {c: max(0.0, seconds - units / statistics.median(rates[c])) for c, (units, seconds) in first.items()}
    return Comparison(name, unit, rates, extra, target)
