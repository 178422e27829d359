"""The steps under `jax.jit`, with the state donated and every sharding fixed."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax

from jaxpar._errors import InputError
from jaxpar._trees import named_leaves
from jaxpar.backend import Dispatcher
from jaxpar.metrics import Totals
from jaxpar.optim import evaluation_inputs, evaluation_weights
from jaxpar.parallel import Batch, Placement
from jaxpar.steps._context import with_context
from jaxpar.steps._description import StepDescription
from jaxpar.steps._forward import Call, Forward
from jaxpar.steps._infer import EvalStep, PredictStep, predict_call
from jaxpar.steps._objective import read_for_evaluation
from jaxpar.steps._state import TrainState
from jaxpar.steps._update import Update

_has_options = ContextVar("jaxpar_has_options", default=False)  # Whether one of these steps is being traced.


class Steps:
    """The compiled train, eval and predict steps of one description on one placement, for states like `state`.

    Attributes:
        dispatcher: Runs `train` on batches that are still on the host.
    """

    def __init__(
        self, description: StepDescription, placement: Placement, state: TrainState, eval_loss: Any = None
    ) -> None:
        self._forward = Forward(description, placement)
        self.update = update = Update(self._forward)
        losses = {
            name: Call(loss, read_for_evaluation, training=False, phase=number)
            for number, (name, loss) in enumerate(description.eval_losses(eval_loss).items())
        }
        score, self.eval_calls = EvalStep(self._forward, losses), list(losses.values())
        shardings = jax.tree.map(lambda leaf: leaf.sharding, state)

        def donating(fn: Callable[..., Any]) -> Any:
            return _Step(fn, self._forward, donate_argnums=0, out_shardings=(shardings, placement.replicated))

        def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Totals]:
            return placement.over_state(update, state.step, state, batch)

        def eval_step(state: TrainState, batch: Batch) -> Totals:
            return score(state, batch)

        self.train = donating(train_step)
        self.score = _Step(eval_step, self._forward, out_shardings=placement.replicated)
        self.dispatcher = Dispatcher(self.train, donating, placement, stretches=self._forward.tuning.stretches)
        self._free = free = evaluation_inputs(state.params, named_leaves(state.opt_state))

        def judged(state: TrainState) -> Any:
            return evaluation_weights(state.params, named_leaves(state.opt_state), free)

        self._evaluation_weights = _Step(lambda state: placement.over_state(judged, state.step, state), self._forward)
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
        call = predict_call(with_context(fn, "predict function"))

        def predict_step(state: TrainState, batch: Batch, seed: jax.Array) -> Any:
            return PredictStep(self._forward, call)(state, batch, seed)

        return _Step(predict_step, self._forward, out_shardings=self._forward.placement.by_rows), call


class _Step:
    """`jax.jit(fn)` for a function of a `TrainState`, with the run's precision and the backend's compiler options."""

    def __init__(self, fn: Callable[..., Any], forward: Forward, **options: Any) -> None:
        @functools.wraps(fn)
        def traced(*args: Any) -> Any:
            token = _has_options.set(True)
            try:
                with forward.precision.products():
                    return fn(*args)
            finally:
                _has_options.reset(token)

        self._is_exact = forward.placement.lanes is not None
        self._scope = forward.precision.scope
        self._alone = jax.jit(traced, compiler_options=forward.compiler_options or None, **options)
        # JAX refuses compiler options inside another function that it traces.
        self._nested = jax.jit(traced, **options) if forward.compiler_options else self._alone

    def __call__(self, state: TrainState, *args: Any) -> Any:
        is_nested = isinstance(state.step, jax.core.Tracer)
        if is_nested and self._is_exact and not _has_options.get():
            raise InputError(
                "With exact=, a step can't run inside your own jax.jit, scan or grad, where JAX drops the compiler "
                "options that keep its bits. It is compiled already: call it from a Python loop."
            )
        with self._scope():
            return (self._nested if is_nested else self._alone)(state, *args)

    def __getattr__(self, name: str) -> Any:
        """Users get this as `train_step`, which has all that a jitted function has, such as `eval_shape`."""
        return getattr(object.__getattribute__(self, "_alone"), name)

    def trace(self, *args: Any) -> Any:
        with self._scope():
            return self._alone.trace(*args)

    def lower(self, *args: Any) -> Any:
        with self._scope():
            return self._alone.lower(*args)
