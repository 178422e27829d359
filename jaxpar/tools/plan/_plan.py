"""The function `plan`, and the `Plan` that it returns."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxpar._errors import InputError
from jaxpar._trees import PyTree
from jaxpar.backend import Collective, Hardware, absent_devices, collectives_in, cycles_in, flops_of, memory_of
from jaxpar.data import Collate, Sampler, Schedule, load_examples, schedule_for, training_source
from jaxpar.parallel import count_of
from jaxpar.steps import StepDescription, StepOptions, Steps, shapes_of, state_shapes, takes_step_options


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What the compiler says of one train step. It prints as a table. Sizes are bytes on each device.

    Attributes:
        memory: The bytes by what takes them. "temporaries" are activations, gradients and gathered weights. A loss that
            crosses rows gets a short batch unpadded, and what that step needs beyond the others is listed too.
        available: What JAX may use of a device.
        traffic: Each collective, with its `kind`, its `arrays`, its `group` of devices, the `times` that it runs in a
            step, and the bytes that a device has `sent` for it by then.
        flops: The FLOPs of a step's products and convolutions, on all devices together.
        cycles: A TPU compiler's estimate for a step's computation, without its collectives. None for a GPU.
    """

    hardware: str
    memory: dict[str, int]
    available: int
    traffic: tuple[Collective, ...]
    flops: float
    cycles: int | None
    _setting: str
    _peak: float

    @property
    def memory_per_device(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.memory_per_device <= self.available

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
        lines += [f"  {name:<24}{_size(size):>14}" for name, size in sizes.items() if size]
        lines.append("It fits." if self.fits else f"It doesn't fit. {self._advice()}")
        if self.traffic:
            lines += ["", f"{'Collectives':<22}{'in a step':>10}{'devices':>10}{'each sends':>14}"]
        for kind, group in sorted({(each.kind, each.group) for each in self.traffic}):
            alike = [each for each in self.traffic if (each.kind, each.group) == (kind, group)]
            times, sent = sum(each.times for each in alike), sum(each.sent for each in alike)
            lines.append(f"  {kind:<20}{times:>10,}{group:>10,}{_size(sent):>14}")
        floor = _rounded(1000 * self.flops / self._peak)
        lines += [
            "",
            f"A step has {_rounded(self.flops / 1e12)} TFLOP, which take {floor} ms at the chips' bfloat16 peak.",
        ]
        return "\n".join(lines)

    def _advice(self) -> str:
        if 2 * (self.memory["temporaries"] + self.memory["batch"]) > self.memory_per_device:
            return 'Try precision="bfloat16", remat, a higher accumulate or a smaller batch.'
        return 'Try strategy="fsdp", on more devices or in larger groups.'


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
    placement, numbers = step.placement(absent_devices(target)), step.numbers
    source = training_source(data, sampler=sampler, alone=True)
    schedule = schedule_for(source, step.batch_size, step.seed, shuffle=False, sampler=sampler)
    rows, examples = _first_rows(source, schedule, collate)

    model = shapes_of(model)
    description = StepDescription.of(model, optimizer, loss, step)
    description.require_parameters()
    with numbers.scope():
        state = state_shapes(description, placement, description.architecture.weights_of(model))
        batch, steps = placement.batch_shapes(examples, rows), Steps(description, placement, state)
        counted = functools.partial(steps.forward.reviewer.counted, steps.calls, state, batch)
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
    """Returns the number of rows in the first step, padding included, and enough examples to show their shapes."""
    if (first := next(schedule.picks(0, until_epoch=1), None)) is None:
        raise InputError("The data gives no batch. Check the data, and the sampler.")
    some = first if collate else dataclasses.replace(first, indices=first.indices[:1], positions=first.positions[:1])
    return first.padded_rows, load_examples(source, some, schedule.seed, collate)


def _short_rows(schedule: Schedule, rows: int) -> int:
    """The most rows that a short step has, or 0. An iterable's last step may have any number."""
    counts = schedule.row_counts(0) or (() if schedule.is_endless else [rows - 1])
    return max((count for count in counts if count < rows), default=0)


def _bytes_on_a_device(tree: PyTree) -> int:
    return sum(int(np.prod(x.sharding.shard_shape(x.shape))) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 1000 else f"{number:.4g}"


def _size(size: int) -> str:
    unit, name = next(
        (unit, name) for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if size >= unit or unit == 1e3
    )
    return f"{size / unit:,.2f} {name}"
