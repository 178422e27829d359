"""All of `check` that needs several devices."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxpar._errors import InputError, shorten
from jaxpar._trees import named_leaves
from jaxpar.backend import collectives_in, memory_of
from jaxpar.metrics import to_vectors
from jaxpar.steps import Steps
from jaxpar.tools.check._compare import compare_steps
from jaxpar.tools.check._report import CheckReport, Outcome
from jaxpar.tools.check._subject import Subject


def examine(subject: Subject, devices: Sequence[Any]) -> CheckReport:
    options = subject.options
    outcomes: tuple[Outcome, ...] = ()
    for phase in subject.description.phases:
        found = compare_steps(subject, phase, devices)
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
    setting = (
        f"of {options.batch_size} rows on {len(devices)} {devices[0].platform} devices ({options.strategy}, "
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
        batch = steps.update.forward.reviewer.counted(steps.update.calls, state, batch, rows)
    compiled = steps.train.lower(state, batch).compile()

    def run() -> dict[str, np.ndarray]:
        with numbers.scope():
            after, totals = compiled(state, batch)
        return named_leaves(jax.device_get(after)) | {"the metrics": np.concatenate(to_vectors(totals))}

    return compiled, run
