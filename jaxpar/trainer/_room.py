"""Keeps a trainer's steps within the memory of its devices."""

import os
from collections.abc import Callable
from typing import Any

import jax

from jaxpar import cluster
from jaxpar._errors import InputError
from jaxpar._host import host_memory
from jaxpar.auto import (
    Choice,
    Estimate,
    Search,
    Trial,
    bytes_on_a_device,
    explaining,
    first_choice,
    shortage,
    steps_for,
)
from jaxpar.backend import memory_stat
from jaxpar.parallel import Batch, Placement, form_of
from jaxpar.steps import (
    Forward,
    StepDescription,
    StepOptions,
    Steps,
    TrainState,
    Weights,
    built,
    initial_state,
    state_shapes,
)


class NoRoom(InputError):
    """No way to run a step fits the devices."""


def limit_of(options: StepOptions, placement: Placement) -> float | None:
    """The bytes that a step must keep within, alike on all hosts. With a named strategy, only `memory` sets any."""
    if options.strategy != "auto" and options.memory is None:
        return None
    limits = [*memory_stat(placement.own_devices, "bytes_limit"), options.memory]
    return min((limit for each in cluster.gather(limits) for limit in each if limit), default=None)


def first_steps(
    description: StepDescription, placement: Placement, weights: Weights, limit: float | None, eval_loss: Any = None
) -> Steps:
    """The steps that serve until there is a batch to choose by."""
    with description.options.numbers.scope():
        state = state_shapes(description, placement, weights)
    if limit is None:
        return Steps(description, placement, state, eval_loss)
    choice = first_choice(estimate := Estimate(Forward(description, placement), state), limit)
    if sum(estimate.given(choice).values()) > limit:
        raise NoRoom(f"The model doesn't fit. {shortage(Search(estimate, limit), choice, is_compiled=False)}")
    return steps_for(description, choice, placement.devices, weights, eval_loss)[0]


def built_to_fit(
    build: Callable[[], Any],
    describe: Callable[[Any], StepDescription],
    options: StepOptions,
    placement: Placement,
    limit: float | None,
) -> tuple[Any, str | None]:
    """Like `built`, in the slices that the first steps want if "auto" may split the model."""

    def placement_for(shapes: Any) -> Placement:
        description = describe(shapes)
        return first_steps(description, placement, description.architecture.weights_of(shapes), limit).forward.placement

    may_split = limit is not None and options.strategy == "auto" and len(placement.devices) > 1
    return built(build, placement, options.fsdp_axes, placement_for if may_split else None)


def first_state(steps: Steps, weights: Weights, options: StepOptions, *, owned: bool) -> TrainState:
    """`initial_state`, with an explanation if the devices can't hold it. `options` are those that the user gave."""
    description, placement = steps.forward.description, steps.forward.placement

    def estimate() -> Estimate:
        return Estimate(steps.forward, state_shapes(description, placement, weights), options=options)

    with options.numbers.scope(), explaining(estimate):
        return jax.block_until_ready(initial_state(description, placement, weights, owned=owned))


class Room:
    """Chooses how a trainer's steps run, once for each form of batch. All hosts call it together.

    Args:
        description: The step as the user has described it, with all that is left open.
    """

    def __init__(self, description: StepDescription, limit: float | None, eval_loss: Any = None) -> None:
        self.description, self.limit, self._eval_loss = description, limit, eval_loss
        self._fitting: set[Any] = set()

    def has_fitted(self, batch: Batch) -> bool:
        return form_of(batch) in self._fitting

    def chosen(self, steps: Steps, state: TrainState, batch: Batch, *, may_move: bool = True) -> tuple[Trial, str]:
        """The steps that fit a batch of these shapes, and what to say of that. Steps that fit earlier ones go first.

        Raises:
            NoRoom: If none fits.
        """
        present, options = Choice.of(steps.forward), self.description.options
        estimate = Estimate(steps.forward, state, batch, steps.calls, options)

        def prepared(choice: Choice) -> tuple[Steps, TrainState]:
            if choice == present:
                return steps, state
            return steps_for(self.description, choice, steps.forward.placement.devices, state.weights, self._eval_loss)

        free, on_host = map(min, zip(*cluster.gather(self._free(steps.forward.placement, state)), strict=True))
        choices = [x for x in estimate.choices() if may_move or x.group == present.group]
        choices = [x for x in choices if options.remat_level or estimate.on_the_host(x) <= on_host]
        search = Search(estimate, free, prepared, lambda size: max(cluster.gather(size)))
        trial = search.best(choices, present if self._fitting else None)
        if trial.size > free:
            raise NoRoom(f"The train step doesn't fit. {shortage(search, trial.choice)}")
        is_news = options.strategy == "auto" and (trial.choice != present or not self._fitting)
        self._fitting = {form_of(batch), *(self._fitting if trial.choice == present else ())}
        return trial, search.verdict(trial, choices) if is_news else ""

    def _free(self, placement: Placement, state: TrainState) -> tuple[float, float]:
        """The bytes for a step on each of this host's devices, and for what each keeps in the host's memory."""
        assert self.limit is not None
        limits, used = (memory_stat(placement.own_devices, name) for name in ("bytes_limit", "bytes_in_use"))
        # The rest of the program may hold arrays too, such as the model that the state was copied from.
        left = [x - y + bytes_on_a_device(state) for x, y in zip(limits, used, strict=False)]
        pinned = float(os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64)) * 2**30
        on_host = host_memory() / 2 / len(placement.own_devices)
        return min([self.limit, *left]), min(on_host, pinned) if placement.platform == "gpu" else on_host
