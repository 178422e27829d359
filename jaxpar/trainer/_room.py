"""Keeps a trainer's steps within the memory of its devices, and explains a step that has run out of it."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax

from jaxpar import cluster
from jaxpar._errors import InputError
from jaxpar._host import host_memory
from jaxpar.auto import Choice, Estimate, Search, bytes_on_a_device, explained, first_choice, shortage, steps_for
from jaxpar.backend import is_out_of_memory, memory_stat
from jaxpar.parallel import Batch, Placement, form_of
from jaxpar.steps import (
    Call,
    Forward,
    StepDescription,
    StepOptions,
    Steps,
    TrainState,
    Weights,
    initial_state,
    state_shapes,
)

if TYPE_CHECKING:
    from jaxpar.trainer._engine import Engine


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
        raise InputError(f"The model doesn't fit. {shortage(Search(estimate, limit), choice, is_compiled=False)}")
    return steps_for(description, choice, placement.devices, weights, eval_loss)[0]


def first_state(steps: Steps, weights: Weights, options: StepOptions, *, owned: bool) -> TrainState:
    """`initial_state`, with an explanation if the devices can't hold it. `options` are those that the user gave."""
    description, placement = steps.forward.description, steps.forward.placement
    with options.numbers.scope():
        try:
            return jax.block_until_ready(initial_state(description, placement, weights, owned=owned))
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            estimate = Estimate(steps.forward, state_shapes(description, placement, weights), options=options)
            raise explained(estimate, Choice.of(steps), error) from error


class Room:
    """Chooses how an engine's steps run, once for each form of batch. All hosts call it together.

    Args:
        description: The step as the user has described it, with all that is left open.
    """

    def __init__(self, description: StepDescription, limit: float | None, eval_loss: Any = None) -> None:
        self.description, self.limit, self._eval_loss = description, limit, eval_loss
        self._fitting: set[Any] = set()
        self._has_looked = False

    def lacks(self, batch: Batch) -> bool:
        """Whether it is yet to be seen that the train step fits such a host's batch."""
        return self.limit is not None and form_of(batch) not in self._fitting

    def make_for(self, engine: "Engine", batch: Batch, *, is_own_loop: bool = False) -> None:
        """Gives the engine train steps that fit such a batch. Once some fit, it keeps them if they fit this one too.

        A loop of the user's own may only evaluate, so nothing is refused there. It may also hold the state already.
        """
        if not self.lacks(batch) or (is_own_loop and self._has_looked):
            return
        self._has_looked = True
        present, state, shapes = Choice.of(engine.steps), engine.state.shapes(), engine.shapes_of(batch)
        with engine.precision.scope():
            if is_own_loop and any(engine.reviewer.survey(x, state, shapes).error for x in engine.steps.calls):
                return
            estimate = Estimate(engine.steps.forward, state, shapes, engine.steps.calls, self.description.options)

        def prepared(choice: Choice) -> tuple[Steps, TrainState]:
            if choice == present:
                return engine.steps, state
            return steps_for(self.description, choice, engine.placement.devices, state.weights, self._eval_loss)

        free, on_host = (min(each) for each in zip(*cluster.gather(self._free(engine)), strict=True))
        may_move = not (is_own_loop and max(cluster.gather(engine.state_is_lent)))
        choices = [
            choice
            for choice in estimate.choices()
            if (may_move or choice.group == present.group)
            and (estimate.on_the_host(choice) <= on_host or self.description.options.remat_level)
        ]
        search = Search(estimate, free, prepared, lambda size: max(cluster.gather(size)))
        trial = search.best(choices, present if self._fitting else None)
        if trial.size > free:
            if is_own_loop:
                return
            raise InputError(f"The train step doesn't fit. {shortage(search, trial.choice)}")
        if self.description.options.strategy == "auto" and (trial.choice != present or not self._fitting):
            engine.say("%s", search.verdict(trial, choices))
        if trial.choice != present:
            self._fitting.clear()
            engine.switch(trial.steps, trial.state)
        self._fitting.add(form_of(batch))

    def _free(self, engine: "Engine") -> tuple[float, float]:
        """The bytes for a step on each of this host's devices, and for what each keeps in the host's memory."""
        assert self.limit is not None
        own = engine.placement.own_devices
        limits, used = (memory_stat(own, name) for name in ("bytes_limit", "bytes_in_use"))
        # The rest of the program may hold arrays too, such as the model that the state was copied from.
        left = [x - y + bytes_on_a_device(engine.state) for x, y in zip(limits, used, strict=False)]
        pinned = float(os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64)) * 2**30
        on_host = min(host_memory() / 2 / len(own), pinned if engine.placement.platform == "gpu" else math.inf)
        return min([self.limit, *left]), on_host

    @contextlib.contextmanager
    def explaining(self, engine: "Engine", calls: Sequence[Call], latest: Callable[[], Batch | None]) -> Iterator[None]:
        """Turns XLA's error for too little memory into one that says what to change. `latest` gives a host's batch."""
        state = engine.state.shapes()
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            batch = None if (on_host := latest()) is None else engine.shapes_of(on_host)
            with engine.precision.scope():
                estimate = Estimate(engine.steps.forward, state, batch, calls, self.description.options)
            raise explained(estimate, Choice.of(engine.steps), error) from error
