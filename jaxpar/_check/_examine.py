"""All of `check` that needs several devices."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import optax

from jaxpar._check._compare import compare_steps
from jaxpar._check._report import CheckReport
from jaxpar._check._subject import Subject
from jaxpar.parallel._strategy import Strategy
from jaxpar.steps._compiled import Steps
from jaxpar.steps._precision import Precision

_COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")


def examine(subject: Subject, devices: Sequence[Any]) -> CheckReport:
    outcomes = tuple(compare_steps(subject, devices))
    if len(outcomes) == 1:  # The step doesn't run.
        return CheckReport(outcomes)
    compiled = _real_step(subject, devices)
    memory = compiled.memory_analysis()
    setting = (
        f"of {subject.rows} rows on {len(devices)} {devices[0].platform} devices ({subject.strategy}, "
        f"{subject.precision}{'' if subject.optimizer else ', with no optimizer state'})"
    )
    return CheckReport(
        outcomes,
        setting,
        dict(Counter(_COLLECTIVE.findall(compiled.as_text()))),
        memory
        and memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        + memory.temp_size_in_bytes
        - memory.alias_size_in_bytes,
    )


def _real_step(subject: Subject, devices: Sequence[Any]) -> Any:
    """The step that a trainer would compile."""
    strategy = Strategy(subject.strategy, devices, subject.rows, subject.accumulate)
    optimizer = subject.optimizer or optax.identity()
    forward, state = subject.start(strategy, Precision(subject.precision), optimizer)
    steps = Steps(forward, state, optimizer, loss=subject.loss, eval_loss=subject.loss, ema=None)
    batch = subject.batch(forward, *strategy.layout.fill(subject.rows), strategy.layout)
    return steps.train.lower(state, batch).compile()
