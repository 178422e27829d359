"""One call of the user's function on one microbatch, with the model, the keys and the row mask in place."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from jaxpar._backend._tuning import Tuning, tuning_for
from jaxpar._trees import PyTree
from jaxpar.nn._adopt import Mode
from jaxpar.nn._linen import adopt_linen
from jaxpar.parallel._batch import Batch, layout_of, positions_of
from jaxpar.parallel._placement import Placement
from jaxpar.parallel._rows import Rows, using
from jaxpar.steps._context import Context, StepContext, UserFunction
from jaxpar.steps._model import Architecture, Weights
from jaxpar.steps._precision import Precision
from jaxpar.steps._state import TrainState


@dataclass(frozen=True)
class Forward:
    """What all three steps share."""

    architecture: Architecture
    placement: Placement
    precision: Precision
    seed: int

    @cached_property
    def tuning(self) -> Tuning:
        return tuning_for(self.placement)

    def __call__(
        self, fn: UserFunction, state: TrainState, batch: Batch, *, training: bool, phase: int = 0
    ) -> tuple[Any, Weights]:
        """Returns `fn`'s result and the statistics as the call left them."""
        _, user_key, layer_key, stream_key = self._keys(state, training, phase)
        per_row = jax.vmap(jax.random.fold_in, in_axes=(None, 0))
        axis, valid, positions = self.placement.axis, batch.valid, positions_of(batch)

        model = self._model(state.weights, training, stream_key)
        ctx = Context(
            self.step_context(state, training),
            valid=valid,
            keys=per_row(user_key, positions),
            axis=axis,
            rows=layout_of(batch).microbatch_size,
        )
        momentum = state.scalars["batch_norm_momentum"]
        rows = Rows(valid, axis.sum(valid.sum()), axis, per_row(layer_key, positions), layer_key, momentum)
        with using(rows), adopt_linen(self._mode(training), model), self.precision.explaining():
            result = fn(model, batch.data, ctx)
        after = self.architecture.weights_of(model) if state.stats else {}
        return result, {name: jnp.asarray(after[name], old.dtype) for name, old in state.stats.items()}

    def step_context(self, state: TrainState, training: bool = True) -> StepContext:
        shared_key, *_, stream_key = self._keys(state, training, 0)

        def averaged() -> Any:
            return self._model(jax.lax.stop_gradient(state.averaged().weights), False, stream_key)

        return StepContext(shared_key, state.step, training, state.scalars, averaged)

    def _keys(self, state: TrainState, training: bool, phase: int) -> jax.Array:
        """For the whole step, the user's rows, the layers' rows and the model's streams. Stored runs depend on them."""
        # Evaluation has a key of its own that ignores the step, so the same weights always get the same score.
        key = jax.random.fold_in(jax.random.key(self.seed), state.step + 1 if training else 0)
        # The first four folds are what `split` gives.
        return jax.random.split(jax.random.fold_in(key, 4 + phase) if phase else key, 4)

    def _mode(self, training: bool) -> Mode:
        return Mode(training, self.precision.compute_type, self.tuning.convolution)

    def _model(self, weights: Weights, training: bool, key: jax.Array) -> Any:
        return self.architecture.for_step(self.placement.whole(weights), self._mode(training), key)

    def each_microbatch(self, fn: Callable[[Batch], PyTree], batch: Batch) -> PyTree:
        """`fn`'s results for one microbatch after another, stacked."""
        if self.placement.layout.microbatches == 1:
            return jax.tree.map(lambda leaf: leaf[None], fn(batch))
        return jax.lax.map(fn, jax.tree.map(layout_of(batch).split, batch))
