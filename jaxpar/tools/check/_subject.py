"""What is being checked, in a form that can travel to another process."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import optax

from jaxpar._trees import PyTree
from jaxpar.parallel import Batch, Exact, Layout, Placement, mark
from jaxpar.steps import Architecture, Ema, Forward, Phase, Precision, TrainState, Weights, initial_state


@dataclass(frozen=True)
class Subject:
    """The arguments of `check`.

    Attributes:
        examples: One step's examples on the host, repeated if need be to fill its `rows`.
    """

    architecture: Architecture
    weights: Weights
    phases: tuple[Phase, ...]
    has_optimizer: bool
    ema: Ema | None
    after_step: Callable[..., Any] | None
    examples: PyTree
    rows: int
    strategy: str
    fsdp_group: int | None
    exact: Exact | None
    precision: str
    matmul_precision: str | None
    remat: frozenset[str]
    accumulate: int
    seed: int
    step: int
    scalars: Mapping[str, float]

    def start(self, placement: Placement, precision: Precision, *, optimizes: bool) -> tuple[Forward, TrainState]:
        nothing = optax.with_extra_args_support(optax.identity())
        phases = self.phases if optimizes else tuple(replace(phase, optimizer=nothing) for phase in self.phases)
        with precision.scope():
            state = initial_state(
                self.weights, self.architecture, phases, placement, precision, ema=self.ema, scalars=self.scalars
            )
        state = replace(state, step=placement.replicate(np.int32(self.step)))
        return Forward(
            self.architecture, placement, precision, self.seed, self.remat if optimizes else frozenset()
        ), state

    def batch(self, forward: Forward, rows: np.ndarray, valid: np.ndarray, layout: Layout) -> Batch:
        """Puts these of the examples into the slots. A row takes its random keys along."""
        on_host = Batch(jax.tree.map(lambda column: column[rows], self.examples), mark(rows, valid), layout)
        with forward.precision.scope():
            return forward.placement.place_rows(on_host)
