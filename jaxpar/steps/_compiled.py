"""The steps under `jax.jit`, with the state donated and every sharding fixed."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxpar._backend._dispatch import Dispatcher
from jaxpar._trees import named_leaves
from jaxpar.metrics._totals import Totals
from jaxpar.optim._schedule_free import evaluation_inputs, evaluation_weights
from jaxpar.parallel._batch import Batch
from jaxpar.steps._context import with_context
from jaxpar.steps._forward import Call
from jaxpar.steps._infer import EvalStep, PredictStep, read_outputs
from jaxpar.steps._objective import read_for_evaluation
from jaxpar.steps._phases import eval_losses
from jaxpar.steps._state import TrainState
from jaxpar.steps._update import Update


class Steps:
    """
    Attributes:
        dispatcher: Runs `train` on batches that are still on the host.
    """

    def __init__(self, update: Update, state: TrainState, eval_loss: Any = None) -> None:
        self.update, self._forward = update, update.forward
        placement, scoped = self._forward.placement, self._forward.precision.scoped
        losses = {
            name: Call(loss, read_for_evaluation, training=False, phase=number)
            for number, (name, loss) in enumerate(eval_losses(update.phases, eval_loss).items())
        }
        score, self.eval_calls = EvalStep(self._forward, losses), list(losses.values())
        shardings = jax.tree.map(lambda leaf: leaf.sharding, state)

        def donating(fn: Callable[..., Any]) -> Any:
            return scoped(jax.jit(fn, donate_argnums=0, out_shardings=(shardings, placement.replicated)))

        def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Totals]:
            return update(state, batch)

        def eval_step(state: TrainState, batch: Batch) -> Totals:
            return score(state, batch)

        self.train = donating(train_step)
        self.score = scoped(jax.jit(eval_step, out_shardings=placement.replicated))
        self.dispatcher = Dispatcher(self.train, donating, placement, stretches=self._forward.tuning.stretches)
        self._free = free = evaluation_inputs(state.params, named_leaves(state.opt_state))
        self._evaluation_weights = scoped(
            jax.jit(lambda state: evaluation_weights(state.params, named_leaves(state.opt_state), free))
        )
        self._remembered = functools.lru_cache(maxsize=8)(self._compile_predict)

    def for_evaluation(self, state: TrainState) -> TrainState:
        """The state with the weights that its optimizer wants judged, which are usually just its own."""
        return state.with_weights(self._evaluation_weights(state)) if self._free else state

    def predict(self, fn: Callable[..., Any]) -> tuple[Any, Call]:
        """The step `(state, batch, seed)` for `fn`; compiled once, however often `fn` is used."""
        try:
            hash(fn)
        except TypeError:
            return self._compile_predict(fn)
        return self._remembered(fn)

    def _compile_predict(self, fn: Callable[..., Any]) -> tuple[Any, Call]:
        call = Call(with_context(fn, "predict function"), read_outputs, training=False)

        def predict_step(state: TrainState, batch: Batch, seed: jax.Array) -> Any:
            return PredictStep(self._forward, call)(state, batch, seed)

        sharding = self._forward.placement.by_rows
        return self._forward.precision.scoped(jax.jit(predict_step, out_shardings=sharding)), call
