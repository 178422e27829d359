"""The comparisons of `check` that need several devices, and the report of what they find."""

import logging
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxpar._errors import InputError, shorten
from jaxpar._trees import named_leaves
from jaxpar.backend import collectives_in, memory_of
from jaxpar.metrics import to_vectors
from jaxpar.steps import Phase, Steps
from jaxpar.tools.check._probe import Observation, Probe, Reading, Subject

_log = logging.getLogger("jaxpar")

# These are shares of an array's size. Rounding stays far below the first, except in 16 bits
# and for a float32 run's gradients.
_TOLERANCE, _LOOSE_TOLERANCE = 1e-4, 3e-2
_STEPS, _SECONDS_TO_REPEAT = 16, 5

_PADDING = (
    "It reads the padding. Mask the rows of ctx.gather with ctx.gather(ctx.valid), and keep rows apart inside "
    "per_device and in a custom gradient."
)
_DEVICES = "It combines the rows of one device. Keep rows apart inside per_device and in a custom gradient."


@dataclass(frozen=True)
class Outcome:
    """One comparison. `fault` names the first place that differs and the fix; it is None if all agrees."""

    comparison: str
    fault: str | None = None


@dataclass(frozen=True, repr=False)
class CheckReport:
    """What `check` has found. Print it to read what was compared, what differs, and the fix.

    Attributes:
        collectives: How many of each kind the compiled train step holds, such as `{"all-reduce": 5}`.
        memory_per_device: The bytes of state, batch and temporaries that the compiler plans; None if unknown.
    """

    _outcomes: tuple[Outcome, ...]
    _setting: str = ""
    collectives: dict[str, int] = field(default_factory=dict)
    memory_per_device: int | None = None

    @property
    def ok(self) -> bool:
        return not any(outcome.fault for outcome in self._outcomes)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = ["The check passed." if self.ok else "The check failed."]
        for outcome in self._outcomes:
            lines.append(f"  {'FAILED' if outcome.fault else 'ok':<8}{outcome.comparison}")
            if outcome.fault:
                lines.append(textwrap.indent(outcome.fault, " " * 10))
        if self._setting:
            collectives = ", ".join(f"{count} {kind}" for kind, count in self.collectives.items())
            memory = "unknown" if self.memory_per_device is None else f"{self.memory_per_device / 1e6:,.2f} MB"
            lines += [
                f"One train step {self._setting}:",
                f"  collectives: {collectives or 'none'}",
                f"  memory per device: {memory}",
            ]
        return "\n".join(lines)


def examine(subject: Subject, devices: Sequence[Any]) -> CheckReport:
    options = subject.options
    outcomes: tuple[Outcome, ...] = ()
    for phase in subject.description.phases:
        found = _compare_steps(subject, phase, devices)
        prefix = "" if phase.name is None else f"phase {phase.name!r}: "
        outcomes += tuple(Outcome(prefix + outcome.comparison, outcome.fault) for outcome in found)
        if len(found) == 1:  # The step doesn't run.
            return CheckReport(outcomes)
    devices = devices[: options.exact.lanes] if options.exact else devices
    try:
        compiled, run = _real_step(subject, devices)
    except InputError as error:
        return CheckReport((*outcomes, Outcome("an exact step" if options.exact else "the whole step", str(error))))
    if options.exact:
        outcomes += (_compare_bits(_real_step(subject, devices[:1])[1](), run(), len(devices)),)
    strategy = options.placement(devices).strategy
    setting = (
        f"of {options.batch_size} rows on {len(devices)} {devices[0].platform} devices ({strategy}, "
        f"{options.precision}{'' if subject.has_optimizer else ', with no optimizer state'})"
    )
    kinds = Counter(collective.kind for collective in collectives_in(compiled.as_text(), len(devices)))
    return CheckReport(outcomes, setting, dict(kinds), memory_of(compiled))


def _compare_bits(one: dict[str, np.ndarray], several: dict[str, np.ndarray], devices: int) -> Outcome:
    names = [name for name in one if one[name].tobytes() != several[name].tobytes()]
    fault = f"One step leaves other bits in {shorten(names)}. Look for a callback or a custom kernel in the model."
    return Outcome(f"an exact step on one device against {devices}, bit for bit", fault if names else None)


def _real_step(subject: Subject, devices: Sequence[Any]) -> tuple[Any, Callable[[], dict[str, np.ndarray]]]:
    """The step that a trainer would compile, and a function that runs it once."""
    placement, numbers, rows = subject.options.placement(devices), subject.options.numbers, subject.options.batch_size
    state, batch = subject.state(placement), subject.batch(placement, *placement.layout.fill(rows))
    steps = Steps(subject.description, placement, state)
    with numbers.scope():
        batch = steps.forward.reviewer.counted(steps.calls, state, batch, rows)
    compiled = steps.train.lower(state, batch).compile()

    def run() -> dict[str, np.ndarray]:
        with numbers.scope():
            after, totals = compiled(state, batch)
        return named_leaves(jax.device_get(after)) | {"the metrics": np.concatenate(to_vectors(totals))}

    return compiled, run


def _compare_steps(subject: Subject, phase: Phase, devices: Sequence[Any]) -> list[Outcome]:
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
    """One phase in one precision: unpadded and padded on one device, and padded on several."""

    def __init__(self, subject: Subject, phase: Phase, devices: Sequence[Any], precision: str) -> None:
        count, one = -(-subject.options.batch_size // (subject.options.accumulate or 1)), devices[:1]
        self._devices = len(devices)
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
        unpadded = self._fault(self._plain.observe(rows), padded, _PADDING)
        fillings = self._padded.observe(short), self._padded.observe(short, np.roll(rows, -len(short)))
        return [
            Outcome("a padded batch against an unpadded one", unpadded),
            Outcome("two fillings of the padding", self._fault(*fillings, _PADDING)),
            Outcome(f"one device against {self._devices}", self._fault(padded, self._several.observe(rows), _DEVICES)),
        ]

    def _fault(self, one: Observation, other: Observation, cause: str) -> str | None:
        """If any result differs, names the first place that does, which may be a layer."""
        ours, theirs = one.layers | one.results, other.layers | other.results
        shares = {place: _share(reading, theirs[place]) for place, reading in ours.items() if place in theirs}
        places = [place for place, share in shares.items() if share > self.tolerance]
        if not any(place in one.results for place in places):
            return None
        return f"The first difference is in {places[0].description}: {shares[places[0]]:.2g} of its size.\n{cause}"


def _share(one: Reading, other: Reading) -> float:
    if one.values.shape != other.values.shape:
        return np.inf
    same = (one.values == other.values) | (np.isnan(one.values) & np.isnan(other.values))
    gaps = np.nan_to_num(np.abs(one.values[~same] - other.values[~same]), nan=np.inf, posinf=np.inf)
    return float(gaps.max(initial=0)) / max(one.size, other.size, 1e-30)
