"""What is being checked, in a form that can travel to another process."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import optax

from jaxpar._trees import PyTree
from jaxpar.parallel import Batch, Placement, mark
from jaxpar.steps import StepDescription, StepOptions, TrainState, Weights, initial_state


@dataclass(frozen=True)
class Subject:
    """A step, and the weights and examples that it is checked on.

    Attributes:
        examples: One step's examples on the host, repeated if need be to fill the batch.
        step: The number of the step.
    """

    description: StepDescription
    weights: Weights
    examples: PyTree
    step: int
    has_optimizer: bool

    @property
    def options(self) -> StepOptions:
        return self.description.options

    def up_to_gradients(self, **changes: Any) -> "Subject":
        """The same step with no optimizer and no recomputation, and with these other options."""
        nothing = optax.with_extra_args_support(optax.identity())
        phases = tuple(replace(phase, optimizer=nothing) for phase in self.description.phases)
        options = replace(self.options, fsdp_group=None, exact=None, accumulate=1, **changes)
        return replace(self, description=replace(self.description, options=options, phases=phases, remat=frozenset()))

    def state(self, placement: Placement) -> TrainState:
        with self.options.numbers.scope():
            state = initial_state(self.description, placement, self.weights)
        return replace(state, step=placement.replicate(np.int32(self.step)))

    def batch(self, placement: Placement, rows: np.ndarray, valid: np.ndarray) -> Batch:
        """Puts these of the examples into the slots. A row takes its random keys along."""
        on_host = Batch(jax.tree.map(lambda column: column[rows], self.examples), mark(rows, valid), placement.layout)
        with self.options.numbers.scope():
            return placement.place_rows(on_host)
