"""The choices that a step leaves open, and estimates of what each costs in time and in memory."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from jaxpar._jaxpr import LEVELS, Weighed
from jaxpar._trees import PyTree, named_leaves
from jaxpar.backend import chip_of
from jaxpar.parallel import Batch, Slicing, layout_of
from jaxpar.steps import Call, Forward, StepOptions, TrainState

_SHARE_OF_PEAK = 0.6  # What large products reach.
_SECONDS_PER_ARRAY = 2e-5  # For starting the kernels that use one weight, forwards and backwards.
_RECOMPUTING = {"light": "light recomputation", "full": "full recomputation", "host": "recomputation from the host"}


@dataclass(frozen=True)
class Choice:
    """One way to run a step. All ways give the same result.

    Attributes:
        group: Over how many devices each weight is split.
        level: The level of recomputation, or None for none.
        cuts: Into how many microbatches each device's rows are cut, if `accumulate` has left that open.
    """

    group: int = 1
    level: str | None = None
    cuts: int = 1

    @classmethod
    def of(cls, forward: Forward) -> "Choice":
        options = forward.options
        return cls(
            forward.placement.weight_parts, (options.remat_level or "full") if options.remat else None, forward.cuts
        )

    def settings(self, options: StepOptions, devices: int) -> dict[str, Any]:
        """The options that make this choice without `strategy="auto"`."""
        strategy = "fsdp" if self.group > 1 else "sharded"
        return {
            "strategy": strategy if options.strategy == "auto" else options.strategy,
            "fsdp_group": self.group if 1 < self.group < devices else options.fsdp_group if self.group > 1 else None,
            "remat": (options.remat or True) if self.level else options.remat,
            "remat_level": self.level,
            "accumulate": options.accumulate or self.cuts,
        }

    def __str__(self) -> str:
        split = f"weights split over {self.group} devices" if self.group > 1 else "whole weights"
        cut = f"{self.cuts} microbatches" if self.cuts > 1 else None
        return ", ".join(filter(None, [split, _RECOMPUTING.get(self.level or ""), cut]))


@dataclass(frozen=True)
class _Row:
    """What one row costs in one of the user's functions."""

    weighed: Weighed
    rows: int

    def total(self, name: str) -> float:
        return self.weighed.totals[name] / self.rows

    def memory(self, level: str | None) -> tuple[float, float]:
        """The bytes that are kept for the backward pass, and the most that it needs besides at one time."""
        passing = self.weighed.passing / self.rows
        if level is None:
            return self.total("kept"), passing
        division = self.weighed.divided(for_host=level == "host")
        kept = {"light": self.total("products") + division.between / self.rows, "full": division.between / self.rows}
        return kept.get(level, 0), division.largest / self.rows + passing

    @property
    def on_the_host(self) -> float:
        return self.weighed.divided(for_host=True).between / self.rows

    def flops(self, level: str | None) -> float:
        again = self.total("flops") - (self.total("flops_of_products") if level == "light" else 0) if level else 0
        return self.total("flops") + self.total("backward_flops") + again


