"""What is being checked, in a form that can travel to another process."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import optax

from jaxpar._trees import PyTree
from jaxpar.data._batch import Batch, mark
from jaxpar.parallel._layout import Layout
from jaxpar.parallel._strategy import Strategy
from jaxpar.steps._forward import Forward
from jaxpar.steps._model import Architecture, Weights
from jaxpar.steps._precision import Precision
from jaxpar.steps._state import TrainState, initial_state


@dataclass(frozen=True)
class Subject:
    """The arguments of `check`.

    Attributes:
        examples: One step's examples on the host, repeated if need be to fill its `rows`.
    """

    architecture: Architecture
    weights: Weights
    loss: Callable[..., Any]
    examples: PyTree
    rows: int
    optimizer: optax.GradientTransformation | None
    strategy: str
    precision: str
    accumulate: int
    seed: int
    step: int
    scalars: Mapping[str, float]

    def start(
        self, strategy: Strategy, precision: Precision, optimizer: optax.GradientTransformation | None = None
    ) -> tuple[Forward, TrainState]:
        with precision.scope():
            state = initial_state(
                self.weights,
                self.architecture,
                optimizer or optax.identity(),
                strategy,
                precision,
                ema=None,
                scalars=self.scalars,
            )
        state = replace(state, step=jax.device_put(np.int32(self.step), strategy.replicated))
        return Forward(self.architecture, strategy, precision, self.seed), state

    def batch(self, forward: Forward, rows: np.ndarray, valid: np.ndarray, layout: Layout) -> Batch:
        """Puts these of the examples into the slots. A row takes its random keys along."""
        on_host = Batch(jax.tree.map(lambda column: column[rows], self.examples), mark(rows, valid), layout)
        with forward.precision.scope():
            return forward.strategy.place_rows(on_host)
