"""The steps under `jax.jit`, with the state donated and every sharding fixed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxpar.data._batch import Batch
from jaxpar.metrics._totals import Totals
from jaxpar.steps._context import with_context
from jaxpar.steps._forward import Forward
from jaxpar.steps._infer import EvalStep, PredictStep
from jaxpar.steps._state import Ema, TrainState
from jaxpar.steps._stretch import is_short, take_steps
from jaxpar.steps._train import TrainStep


class Steps:
    def __init__(
        self,
        forward: Forward,
        state: TrainState,
        optimizer: optax.GradientTransformation,
        *,
        loss: Callable[..., Any],
        eval_loss: Callable[..., Any],
        ema: Ema | None,
    ) -> None:
        self._forward = forward
        train = TrainStep(forward, with_context(loss, "loss"), optax.with_extra_args_support(optimizer), ema)
        score = EvalStep(forward, with_context(eval_loss, "eval_loss"))

        def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Totals]:
            return train(state, batch)

        def eval_step(state: TrainState, batch: Batch) -> Totals:
            return score(state, batch)

        def train_steps(state: TrainState, stretch: Batch, count: jax.Array) -> tuple[TrainState, Totals]:
            return take_steps(self.train, state, stretch, count)

        replicated = forward.strategy.replicated
        shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
        self.train, self.train_stretch = (
            forward.precision.scoped(jax.jit(fn, donate_argnums=0, out_shardings=(shardings, replicated)))
            for fn in (train_step, train_steps)
        )
        self._is_short = functools.lru_cache(maxsize=8)(is_short)
        self.score = forward.precision.scoped(jax.jit(eval_step, out_shardings=replicated))
        self._remembered = functools.lru_cache(maxsize=8)(self._compile_predict)

    def is_short(self, state: TrainState, batch: Batch) -> bool:
        """Whether the train step gains from running in stretches."""
        return self._is_short(self.train.trace(state, batch).jaxpr.jaxpr)

    def predict(self, fn: Callable[..., Any]) -> Any:
        """The predict step for `fn`; compiled once, however often `fn` is used."""
        try:
            hash(fn)
        except TypeError:
            return self._compile_predict(fn)
        return self._remembered(fn)

    def _compile_predict(self, fn: Callable[..., Any]) -> Any:
        predict = PredictStep(self._forward, with_context(fn, "predict function"))

        def predict_step(state: TrainState, batch: Batch) -> Any:
            return predict(state, batch)

        # With several hosts, each needs all rows. One host can read them from wherever they are.
        strategy = self._forward.strategy
        sharding = strategy.by_rows if strategy.by_rows.is_fully_addressable else strategy.replicated
        return self._forward.precision.scoped(jax.jit(predict_step, out_shardings=sharding))
