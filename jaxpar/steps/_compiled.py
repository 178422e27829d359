"""The train, eval and predict steps under `jax.jit`, with the state donated and every sharding fixed."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpar._errors import InputError
from jaxpar._trees import PyTree, name_of, named_leaves, plain_dicts
from jaxpar.metrics import Totals, of_phases
from jaxpar.optim import evaluation_inputs, evaluation_weights
from jaxpar.parallel import Axis, Batch, Placement, Role, Rows, layout_of
from jaxpar.steps._context import read_for_evaluation, with_context
from jaxpar.steps._description import Call, StepDescription, TrainState
from jaxpar.steps._dispatch import Dispatcher
from jaxpar.steps._forward import Forward, each_microbatch
from jaxpar.steps._update import updated

_has_options = ContextVar("jaxpar_has_options", default=False)  # Whether one of these steps is being traced.


class Outputs(NamedTuple):
    """A predict function's `arrays`, and for each of their rows whether a `ctx.sum` has wrapped, if any could."""

    arrays: PyTree
    overflowed: jax.Array | None = None


class Steps:
    """The compiled train, eval and predict steps of one description on one placement, for states like `state`.

    Attributes:
        train: The step `(state, batch) -> (state, totals)`. `calls` are the user's functions in it.
        score: The step `(state, batch) -> totals`. `eval_calls` are the user's functions in it.
        dispatcher: Runs `train` on batches that are still on the host.
    """

    def __init__(
        self,
        description: StepDescription,
        placement: Placement,
        state: TrainState,
        eval_loss: Any = None,
        cuts: int = 1,
    ) -> None:
        self.forward = forward = Forward(description, placement, cuts)
        self.calls = [phase.call for phase in description.phases]
        losses = {
            name: Call(loss, read_for_evaluation, training=False, phase=number)
            for number, (name, loss) in enumerate(description.eval_losses(eval_loss).items())
        }
        self.eval_calls = list(losses.values())
        shardings, split = jax.tree.map(lambda leaf: leaf.sharding, state), forward.split_shapes(state)

        def donating(fn: Callable[..., Any]) -> Any:
            return _Step(fn, forward, donate_argnums=0, out_shardings=(shardings, placement.replicated))

        def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Totals]:
            return placement.over_state(functools.partial(updated, forward), split, state.step, state, batch)

        def eval_step(state: TrainState, batch: Batch) -> Totals:
            return forward.over_batch(self.eval_calls, functools.partial(_scored, losses), state, batch)

        self.train = donating(train_step)
        self.score = _Step(eval_step, forward, out_shardings=placement.replicated)
        stretches = forward.tuning.stretches and description.options.memory is None  # They hold several batches.
        self.dispatcher = Dispatcher(self.train, donating, placement, stretches=stretches)
        self._free = free = evaluation_inputs(state.params, named_leaves(state.opt_state))

        def judged(state: TrainState) -> Any:
            return evaluation_weights(state.params, named_leaves(state.opt_state), free)

        self._evaluation_weights = _Step(lambda state: placement.over_state(judged, split, state.step, state), forward)
        self._remembered = functools.lru_cache(maxsize=8)(self._compile_predict)

    def for_evaluation(self, state: TrainState) -> TrainState:
        """The state with the weights that its optimizer wants judged, which are usually just its own."""
        return state.with_weights(self._evaluation_weights(state)) if self._free else state

    def predict(self, fn: Callable[..., Any]) -> tuple[Any, Call]:
        """The step `(state, batch, seed) -> (outputs, valid)` for `fn`, which is compiled once for all its uses."""
        try:
            hash(fn)
        except TypeError:
            return self._compile_predict(fn)
        return self._remembered(fn)

    def _compile_predict(self, fn: Callable[..., Any]) -> tuple[Any, Call]:
        call = Call(with_context(fn, "predict function"), _read_outputs, training=False, with_overflows=_with_overflows)

        def outputs(forward: Forward, state: TrainState, batch: Batch, seed: jax.Array) -> Outputs:
            each = each_microbatch(lambda rows: forward(call, state, rows, seed)[0], batch)
            return jax.tree.map(layout_of(batch).join, each)

        def predict_step(state: TrainState, batch: Batch, seed: jax.Array) -> tuple[Outputs, jax.Array]:
            return self.forward.over_batch([call], outputs, state, batch, seed, per_row=True), batch.valid

        return _Step(predict_step, self.forward, out_shardings=self.forward.placement.by_rows), call


def _scored(losses: dict[str | None, Call], forward: Forward, state: TrainState, batch: Batch) -> Totals:
    def score(microbatch: Batch) -> Totals:
        return of_phases({phase: forward(call, state, microbatch)[0] for phase, call in losses.items()})

    each = each_microbatch(score, batch)
    return forward.placement.axis.sum(jax.tree.map(lambda sums: sums.sum(0, dtype=sums.dtype), each))


def _read_outputs(outputs: PyTree, rows: Rows) -> Outputs:
    outputs = jax.tree.map(plain_dicts, outputs)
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

        self._is_exact = forward.options.exact is not None
        self._scope = forward.precision.scope
        compiler_options = forward.placement.compiler_options
        self._alone = jax.jit(traced, compiler_options=compiler_options or None, **options)
        # JAX refuses compiler options inside another function that it traces.
        self._nested = jax.jit(traced, **options) if compiler_options else self._alone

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
