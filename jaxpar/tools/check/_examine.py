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
from jaxpar.parallel import Placement
from jaxpar.steps import Precision, Steps, Update
from jaxpar.tools.check._compare import compare_steps
from jaxpar.tools.check._report import CheckReport, Outcome
from jaxpar.tools.check._subject import Subject


def examine(subject: Subject, devices: Sequence[Any]) -> CheckReport:
    outcomes: tuple[Outcome, ...] = ()
    for phase in subject.phases:
        found = compare_steps(subject, phase, devices)
        prefix = "" if phase.name is None else f"phase {phase.name!r}: "
        outcomes += tuple(Outcome(prefix + outcome.comparison, outcome.fault) for outcome in found)
        if len(found) == 1:  # The step doesn't run.
            return CheckReport(outcomes)
    devices = devices[: subject.exact.lanes] if subject.exact else devices
    try:
        compiled, run = _real_step(subject, devices)
    except InputError as error:
        return CheckReport((*outcomes, Outcome("an exact step" if subject.exact else "the whole step", str(error))))
    if subject.exact:
        outcomes += (_compare_bits(_real_step(subject, devices[:1])[1](), run(), len(devices)),)
    setting = (
        f"of {subject.rows} rows on {len(devices)} {devices[0].platform} devices ({subject.strategy}, "
        f"{subject.precision}{'' if subject.has_optimizer else ', with no optimizer state'})"
    )
    kinds = Counter(collective.kind for collective in collectives_in(compiled.as_text(), len(devices)))
    return CheckReport(outcomes, setting, dict(kinds), memory_of(compiled))


def _compare_bits(one: dict[str, np.ndarray], several: dict[str, np.ndarray], devices: int) -> Outcome:
    names = [name for name in one if one[name].tobytes() != several[name].tobytes()]
    fault = f"One step leaves other bits in {shorten(names)}. Look for a callback or a custom kernel in the model."
    return Outcome(f"an exact step on one device against {devices}, bit for bit", fault if names else None)


def _real_step(subject: Subject, devices: Sequence[Any]) -> tuple[Any, Callable[[], dict[str, np.ndarray]]]:
    """The step that a trainer would compile, and a function that runs it once."""
    placement = Placement(
        subject.strategy, devices, subject.rows, subject.accumulate, subject.fsdp_group, subject.exact
    )
    forward, state = subject.start(placement, Precision(subject.precision, subject.matmul_precision), optimizes=True)
    steps = Steps(Update(forward, subject.phases, subject.ema, subject.after_step), state)
    batch = subject.batch(forward, *placement.layout.fill(subject.rows), placement.layout)
    with forward.precision.scope():
        batch = forward.reviewer.counted(steps.update.calls, state, batch, subject.rows)
    compiled = steps.train.lower(state, batch).compile()

    def run() -> dict[str, np.ndarray]:
        with forward.precision.scope():
            after, totals = compiled(state, batch)
        return named_leaves(jax.device_get(after)) | {"the metrics": np.concatenate(to_vectors(totals))}

    return compiled, run