class Estimate:
    """Knows the step of `forward` from its surveys. With no `batch`, it knows only the state.

    Attributes:
        rows: Those that one device computes at a time, if no choice cuts them.
        size: A factor on the size of an example.
    """

    def __init__(
        self,
        forward: Forward,
        state: TrainState,
        batch: Batch | None = None,
        calls: Sequence[Call] = (),
        options: StepOptions | None = None,
    ) -> None:
        """`options` are those that the user gave, if `forward` has made a choice already."""
        self.forward, self.state, self.batch, self.options = forward, state, batch, options or forward.options
        self.layout, self.size = forward.placement.layout if batch is None else layout_of(batch), 1.0
        self.chip, self.trains = chip_of(forward.placement.devices[0]), all(call.training for call in calls)
        surveys = [] if batch is None else [forward.reviewer.survey(call, state, batch) for call in calls]
        self._is_divisible = batch is not None and forward.reviewer.may_cut(calls, state, batch)
        learners = [forward.description.phases[x.phase].learners.names if x.training else () for x in calls]
        self._rows = [_Row(x.weigh(y), x.rows) for x, y in zip(surveys, learners, strict=True) if x.weigh]
        self._parts: dict[int, dict[str, int]] = {}
        self._width = width = np.dtype(forward.precision.compute_type or "float32").itemsize
        self._weights = [x.size * width for x in (state.params | state.frozen).values()]  # In the compute type.
        self._learning = sum(x.size * width for x in state.params.values())

    @property
    def rows(self) -> int:
        return self.layout.by_lane.device_share

    def changed(self, *, size: float = 1.0, **layout: int) -> "Estimate":
        """The estimate for examples of another size, another `batch_size`, or another number of `devices`."""
        other = copy.copy(self)
        other.layout, other.size = replace(self.layout, **layout), size
        return other

    def choices(self, options: StepOptions | None = None) -> list[Choice]:
        """All that the options leave open and that can't change the result, from the cheapest."""
        options, devices = options or self.options, self.layout.devices
        is_open = options.strategy == "auto"
        groups = [x for x in range(1, devices + 1) if devices % x == 0]
        if not is_open or options.fsdp_group:
            groups = [min(options.fsdp_group or devices, devices) if options.splits else 1]
        # An exact run's bits depend on its recomputation and on its microbatches.
        is_open &= options.exact is None and bool(self._rows) and self.trains
        levels: list[str | None] = [x for x in LEVELS if x != "host" or self.forward.placement.platform != "cpu"]
        if options.remat is not None:
            levels = [options.remat_level or "full"] if options.remat else [None]
        elif is_open:
            levels = [None, *([options.remat_level] if options.remat_level else levels)]
        else:
            levels = [None]
        cuts = {1}
        if is_open and options.accumulate is None and self._is_divisible:
            cuts = {self.layout.cut(2**power).microbatches for power in range(self.rows.bit_length() + 1)}
        return sorted((Choice(x, y, z) for x in groups for y in levels for z in sorted(cuts)), key=self.seconds)

    def held(self, group: int) -> dict[str, int]:
        """The bytes of the state on one device, by its parts."""
        if group not in self._parts:
            state, mesh = self.state, AbstractMesh((group,), ("group",))
            slicing = Slicing.of(state.weights, self.forward.description.fsdp_axes, mesh)
            parts = {"weights": (state.params, state.stats), "frozen weights": state.frozen}
            self._parts[group] = {
                part: sum(
                    x.size * x.dtype.itemsize // (1 if slicing.axis(x.shape, name) is None else group)
                    for name, x in named_leaves(arrays).items()
                )
                for part, arrays in (parts | {"optimizer": state.opt_state, "average": state.ema}).items()
            }
        return self._parts[group]

    def given(self, choice: Choice) -> dict[str, int]:
        """The bytes of the step's arguments on one device. Unlike the temporaries, they are known."""
        fields = jax.tree.leaves(self.batch)
        example = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in fields) * self.size
        return self.held(choice.group) | {"batch": round(example * self.layout.device_slots)}

    def temporaries(self, choice: Choice) -> dict[str, float]:
        rows, is_exact = self.rows / choice.cuts * self.size, self.options.exact is not None
        kept, passing = max((row.memory(choice.level) for row in self._rows), key=sum, default=(0, 0))
        gradients = self.held(choice.group)["weights"] * self.trains
        # A gathered weight, the next one, and a gradient that isn't scattered yet.
        copies = 3 * self._width * max((row.weighed.weight for row in self._rows), default=0) * (choice.group > 1)
        if choice.group == 1 and choice.level is None and self.forward.precision.compute_type and self.trains:
            copies = self._learning  # Their casts are kept for the backward pass.
        sums = gradients if choice.cuts * self.layout.microbatches > 1 or is_exact else 0
        # The gradients come as the activations go, so the larger of the two counts.
        rest = max(gradients - kept * rows, 0) + sums
        return {"activations": (kept + passing) * rows, "gradients": rest, "copies of weights": copies}

    def on_the_host(self, choice: Choice) -> float:
        """The bytes that one device keeps in its host's memory."""
        each = (row.on_the_host for row in self._rows if choice.level == "host")
        return max(each, default=0.0) * self.rows / choice.cuts * self.size

    def seconds(self, choice: Choice) -> float:
        """A step's cost: its products, its use of the device's memory and its exchanges, with none overlapped."""
        chip, group, again = self.chip, choice.group, bool(choice.level)
        rows, turns = self.layout.device_slots, self.layout.microbatches * choice.cuts
        weights, learning, arrays = sum(self._weights), self._learning, len(self._weights)
        products = rows * sum(row.flops(choice.level) for row in self._rows) / (_SHARE_OF_PEAK * chip.peak)
        # Activations are written and read in each pass. Each microbatch reads the weights, and adds its gradients.
        moved = rows * sum(row.total("kept") for row in self._rows) * (6 + 2 * again) + turns * weights * (2 + again)
        moved += turns * 2 * self.held(group)["weights"] if turns > 1 else 0
        seconds = products + moved / chip.bandwidth + turns * arrays * _SECONDS_PER_ARRAY
        seconds += turns * chip.exchange(2 * weights + learning, 3 * arrays, group)
        across = chip.exchange(2 * learning / group, 0, self.layout.devices // group, stride=group)
        return (
            seconds + across * (turns if group > 1 else 1) + 2 * self.on_the_host(choice) * choice.cuts / chip.to_host
        )


def bytes_on_a_device(tree: PyTree) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
