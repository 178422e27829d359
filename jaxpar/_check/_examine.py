"""All of `check` that needs several devices."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from jaxpar._backend._compiled import collectives_in, memory_of
from jaxpar._check._compare import compare_steps
from jaxpar._check._report import CheckReport, Outcome
from jaxpar._check._subject import Subject
from jaxpar.parallel._placement import Placement
from jaxpar.steps._compiled import Steps
from jaxpar.steps._precision import Precision
from jaxpar.steps._update import Update


def examine(subject: Subject, devices: Sequence[Any]) -> CheckReport:
    outcomes: tuple[Outcome, ...] = ()
    for phase in subject.phases:
        found = compare_steps(subject, phase, devices)
        prefix = "" if phase.name is None else f"phase {phase.name!r}: "
        outcomes += tuple(Outcome(prefix + outcome.comparison, outcome.fault) for outcome in found)
        if len(found) == 1:  # The step doesn't run.
            return CheckReport(outcomes)
    compiled = _real_step(subject, devices)
    setting = (
        f"of {subject.rows} rows on {len(devices)} {devices[0].platform} devices ({subject.strategy}, "
        f"{subject.precision}{'' if subject.has_optimizer else ', with no optimizer state'})"
    )
    kinds = Counter(collective.kind for collective in collectives_in(compiled.as_text(), len(devices)))
    return CheckReport(outcomes, setting, dict(kinds), memory_of(compiled))


def _real_step(subject: Subject, devices: Sequence[Any]) -> Any:
    """The step that a trainer would compile."""
    placement = Placement(subject.strategy, devices, subject.rows, subject.accumulate, subject.fsdp_group)
    forward, state = subject.start(placement, Precision(subject.precision, subject.matmul_precision), optimizes=True)
    steps = Steps(Update(forward, subject.phases, subject.ema, subject.after_step), state)
    batch = subject.batch(forward, *placement.layout.fill(subject.rows), placement.layout)
    return steps.train.lower(state, batch).compile()
