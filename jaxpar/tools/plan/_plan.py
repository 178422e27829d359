"""The function `plan`, and the `Plan` that it returns."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxpar._errors import InputError, check_choice, in_units
from jaxpar._trees import PyTree
from jaxpar.auto import Estimate, Search, Trial, bytes_on_a_device, shortage, steps_for
from jaxpar.backend import (
    Collective,
    Hardware,
    absent_devices,
    collectives_in,
    compiled_from,
    cycles_in,
    flops_of,
    memory_of,
    planned_for,
)
from jaxpar.data import Collate, Sampler, Schedule, as_source, load_examples, schedule_for, training_source
from jaxpar.lm import steps_of_generate
from jaxpar.parallel import count_of
from jaxpar.steps import Call, Forward, StepDescription, StepOptions, shapes_of, state_shapes, takes_step_options


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What the compiler says of one train step. It prints as a table. Sizes are bytes on each device.

    Attributes:
        memory: The bytes by what takes them. "temporaries" are activations, gradients and gathered weights. A loss that
            crosses rows gets a short batch unpadded, and what that step needs beyond the others is listed too.
        available: What JAX may use of a device, or else `memory=`.
        settings: How the step runs, as arguments of `Trainer`. Under "auto", they are its choice.
        cost: The estimate in seconds by which "auto" compares its choices.
        on_the_host: What a device keeps in its host's memory.
        other_steps: The bytes that "evaluation" and "generation" need, with the state, if they were asked for.
        traffic: Each collective, with its `kind`, its `arrays`, its `group` of devices, the `times` that it runs in a
            step, and the bytes that a device has `sent` for it by then.
        flops: The FLOPs of a step's products and convolutions, on all devices together.
        cycles: A TPU compiler's estimate for a step's computation, without its collectives. None for a GPU.
    """

    hardware: str
    memory: dict[str, int]
    available: int
    settings: dict[str, Any]
    cost: float
    on_the_host: int
    other_steps: dict[str, int]
    traffic: tuple[Collective, ...]
    flops: float
    cycles: int | None
    _setting: str
    _verdict: str
    _peak: float

    @property
    def memory_per_device(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return max([self.memory_per_device, *self.other_steps.values()]) <= self.available

    @property
    def collectives(self) -> dict[str, int]:
        """How many of each kind run in a step, such as {"all-reduce": 3}."""
        counts: Counter[str] = Counter()
        for collective in self.traffic:
            counts[collective.kind] += collective.times
        return dict(sorted(counts.items()))

    def __repr__(self) -> str:
        lines = [f"A train step on {self.hardware}: {self._setting}.", "These are compiled figures, not timings.", ""]
        lines.append("Memory on each device")
        sizes = {**self.memory, "total": self.memory_per_device, "available": self.available}
        sizes |= {f"total for {name}": size for name, size in self.other_steps.items()}
        sizes["on the host"] = self.on_the_host
        lines += [f"  {name:<24}{in_units(size):>14}" for name, size in sizes.items() if size]
        lines.append(self._verdict)
        if self.traffic:
            lines += ["", f"{'Collectives':<22}{'in a step':>10}{'devices':>10}{'each sends':>14}"]
        for kind, group in sorted({(each.kind, each.group) for each in self.traffic}):
            alike = [each for each in self.traffic if (each.kind, each.group) == (kind, group)]
            times, sent = sum(each.times for each in alike), sum(each.sent for each in alike)
            lines.append(f"  {kind:<20}{times:>10,}{group:>10,}{in_units(sent):>14}")
        floor = _rounded(1000 * self.flops / self._peak)
        lines += [
            "",
            f"A step has {_rounded(self.flops / 1e12)} TFLOP, which take {floor} ms at the chips' bfloat16 peak.",
        ]
        return "\n".join(lines)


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
    val: Any = None,
    eval_loss: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    generate: Mapping[str, Any] | None = None,
    **options: Any,
) -> Plan:
    """Compiles the train step with XLA's real compiler for hardware that needn't be here. Nothing is run.

    The other arguments are those of `Trainer` and `fit`. Give the model as a function, and no weight is made.

    Args:
        data: Only its first example is read. With `collate`, the first batch is, since that decides the shapes.
        hardware: A chip and a count, such as "h100:8", "a100:1024" or "v5e:16".
        val: Data to count the evaluation step for.
        generate: `{"prompts": ..., "max_tokens": ...}`, and perhaps "beams" and "batch_size", to count the steps of
            `jaxpar.lm.generate(trainer, ...)`.
    """
    step, target = StepOptions.of(options), Hardware.parse(hardware)
    placement, numbers = step.placement(absent_devices(target)), step.numbers
    source = training_source(data, sampler=sampler, alone=True)
    schedule = schedule_for(source, step.batch_size, step.seed, shuffle=False, sampler=sampler)
    rows, examples = _first_rows(source, schedule, collate)

    model = shapes_of(model)
    description = StepDescription.of(model, optimizer, loss, step)
    description.require_parameters()
    weights, available = description.architecture.weights_of(model), int(step.memory or target.chip.available)
    with numbers.scope(), contextlib.ExitStack() as stack:
        stack.callback(planned_for.reset, planned_for.set(placement.platform))
        forward, calls = Forward(description, placement), [phase.call for phase in description.phases]
        state = state_shapes(description, placement, weights)
        batch = forward.reviewer.counted(calls, state, placement.batch_shapes(examples, rows), rows)
        estimate = Estimate(forward, state, batch, calls)
        search = Search(estimate, available, lambda x: steps_for(description, x, placement.devices, weights, eval_loss))
        trial = search.best(choices := estimate.choices())
        memory = estimate.given(trial.choice)
        memory["temporaries"] = max(trial.size - sum(memory.values()), 0)
        if trial.compiled and (short := _short_rows(schedule, rows)) and count_of(batch):
            more = _size_of(trial, trial.steps.train, trial.steps.calls, examples, rows, short) - trial.size
            memory |= {"more for a short batch": more} if more > 0 else {}
        others = _other_steps(trial, model, val, collate, generate)

    text, placement = trial.compiled.as_text() if trial.compiled else "", trial.steps.forward.placement
    placement.slicing(weights, description.fsdp_axes).warn_of_uneven(weights)
    if trial.size > available:
        verdict = f"It doesn't fit. {shortage(search, trial.choice, is_compiled=bool(trial.compiled))}"
    elif large := [x for x, size in (others | {"a short batch": sum(memory.values())}).items() if size > available]:
        verdict = f"The train step fits, but {large[0]} doesn't. Give that a smaller batch_size."
    else:
        verdict = f"It fits. {search.verdict(trial, choices)}" if step.strategy == "auto" else "It fits."
    return Plan(
        hardware=str(target),
        memory=memory,
        available=available,
        settings=trial.choice.settings(step, target.count),
        cost=estimate.seconds(trial.choice),
        on_the_host=trial.compiled.memory_analysis().host_temp_size_in_bytes if trial.compiled else 0,
        other_steps=others,
        traffic=tuple(collectives_in(text, target.count)),
        flops=flops_of(trial.traced.jaxpr),
        cycles=cycles_in(text) or None,
        _setting=f"{placement.strategy}, {numbers.describe(placement.platform)}, {placement.describe(rows)}",
        _verdict=verdict,
        _peak=target.chip.peak * target.count,
    )


