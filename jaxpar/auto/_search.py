"""Finds the cheapest choice that fits, in few compilations. Each one corrects the estimates of the other choices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxpar._errors import in_units
from jaxpar.auto._estimate import Choice, Estimate
from jaxpar.backend import compiled_from, is_out_of_memory, memory_of
from jaxpar.steps import StepDescription, Steps, TrainState, Weights, state_shapes

MARGIN = 0.05
"""The share of a device's memory that is left for fragmentation, waiting batches and the libraries' own needs."""

_MOST_COMPILATIONS = 5
_AS_CHEAP = 1.04
_ROOM_FOR_A_BATCH = 0.2
# An estimate of the temporaries is believed too high by at most these factors.
_DOUBT_AS_IT_IS, _DOUBT_OF_A_NEW_LEVEL, _DOUBT = 1.6, 1.25, 1.1


def steps_for(
    description: StepDescription, choice: Choice, devices: Sequence[Any], weights: Weights, eval_loss: Any = None
) -> tuple[Steps, TrainState]:
    """The steps that make this choice, and the shapes of their state."""
    # The loader's batches stay as they are, since the step itself cuts them.
    settings = choice.settings(description.options, len(devices))
    del settings["accumulate"]
    description = replace(description, options=replace(description.options, **settings))
    placement = description.options.placement(devices)
    with description.options.numbers.scope():
        state = state_shapes(description, placement, weights)
    return Steps(description, placement, state, eval_loss, choice.cuts), state


def first_choice(estimate: Estimate, limit: float) -> Choice:
    """The choice before any batch is known: the smallest group in which the state and its gradients leave room."""
    choices = sorted(estimate.choices(), key=lambda choice: choice.group)

    def leaves_room(choice: Choice) -> bool:
        needed = sum(estimate.given(choice).values()) + sum(estimate.temporaries(choice).values())
        return needed <= (1 - _ROOM_FOR_A_BATCH) * limit

    return next(filter(leaves_room, choices), choices[-1])


@dataclass(frozen=True)
class Trial:
    """One choice's train step, compiled.

    Attributes:
        state: The shapes of the state that it takes.
        compiled: None if the compiler ran out of the device's memory, as a TPU's does. `size` is then an estimate.
        size: The bytes that it needs on a device.
    """

    choice: Choice
    steps: Steps
    state: TrainState
    traced: Any
    compiled: Any
    size: int


class Search:
    """One search, for one shape of batch. With several hosts, all make the same trials in the same order.

    Args:
        limit: The bytes that a device has for the step.
        prepared: Gives the steps that make a choice, and the shapes of their state. Without it, nothing is compiled.
        largest: Gives the largest of all hosts' values.
    """

    def __init__(
        self,
        estimate: Estimate,
        limit: float,
        prepared: Callable[[Choice], tuple[Steps, TrainState]] | None = None,
        largest: Callable[[int], int] = int,
    ) -> None:
        self.estimate, self.limit, self._prepared, self._largest = estimate, limit, prepared, largest
        self.sizes: dict[Choice, int] = {}
        self.usable = (1 - MARGIN) * limit

    def tried(self, choice: Choice) -> Trial:
        assert self._prepared is not None
        (steps, state), batch = self._prepared(choice), self.estimate.batch
        by_rows = steps.forward.placement.by_rows
        traced = steps.train.trace(state, jax.tree.map(lambda x: x.update(sharding=by_rows), batch))
        try:
            with steps.forward.precision.scope():
                size = memory_of(compiled := compiled_from(traced.lower()))
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            compiled, size = None, round(max(self.expected(choice), (1 + MARGIN) * self.limit))
        self.sizes[choice] = self._largest(size)
        return Trial(choice, steps, state, traced, compiled, self.sizes[choice])

    def expected(self, choice: Choice, doubt: float = 1.0, estimate: Estimate | None = None) -> float:
        """The bytes that a choice will need, by the estimate and by how far off it was for the likest trial."""
        own, factor = self.estimate, 1.0
        if self.sizes:
            likest = min(
                self.sizes,
                key=lambda x: (x.level != choice.level, abs(x.cuts - choice.cuts), abs(x.group - choice.group)),
            )
            temporaries = self.sizes[likest] - sum(own.given(likest).values())
            factor = max(temporaries, 1) / max(sum(own.temporaries(likest).values()), 1)
        estimate = estimate or own
        return sum(estimate.given(choice).values()) + factor / doubt * sum(estimate.temporaries(choice).values())

    def best(self, choices: Sequence[Choice], preferred: Choice | None = None) -> Trial:
        """The cheapest of these choices that fits with the margin, or else the smallest that was tried."""
        best = None if preferred is None else self.tried(preferred)
        if best is not None and best.size <= self.usable:
            return best
        while len(self.sizes) < _MOST_COMPILATIONS and (choice := self._next(choices, best)):
            trial = self.tried(choice)
            if best is None or trial.size <= max(self.usable, best.size):
                best = trial
        assert best is not None
        return best

    def _next(self, choices: Sequence[Choice], best: Trial | None) -> Choice | None:
        cost, has_one = self.estimate.seconds, best is not None and best.size <= self.usable
        left = [x for x in choices if x not in self.sizes]
        if not self.sizes and self.expected(left[0], _DOUBT_AS_IT_IS) <= self.usable:
            return left[0]
        if best is not None and has_one:
            left = [x for x in left if cost(x) * _AS_CHEAP < cost(best.choice)]
        levels = {x.level for x in self.sizes}
        doubts = {x: _DOUBT if x.level in levels else _DOUBT_OF_A_NEW_LEVEL for x in left}
        hopeful = [x for x in left if self.expected(x, doubts[x]) <= self.usable]
        spare = _MOST_COMPILATIONS - len(self.sizes)
        if not has_one and (not hopeful or spare == 1):
            smallest = min(choices, key=lambda x: self.sizes.get(x) or self.expected(x))
            return None if smallest in self.sizes else smallest
        if not has_one and spare <= 2:  # The rest goes into finding one that fits.
            hopeful = [x for x in hopeful if self.expected(x) <= self.usable] or hopeful
        near = [x for x in hopeful if cost(x) <= _AS_CHEAP * cost(hopeful[0])]
        safe = (x for x in near if self.expected(x, 1 / _DOUBT_OF_A_NEW_LEVEL) <= self.usable)
        return next(safe, min(near, key=self.expected, default=None))

    def verdict(self, trial: Trial, choices: Sequence[Choice]) -> str:
        """One line that says what was chosen, and why."""
        needs = f"needs {in_units(trial.size)} of a device's {in_units(self.limit)}"
        if trial.choice == (first := choices[0]):
            return f'strategy="auto" keeps the step as it is ({trial.choice}): it {needs}.'
        other = in_units(self.sizes[first]) if first in self.sizes else f"about {in_units(self.expected(first))}"
        why = "the cheapest that leaves" if trial.size <= self.usable else "since nothing leaves"
        return f'strategy="auto" chose {trial.choice}, {why} {MARGIN:.0%} free: it {needs}, and {other} as it is.'
