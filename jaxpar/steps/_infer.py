"""The eval and predict steps. Neither changes the state."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxpar._errors import InputError
from jaxpar._trees import PyTree, name_of
from jaxpar.metrics._totals import Totals, of_phases, pack
from jaxpar.parallel._batch import Batch, layout_of
from jaxpar.steps._context import UserFunction
from jaxpar.steps._forward import Forward
from jaxpar.steps._objective import tally
from jaxpar.steps._state import TrainState


@dataclass(frozen=True)
class EvalStep:
    forward: Forward
    losses: list[tuple[str | None, int, UserFunction]]  # Each with its phase's name and number.

    def __call__(self, state: TrainState, batch: Batch) -> Totals:
        return self.forward.placement.over_batch(self._totals)(state, batch)

    def _totals(self, state: TrainState, batch: Batch) -> Totals:
        def score(microbatch: Batch) -> Totals:
            parts = {}
            for name, number, loss in self.losses:
                result, _ = self.forward(loss, state, microbatch, training=False, phase=number)
                parts[name] = pack(*tally(result, microbatch.valid), microbatch.valid.sum(), training=False)
            return of_phases(parts)

        each = self.forward.each_microbatch(score, batch)
        return self.forward.placement.axis.sum(jax.tree.map(lambda sums: sums.sum(0, dtype=sums.dtype), each))


@dataclass(frozen=True)
class PredictStep:
    """Returns `fn`'s outputs slot by slot, with the slots' validity."""

    forward: Forward
    fn: UserFunction

    def __call__(self, state: TrainState, batch: Batch) -> tuple[PyTree, jax.Array]:
        return self.forward.placement.over_batch(self._outputs, per_row=True)(state, batch), batch.valid

    def _outputs(self, state: TrainState, batch: Batch) -> PyTree:
        def run(microbatch: Batch) -> PyTree:
            outputs, _ = self.forward(self.fn, state, microbatch, training=False)
            if not jax.tree.leaves(outputs):
                raise InputError("The predict function returned no array. Return what should be kept for each example.")
            return jax.tree.map_with_path(lambda path, x: _per_row(path, x, len(microbatch.valid)), outputs)

        return jax.tree.map(layout_of(batch).join, self.forward.each_microbatch(run, batch))


def _per_row(path: jax.tree_util.KeyPath, output: jax.Array, rows: int) -> jax.Array:
    output = jnp.asarray(output)
    if output.shape[:1] != (rows,):
        raise InputError(
            f"The predict function's output {name_of(path)!r} has shape {output.shape}, but its leading axis must be "
            f"the batch's {rows} local rows. Return one row per example, and unfold frames or regions."
        )
    # NumPy's files can't hold bfloat16.
    return output.astype(jnp.float32) if output.dtype == jnp.bfloat16 else output
