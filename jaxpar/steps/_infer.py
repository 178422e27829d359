"""The eval and predict steps. Neither changes the state."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxpar._errors import InputError
from jaxpar._trees import PyTree, name_of
from jaxpar.metrics._totals import Totals, of_phases
from jaxpar.parallel._batch import Batch, layout_of
from jaxpar.parallel._rows import Rows
from jaxpar.steps._forward import Call, Forward
from jaxpar.steps._review import faults_of_results
from jaxpar.steps._state import TrainState


@dataclass(frozen=True)
class EvalStep:
    forward: Forward
    losses: dict[str | None, Call]  # By phase.

    def __call__(self, state: TrainState, batch: Batch) -> Totals:
        totals = self.forward.placement.over_batch(self._totals)(state, batch)
        for call in self.losses.values():
            _review(self.forward, call, state, batch)
        return totals

    def _totals(self, state: TrainState, batch: Batch) -> Totals:
        def score(microbatch: Batch) -> Totals:
            return of_phases({name: self.forward(call, state, microbatch)[0] for name, call in self.losses.items()})

        each = self.forward.each_microbatch(score, batch)
        return self.forward.placement.axis.sum(jax.tree.map(lambda sums: sums.sum(0, dtype=sums.dtype), each))


@dataclass(frozen=True)
class PredictStep:
    """Returns the function's outputs slot by slot, with the slots' validity."""

    forward: Forward
    call: Call

    def __call__(self, state: TrainState, batch: Batch, seed: jax.Array) -> tuple[PyTree, jax.Array]:
        outputs = self.forward.placement.over_batch(self._outputs, per_row=True)((state, seed), batch)
        _review(self.forward, self.call, state, batch)
        return outputs, batch.valid

    def _outputs(self, shared: tuple[TrainState, jax.Array], batch: Batch) -> PyTree:
        state, seed = shared
        each = self.forward.each_microbatch(lambda rows: self.forward(self.call, state, rows, seed)[0], batch)
        return jax.tree.map(layout_of(batch).join, each)


def read_outputs(outputs: PyTree, rows: Rows) -> PyTree:
    if not jax.tree.leaves(outputs):
        raise InputError("The predict function returned no array. Return what should be kept for each example.")

    def per_row(path: jax.tree_util.KeyPath, output: jax.Array) -> jax.Array:
        output = jnp.asarray(output)
        what = f"The predict function's output {name_of(path)!r}"
        rows.require_leading(output, what, "Return one row per example, and unfold frames or regions.")
        # NumPy's files can't hold bfloat16.
        return output.astype(jnp.float32) if output.dtype == jnp.bfloat16 else output

    return jax.tree.map_with_path(per_row, outputs)


def _review(forward: Forward, call: Call, state: TrainState, batch: Batch) -> None:
    forward.warn(faults_of_results(forward.survey(call, state, batch), forward.placement.layout.microbatches))
