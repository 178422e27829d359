"""Timing contenders in turn, so that a machine whose speed drifts treats all of them alike."""

import importlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any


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

    def between(self, ours: str, theirs: str, name: str, target: float | None) -> "Comparison":
        """Two of the contenders, as a comparison of their own."""
        rates, seconds = ({key: of[key] for key in (ours, theirs)} for of in (self.rates, self.compile_seconds))
        return Comparison(name, self.unit, rates, seconds, target)  # type: ignore[arg-type]

    def fastest(self, contenders: Iterable[str]) -> str:
        return max(contenders, key=lambda contender: statistics.median(self.rates[contender]))

    def as_json(self) -> dict[str, Any]:
        return {"ratio": self.ratio, **asdict(self)}

    def __str__(self) -> str:
        target = "" if self.target is None else f", target {self.target:g}"
        lines = [f"{self.name}: ratio {self.ratio:.2f} ({min(self.ratios):.2f} to {max(self.ratios):.2f}){target}"]
        for contender, rates in self.rates.items():
            spread = f"{min(rates):,.2f} to {max(rates):,.2f}"
            start = f"first run +{self.compile_seconds[contender]:.1f} s"
            lines.append(f"  {contender:<26}{statistics.median(rates):>12,.2f} {self.unit} ({spread}), {start}")
        return "\n".join(lines)


@dataclass
class Figures:
    """Measurements that have no peer."""

    name: str
    values: dict[str, Any]

    def as_json(self) -> dict[str, Any]:
        return self.values

    def __str__(self) -> str:
        shown = (f"{key} {x:,.3f}" if isinstance(x, float) else f"{key} {x}" for key, x in self.values.items())
        return f"{self.name}: {', '.join(shown)}"


Result = Comparison | Figures


def _run(name: str, rounds: int) -> list[Result]:
    return list(importlib.import_module(f"benchmarks.{name}").run(rounds))


def run_apart(name: str, rounds: int) -> list[Result]:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        return process.submit(_run, name, rounds).result()


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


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
