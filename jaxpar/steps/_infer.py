"""The eval and predict steps. Neither changes the state."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxpar._errors import InputError
from jaxpar._trees import PyTree, name_of
from jaxpar.data._batch import Batch, layout_of
from jaxpar.metrics._totals import Totals, pack
from jaxpar.steps._forward import Forward, UserFunction
from jaxpar.steps._objective import tally
from jaxpar.steps._state import TrainState


@dataclass(frozen=True)
class EvalStep:
    forward: Forward
    loss: UserFunction

    def __call__(self, state: TrainState, batch: Batch) -> Totals:
        return self.forward.strategy.over_batch(self._totals)(state, batch)

    def _totals(self, state: TrainState, batch: Batch) -> Totals:
        def score(microbatch: Batch) -> Totals:
            result, _ = self.forward(self.loss, state, microbatch, training=False)
            return pack(*tally(result, microbatch.valid), microbatch.valid.sum(), training=False)

        each = self.forward.each_microbatch(score, batch)
        return self.forward.strategy.axis.sum(jax.tree.map(lambda sums: sums.sum(0, dtype=sums.dtype), each))


@dataclass(frozen=True)
class PredictStep:
    """Returns `fn`'s outputs slot by slot, with the slots' validity."""

    forward: Forward
    fn: UserFunction

    def __call__(self, state: TrainState, batch: Batch) -> tuple[PyTree, jax.Array]:
        return self.forward.strategy.over_batch(self._outputs, per_row=True)(state, batch), batch.valid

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
