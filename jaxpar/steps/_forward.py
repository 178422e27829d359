"""One call of the user's function on one microbatch, with the model, the keys and the row mask in place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxpar._backend._convolution import CpuConvolution
from jaxpar._trees import PyTree
from jaxpar.data._batch import Batch, layout_of, positions_of
from jaxpar.nn._adopt import Mode
from jaxpar.nn._linen import adopt_linen
from jaxpar.nn._rows import Rows, using
from jaxpar.parallel._strategy import Strategy
from jaxpar.steps._context import Context
from jaxpar.steps._model import Architecture, Weights
from jaxpar.steps._precision import Precision
from jaxpar.steps._state import TrainState

UserFunction = Callable[[Any, PyTree, Context], Any]


@dataclass(frozen=True)
class Forward:
    """What all three steps share."""

    architecture: Architecture
    strategy: Strategy
    precision: Precision
    seed: int

    def __call__(self, fn: UserFunction, state: TrainState, batch: Batch, *, training: bool) -> tuple[Any, Weights]:
        """Returns `fn`'s result and the statistics as the call left them."""
        # Evaluation has a key of its own that ignores the step, so the same weights always get the same score.
        step_key = jax.random.fold_in(jax.random.key(self.seed), state.step + 1 if training else 0)
        shared_key, user_key, layer_key, stream_key = jax.random.split(step_key, 4)
        per_row = jax.vmap(jax.random.fold_in, in_axes=(None, 0))
        axis, valid, positions = self.strategy.axis, batch.valid, positions_of(batch)

        shards = len(self.strategy.devices) // axis.programs
        mode = Mode(training, self.precision.compute_type, CpuConvolution(shards) if self.strategy.on_cpu else None)
        model = self.architecture.for_step(self.strategy.whole(state.weights), mode, stream_key)
        ctx = Context(
            valid=valid,
            keys=per_row(user_key, positions),
            key=shared_key,
            step=state.step,
            training=training,
            scalars=state.scalars,
            axis=axis,
            rows=layout_of(batch).microbatch_size,
        )
        momentum = state.scalars["batch_norm_momentum"]
        rows = Rows(valid, axis.sum(valid.sum()), axis, per_row(layer_key, positions), layer_key, momentum)
        with using(rows), adopt_linen(mode, model), self.precision.explaining():
            result = fn(model, batch.data, ctx)
        after = self.architecture.weights_of(model) if state.stats else {}
        return result, {name: jnp.asarray(after[name], old.dtype) for name, old in state.stats.items()}

    def each_microbatch(self, fn: Callable[[Batch], PyTree], batch: Batch) -> PyTree:
        """`fn`'s results for one microbatch after another, stacked."""
        if self.strategy.layout.microbatches == 1:
            return jax.tree.map(lambda leaf: leaf[None], fn(batch))
        return jax.lax.map(fn, jax.tree.map(layout_of(batch).split, batch))
