"""The public function."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxpar._activity import doing
from jaxpar._errors import InputError, check_choice, check_count
from jaxpar.data import Collate, Sampler, as_source, schedule_for
from jaxpar.nn import parts_named
from jaxpar.parallel import STRATEGIES, Exact, lanes_of
from jaxpar.steps import Ema, Precision, as_hook, is_builder, take_apart
from jaxpar.tools.check._child import examine_in_child
from jaxpar.tools.check._examine import examine
from jaxpar.tools.check._loads import compare_loads, load
from jaxpar.tools.check._report import CheckReport
from jaxpar.tools.check._subject import Subject

_EMULATED, _MOST_EMULATED = 4, 64


def check(
    model: Any,
    loss: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    data: Any,
    *,
    batch_size: int,
    optimizer: optax.GradientTransformation | Mapping[str, optax.GradientTransformation] | None = None,
    devices: int | None = None,
    strategy: str = "sharded",
    fsdp_group: int | None = None,
    exact: Exact | None = None,
    precision: str = "float32",
    matmul_precision: str | None = None,
    remat: str | Sequence[str] | None = None,
    accumulate: int = 1,
    seed: int = 0,
    step: int = 0,
    trainable: Any = None,
    ema: Ema | None = None,
    after_step: Callable[..., Any] | None = None,
    scalars: Mapping[str, float] | None = None,
    sampler: Sampler | None = None,
    collate: Collate | None = None,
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
    for name, value, least in (("batch_size", batch_size, 1), ("accumulate", accumulate, 1), ("step", step, 0)):
        check_count(name, value, least)
    check_count("seed", seed, 0)
    check_count("devices", devices, 2, optional=True)
    check_choice("strategy", strategy, STRATEGIES)
    lanes_of(exact, devices or 1)
    no_optimizer = dict.fromkeys(loss, optax.identity()) if isinstance(loss, Mapping) else optax.identity()
    model = model() if is_builder(model) else model
    architecture, phases = take_apart(model, optimizer or no_optimizer, loss, trainable)
    source = as_source(data)
    schedule = schedule_for(source, int(batch_size), int(seed), shuffle=True, sampler=sampler)

    with doing("checking the model", patient=True):
        plans = schedule.plans(0, until_epoch=1)
        plan = next(plans)
        loads = compare_loads(source, plan, plans, schedule.seed, collate)
        rows = np.resize(np.arange(len(plan.indices)), plan.padded_rows)
        subject = Subject(
            architecture=architecture,
            weights=jax.device_get(architecture.weights_of(model)),
            phases=phases,
            has_optimizer=optimizer is not None,
            ema=ema,
            after_step=as_hook(after_step),
            examples=jax.tree.map(lambda column: column[rows], load(source, plan, schedule.seed, collate)),
            rows=len(rows),
            strategy=strategy,
            fsdp_group=fsdp_group,
            exact=exact,
            precision=Precision(precision, matmul_precision).name,
            matmul_precision=matmul_precision,
            remat=parts_named(remat, model, architecture.weights_of(model)),
            accumulate=int(accumulate),
            seed=schedule.seed,
            step=int(step),
            scalars=dict(scalars or {}),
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
