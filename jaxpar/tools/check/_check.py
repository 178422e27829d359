"""The public function."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxpar._activity import doing
from jaxpar._errors import InputError, check_count
from jaxpar.data import Collate, Sampler, as_source, schedule_for
from jaxpar.parallel import lanes_of
from jaxpar.steps import StepDescription, StepOptions, called, is_builder, takes_step_options
from jaxpar.tools.check._child import examine_in_child
from jaxpar.tools.check._examine import examine
from jaxpar.tools.check._loads import compare_loads, load
from jaxpar.tools.check._report import CheckReport
from jaxpar.tools.check._subject import Subject

_EMULATED, _MOST_EMULATED = 4, 64


@takes_step_options
def check(
    model: Any,
    loss: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    data: Any,
    *,
    optimizer: optax.GradientTransformation | Mapping[str, optax.GradientTransformation] | None = None,
    devices: int | None = None,
    step: int = 0,
    sampler: Sampler | None = None,
    collate: Collate | None = None,
    **options: Any,
) -> CheckReport:
    """Tests that one train step gives the same result on one device and several, padded and not, and loaded twice.

    The arguments are those of `Trainer` and `fit`. The optimizer, strategy and precision matter only for the reported
    collectives and memory. Each phase is compared from the starting weights. Nothing is trained or written.
    With `exact`, it also runs the whole step on one device and on several, and compares every bit.

    Args:
        devices: How many to compare with one. By default all of this process's, or 4 if it has one. If there are too
            few, CPU devices are emulated in a subprocess.
        step: The `ctx.step` to check at, for a loss whose terms start late.
    """
    chosen = StepOptions.of(options)
    check_count("step", step, 0)
    check_count("devices", devices, 2, optional=True)
    lanes_of(chosen.exact, devices or 1)
    no_optimizer = dict.fromkeys(loss, optax.identity()) if isinstance(loss, Mapping) else optax.identity()
    model = called(model) if is_builder(model) else model
    description = StepDescription.of(model, optimizer or no_optimizer, loss, chosen)
    source = as_source(data)
    schedule = schedule_for(source, chosen.batch_size, chosen.seed, shuffle=True, sampler=sampler)

    with doing("checking the model", patient=True):
        plans = schedule.plans(0, until_epoch=1)
        plan = next(plans)
        loads = compare_loads(source, plan, plans, schedule.seed, collate)
        rows = np.resize(np.arange(len(plan.indices)), plan.padded_rows)
        subject = Subject(
            dataclasses.replace(description, options=dataclasses.replace(chosen, batch_size=len(rows))),
            weights=jax.device_get(description.architecture.weights_of(model)),
            examples=jax.tree.map(lambda column: column[rows], load(source, plan, schedule.seed, collate)),
            step=int(step),
            has_optimizer=optimizer is not None,
        )
        if present := _present_devices(devices):
            report = examine(subject, present)
        elif (devices or 0) > _MOST_EMULATED:
            raise InputError(f"check emulates at most {_MOST_EMULATED} devices, not {devices}. Ask for fewer.")
        else:
            report = examine_in_child(subject, devices or _EMULATED)
    return dataclasses.replace(report, _outcomes=(loads, *report._outcomes))


def _present_devices(count: int | None) -> list[Any] | None:
    """Accelerators if there are enough, else emulated CPUs. A step on part of a job's devices needs its own process."""
    if jax.process_count() == 1:
        for platform in (None, "cpu"):
            with contextlib.suppress(RuntimeError):  # The CPU backend may be switched off.
                if len(devices := jax.devices(platform)) >= (count or 2):
                    return devices[:count]
    return None