def _size_of(trial: Trial, step: Any, calls: Sequence[Call], examples: PyTree, rows: int, real: int, *more: Any) -> int:
    """The bytes that one of the trial's steps needs for such a batch, with all of the state on the devices."""
    forward = trial.steps.forward
    batch = forward.reviewer.counted(calls, trial.state, forward.placement.batch_shapes(examples, rows), real)
    compiled = compiled_from(step.lower(trial.state, batch, *more))
    # A step takes only the arrays that it reads.
    return (
        memory_of(compiled)
        - compiled.memory_analysis().argument_size_in_bytes
        + bytes_on_a_device((trial.state, batch))
    )


def _other_steps(trial: Trial, model: Any, val: Any, collate: Collate | None, generate: Any) -> dict[str, int]:
    steps, sizes = trial.steps, dict[str, int]()
    layout = steps.forward.placement.layout
    if val is not None:
        source = as_source(val)
        rows, examples = _first_rows(source, schedule_for(source, layout.batch_size, 0), collate)
        sizes["evaluation"] = _size_of(trial, steps.score, steps.eval_calls, examples, rows, rows)
    if generate is not None:
        for name in generate:
            check_choice("key of generate", name, ("prompts", "max_tokens", "beams", "batch_size"))
        if not {"prompts", "max_tokens"} <= set(generate):
            raise InputError('generate needs "prompts" and "max_tokens", as jaxpar.lm.generate does.')
        for fn, data, rows in steps_of_generate(model, layout, **generate):
            step, call = steps.predict(fn)
            size = _size_of(trial, step, [call], data, rows, rows, jax.ShapeDtypeStruct((), np.uint32))
            sizes["generation"] = max(size, sizes.get("generation", 0))
    return sizes


def _first_rows(source: Any, schedule: Schedule, collate: Collate | None) -> tuple[int, PyTree]:
    """Returns the number of rows in the first step, padding included, and enough examples to show their shapes."""
    if (first := next(schedule.picks(0, until_epoch=1), None)) is None:
        raise InputError("The data gives no batch. Check the data, and the sampler.")
    some = first if collate else dataclasses.replace(first, indices=first.indices[:1], positions=first.positions[:1])
    return first.padded_rows, load_examples(source, some, schedule.seed, collate)


def _short_rows(schedule: Schedule, rows: int) -> int:
    """The most rows that a short step has, or 0. An iterable's last step may have any number."""
    counts = schedule.row_counts(0) or (() if schedule.is_endless else [rows - 1])
    return max((count for count in counts if count < rows), default=0)


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 1000 else f"{number:.4g}"
