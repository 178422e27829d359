"""The comparisons of one step, and the likely cause when one fails."""

import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxpar._errors import InputError
from jaxpar.steps import Phase
from jaxpar.tools.check._probe import Observation, Place, Probe, Reading
from jaxpar.tools.check._report import Outcome
from jaxpar.tools.check._subject import Subject

_log = logging.getLogger("jaxpar")

# Of an array's size. Rounding stays far below the first, except in 16 bits and for a float32 run's gradients.
_TOLERANCE, _LOOSE_TOLERANCE = 1e-4, 3e-2
_STEPS, _SECONDS_TO_REPEAT = 16, 5

_PADDING = (
    "It reads the padding. Mask the rows of ctx.gather with ctx.gather(ctx.valid), and keep rows apart inside "
    "per_device and in a custom gradient."
)
_DEVICES = "It combines the rows of one device. Keep rows apart inside per_device and in a custom gradient."


class _Difference(NamedTuple):
    place: Place
    share: float


def compare_steps(subject: Subject, phase: Phase, devices: Sequence[Any]) -> list[Outcome]:
    """float32 is fast, but a network can amplify its rounding. So what differs there is judged again in float64."""
    try:
        narrow = _Trial(subject, phase, devices, "float32")
        outcomes = narrow.outcomes()
    except InputError as error:  # The step can't be compared at all.
        return [Outcome("one step on one device", str(error))]
    if not any(outcome.fault for outcome in outcomes):
        return outcomes
    try:
        # Its random draws are others, and a rare one must get the chance to come again.
        return _Trial(subject, phase, devices, "float64").outcomes(4 * _STEPS)
    except Exception:  # Such as a scan whose carry is pinned to float32, or hardware with no float64.
        _log.debug("The step can't run in float64, so only large differences count.", exc_info=True)
        narrow.tolerance = _LOOSE_TOLERANCE
        return narrow.outcomes()


class _Trial:
    def __init__(self, subject: Subject, phase: Phase, devices: Sequence[Any], precision: str) -> None:
        count, one, self._devices = (
            -(-subject.options.batch_size // subject.options.accumulate),
            devices[:1],
            len(devices),
        )
        self._rows, self._step = np.arange(count), subject.step
        # Every device gets real rows if there are enough, and the last always has padding.
        slots = (count // len(devices) + 1) * len(devices)
        self._plain = Probe(subject, phase, one, precision, count, count)
        for place, reading in self._plain.observe(self._rows).results.items():
            if not np.isfinite(reading.values).all() and not place.description.startswith(("the metric", "the stat")):
                raise InputError(f"There is a NaN or an infinity in {place.description}.")
        self._padded = Probe(subject, phase, one, precision, count, slots)
        self._several = Probe(subject, phase, devices, precision, count, slots)
        self.tolerance = _LOOSE_TOLERANCE if self._plain.is_coarse else _TOLERANCE

    def outcomes(self, steps: int = _STEPS) -> list[Outcome]:
        """A rare draw, as in stochastic depth, may not happen in one small batch. So quick steps are repeated."""
        start = time.monotonic()
        for step in range(self._step, self._step + steps):
            for probe in (self._plain, self._padded, self._several):
                probe.go_to(step)
            outcomes = self._compare()
            if any(outcome.fault for outcome in outcomes) or time.monotonic() - start > _SECONDS_TO_REPEAT:
                break
        return outcomes

    def _compare(self) -> list[Outcome]:
        rows = self._rows
        short = rows[: max(3 * len(rows) // 4, 1)]
        padded = self._padded.observe(rows)
        by_padding = self._first(self._plain.observe(rows), padded)
        by_filling = self._first(self._padded.observe(short), self._padded.observe(short, np.roll(rows, -len(short))))
        by_devices = self._first(padded, self._several.observe(rows))
        return [
            Outcome("a padded batch against an unpadded one", by_padding and _fault(by_padding, _PADDING)),
            Outcome("two fillings of the padding", by_filling and _fault(by_filling, _PADDING)),
            Outcome(f"one device against {self._devices}", by_devices and _fault(by_devices, _DEVICES)),
        ]

    def _first(self, one: Observation, other: Observation) -> _Difference | None:
        differences = self._differences(one, other)
        return differences[0] if any(each.place in one.results for each in differences) else None

    def _differences(self, one: Observation, other: Observation) -> list[_Difference]:
        ours, theirs = one.layers | one.results, other.layers | other.results
        shares = ((place, _share(reading, theirs[place])) for place, reading in ours.items() if place in theirs)
        return [_Difference(place, share) for place, share in shares if share > self.tolerance]


def _share(one: Reading, other: Reading) -> float:
    if one.values.shape != other.values.shape:
        return np.inf
    same = (one.values == other.values) | (np.isnan(one.values) & np.isnan(other.values))
    gaps = np.nan_to_num(np.abs(one.values[~same] - other.values[~same]), nan=np.inf, posinf=np.inf)
    return float(gaps.max(initial=0)) / max(one.size, other.size, 1e-30)


def _fault(difference: _Difference, cause: str) -> str:
    return f"The first difference is in {difference.place.description}: {difference.share:.2g} of its size.\n{cause}"
