"""The eval and predict steps. Neither changes the state."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpar._errors import InputError
from jaxpar._trees import PyTree, name_of
from jaxpar.metrics import Totals, of_phases
from jaxpar.parallel import Axis, Batch, Role, Rows, layout_of
from jaxpar.steps._context import UserFunction
from jaxpar.steps._forward import Call, Forward, each_microbatch
from jaxpar.steps._state import TrainState


@dataclass(frozen=True)
class EvalStep:
    forward: Forward
    losses: dict[str | None, Call]  # By phase.

    def __call__(self, state: TrainState, batch: Batch) -> Totals:
        return self.forward.over_batch(list(self.losses.values()), self._totals, state, batch)

    def _totals(self, forward: Forward, state: TrainState, batch: Batch) -> Totals:
        def score(microbatch: Batch) -> Totals:
            return of_phases({name: forward(call, state, microbatch)[0] for name, call in self.losses.items()})

        each = each_microbatch(score, batch)
        return forward.placement.axis.sum(jax.tree.map(lambda sums: sums.sum(0, dtype=sums.dtype), each))


class Outputs(NamedTuple):
    """A predict function's `arrays`, and for each of their rows whether a `ctx.sum` has wrapped, if any could."""

    arrays: PyTree
    overflowed: jax.Array | None = None


@dataclass(frozen=True)
class PredictStep:
    """Returns the function's outputs slot by slot, with the slots' validity."""

    forward: Forward
    call: Call

    def __call__(self, state: TrainState, batch: Batch, seed: jax.Array) -> tuple[Outputs, jax.Array]:
        return self.forward.over_batch([self.call], self._outputs, state, batch, seed, per_row=True), batch.valid

    def _outputs(self, forward: Forward, state: TrainState, batch: Batch, seed: jax.Array) -> Outputs:
        each = each_microbatch(lambda rows: forward(self.call, state, rows, seed)[0], batch)
        return jax.tree.map(layout_of(batch).join, each)


def predict_call(fn: UserFunction) -> Call:
    return Call(fn, _read_outputs, training=False, with_overflows=_with_overflows)


def _read_outputs(outputs: PyTree, rows: Rows) -> Outputs:
    if not jax.tree.leaves(outputs):
        raise InputError("The predict function returned no array. Return what should be kept for each example.")

    def per_row(path: jax.tree_util.KeyPath, output: jax.Array) -> jax.Array:
        output = jnp.asarray(output)
        what = f"The predict function's output {name_of(path)!r}"
        rows.require_leading(output, what, "Return one row per example, and unfold frames or regions.", Role.RESULT)
        # NumPy's files can't hold bfloat16.
        return output.astype(jnp.float32) if output.dtype == jnp.bfloat16 else output

    return Outputs(jax.tree.map_with_path(per_row, outputs))


def _with_overflows(outputs: Outputs, count: jax.Array, _: Axis) -> Outputs:
    return outputs._replace(overflowed=jnp.full(len(jax.tree.leaves(outputs)[0]), count > 0))
