"""The public function."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxpar._errors import InputError
from jaxpar._trees import PyTree
from jaxpar.backend import Hardware, absent_devices, collectives_in, cycles_in, flops_of, memory_of
from jaxpar.data import Collate, Sampler, Schedule, as_source, schedule_for
from jaxpar.parallel import count_of
from jaxpar.steps import StepDescription, StepOptions, Steps, shapes_of, state_shapes, takes_step_options
from jaxpar.tools.check import load
from jaxpar.tools.plan._report import Plan


@takes_step_options
def plan(
    model: Any,
    optimizer: optax.GradientTransformation | Mapping[str, optax.GradientTransformation],
    loss: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    data: Any,
    *,
    hardware: str,
    sampler: Sampler | None = None,
    collate: Collate | None = None,
    **options: Any,
) -> Plan:
    """Compiles the train step with XLA's real compiler for hardware that needn't be here. Nothing is run.

    The other arguments are those of `Trainer` and `fit`. Give the model as a function, and no weight is made.

    Args:
        data: Only its first example is read. With `collate`, the first batch is, since that decides the shapes.
        hardware: A chip and a count, such as "h100:8", "a100:1024" or "v5e:16".
    """
    step, target = StepOptions.of(options), Hardware.parse(hardware)
    placement, numbers, source = step.placement(absent_devices(target)), step.numbers, as_source(data)
    schedule = schedule_for(source, step.batch_size, step.seed, shuffle=False, sampler=sampler)
    rows, examples = _first_rows(source, schedule, collate)

    model = shapes_of(model)
    description = StepDescription.of(model, optimizer, loss, step)
    description.require_parameters()
    with numbers.scope():
        state = state_shapes(description, placement, description.architecture.weights_of(model))
        batch, steps = placement.batch_shapes(examples, rows), Steps(description, placement, state)
        counted = functools.partial(steps.update.forward.reviewer.counted, steps.update.calls, state, batch)
        traced = steps.train.trace(state, counted(rows))
        compiled = traced.lower().compile()
        text, total, for_short = compiled.as_text(), memory_of(compiled), 0
        if (short := _short_rows(schedule, rows)) and count_of(counted(short)):
            for_short = memory_of(steps.train.lower(state, counted(short)).compile()) - total

    parts = {"weights": (state.params, state.stats), "frozen weights": state.frozen, "optimizer": state.opt_state}
    memory = {name: _bytes_on_a_device(part) for name, part in (parts | {"average": state.ema, "batch": batch}).items()}
    memory["temporaries"] = max(total - sum(memory.values()), 0)
    return Plan(
        hardware=str(target),
        memory=memory | ({"more for a short batch": for_short} if for_short > 0 else {}),
        available=target.chip.available,
        traffic=tuple(collectives_in(text, target.count)),
        flops=flops_of(traced.jaxpr),
        cycles=cycles_in(text) or None,
        _setting=f"{placement.strategy}, {numbers.describe(placement.platform)}, {placement.describe(rows)}",
        _peak=target.chip.peak * target.count,
    )


def _first_rows(source: Any, schedule: Schedule, collate: Collate | None) -> tuple[int, PyTree]:
    """The rows of the first step, padding included, and some of them."""
    if (first := next(schedule.plans(0, until_epoch=1), None)) is None:
        raise InputError("The data gives no batch. Check the data, and the sampler.")
    some = first if collate else dataclasses.replace(first, indices=first.indices[:1], positions=first.positions[:1])
    return first.padded_rows, load(source, some, schedule.seed, collate)


def _short_rows(schedule: Schedule, rows: int) -> int:
    """The most rows that a short step has, or 0. An iterable's last step may have any number."""
    counts = schedule.row_counts(0) or (() if schedule.is_endless else [rows - 1])
    return max((count for count in counts if count < rows), default=0)


def _bytes_on_a_device(tree: PyTree) -> int:
    return sum(int(np.prod(x.sharding.shard_shape(x.shape))) * x.dtype.itemsize for x in jax.tree.leaves(tree))
