"""One call of the user's function on one microbatch, with the model, the keys and the row mask in place."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from jaxpar._backend._repeatable import repeatable_options
from jaxpar._backend._tuning import Tuning, tuning_for
from jaxpar._trees import PyTree
from jaxpar.nn._adopt import Mode
from jaxpar.nn._linen import adopt_linen
from jaxpar.nn._remat import marking, recompute_marked
from jaxpar.parallel._batch import Batch, layout_of, positions_of
from jaxpar.parallel._collectives import Axis
from jaxpar.parallel._ordering import kernel_gradients_first
from jaxpar.parallel._placement import Placement
from jaxpar.parallel._programs import Program, run_edited
from jaxpar.parallel._row_axis import Sites
from jaxpar.parallel._rows import Rows, using
from jaxpar.steps._context import Context, StepContext, UserFunction
from jaxpar.steps._model import Architecture, Weights
from jaxpar.steps._precision import Precision
from jaxpar.steps._review import faults_of_sites
from jaxpar.steps._rounding import NARROW, rounded_late, with_wide_lookups
from jaxpar.steps._state import TrainState, shown_scalars
from jaxpar.steps._survey import Survey, shapes_for_survey, survey

_log = logging.getLogger("jaxpar")


@dataclass(frozen=True)
class Call:
    """One of the user's functions, and how a step calls it.

    Attributes:
        read: Turns what `fn` returns into arrays, given the rows.
        phase: Its place in the step, which keys its draws.
    """

    fn: UserFunction
    read: Callable[[Any, Rows], PyTree]
    training: bool
    phase: int = 0


@dataclass(frozen=True, eq=False)
class Forward:
    """What all three steps share."""

    architecture: Architecture
    placement: Placement
    precision: Precision
    seed: int
    remat: frozenset[str] = frozenset()
    _told: set[str] = field(default_factory=set)

    @cached_property
    def tuning(self) -> Tuning:
        return tuning_for(self.placement)

    @property
    def compiler_options(self) -> dict[str, Any]:
        needed = repeatable_options(self.placement.platform) if self.placement.lanes else {}
        return self.tuning.compiler_options | needed

    def __call__(self, call: Call, state: TrainState, batch: Batch, seed: Any = None) -> tuple[PyTree, Weights]:
        """Returns the function's result as `call` reads it, and the statistics as it left them."""
        mode = self._mode(state, call.training, self.tuning.convolution)
        survey = self.survey(call, state, batch)
        sites = survey.known_sites()
        scope = _Scope(self.placement.axis, self.remat if call.training else frozenset(), sites, Context)

        def run(state: TrainState) -> tuple[PyTree, Weights]:
            result, after = self._run(call, mode, scope, state, batch, self.seed if seed is None else seed)
            return result, {name: jnp.asarray(after.get(name, old), old.dtype) for name, old in state.stats.items()}

        edits: list[Callable[[Program], Program]] = [rounded_late] if mode.dtype in NARROW else []
        if call.training:
            edits.append(functools.partial(with_wide_lookups, self.placement.axis, batch.data))
        if scope.remat:
            edits.append(recompute_marked)
        if self.tuning.kernels_first and call.training:
            edits.append(functools.partial(kernel_gradients_first, self.placement.axis.split))
        if self.placement.gathers_by_layer:
            edits.append(self.placement.gathering(state.weights, in_turn=self.tuning.gathers_in_turn))
        results = _run_edited(run, state, edits) if edits else run(state)
        self.warn(faults_of_sites(survey, sites.assumed))
        return results

    def _mode(self, state: TrainState, training: bool, convolution: Callable[..., Any] | None = None) -> Mode:
        dtype = self.precision.compute_type
        if dtype is None and any(weight.dtype in (jnp.bfloat16, jnp.float16) for weight in state.frozen.values()):
            dtype = jnp.float32  # Left alone, their layers would compute in the weights' own type.
        return Mode(training, dtype, convolution)

    def survey(self, call: Call, state: TrainState, batch: Batch) -> Survey:
        """It is made once for each function and each shape of an example."""
        leaves, structure = jax.tree.flatten(shapes_for_survey(state, batch))
        return self._surveys(call, structure, tuple(leaves))

    @cached_property
    def _surveys(self) -> Callable[..., Survey]:
        @functools.lru_cache(maxsize=64)
        def surveyed(call: Call, structure: Any, leaves: tuple[Any, ...]) -> Survey:
            def traced(state: TrainState, batch: Batch, *, sites: Sites, context: Any) -> tuple[PyTree, Weights]:
                mode = self._mode(state, call.training)
                return self._run(call, mode, _Scope(Axis(), frozenset(), sites, context), state, batch, 0)

            return survey(traced, *jax.tree.unflatten(structure, leaves))

        return surveyed

    def warn(self, faults: Iterable[str]) -> None:
        """Says each thing once, however many steps meet it."""
        for fault in faults:
            if fault not in self._told:
                self._told.add(fault)
                _log.warning("%s", fault)

    def _run(
        self, call: Call, mode: Mode, scope: "_Scope", state: TrainState, batch: Batch, seed: Any
    ) -> tuple[PyTree, Weights]:
        _, user_key, layer_key, stream_key = _keys(seed, state, call.training, call.phase)
        per_row = jax.vmap(jax.random.fold_in, in_axes=(None, 0))
        axis, valid, positions = scope.axis, batch.valid, positions_of(batch)

        model = self.architecture.for_step(state.weights, mode, stream_key)
        momentum = state.scalars["batch_norm_momentum"]
        rows = Rows(valid, axis.sum(valid.sum()), axis, per_row(layer_key, positions), layer_key, momentum, scope.sites)
        step = self._step_context(state, mode, seed)
        ctx = scope.context(step, rows, per_row(user_key, positions), layout_of(batch).microbatch_size)
        with using(rows), adopt_linen(mode, model), marking(model, scope.remat), self.precision.explaining():
            result = call.fn(model, batch.data, ctx)
        result, after = self.architecture.weights_left(model, result)
        return call.read(result, rows), after

    def step_context(self, state: TrainState) -> StepContext:
        return self._step_context(state, self._mode(state, True), self.seed)

    def _step_context(self, state: TrainState, mode: Mode, seed: Any) -> StepContext:
        shared_key, *_, stream_key = _keys(seed, state, mode.training, 0)

        def averaged() -> Any:
            weights = jax.lax.stop_gradient(state.averaged().weights)
            return self.architecture.for_step(weights, dataclasses.replace(mode, training=False), stream_key)

        return StepContext(shared_key, state.step, mode.training, shown_scalars(state.scalars), averaged)

    def each_microbatch(self, fn: Callable[[Batch], PyTree], batch: Batch) -> PyTree:
        """`fn`'s results for one microbatch after another, stacked."""
        if self.placement.layout.microbatches == 1:
            return jax.tree.map(lambda leaf: leaf[None], fn(batch))
        return jax.lax.map(fn, jax.tree.map(layout_of(batch).split, batch))


@dataclass(frozen=True)
class _Scope:
    """All that differs between the real trace and the survey's."""

    axis: Axis
    remat: frozenset[str]
    sites: Sites
    context: type[Context]


def _run_edited(fn: Callable[[TrainState], PyTree], state: TrainState, edits: list[Callable[..., Program]]) -> PyTree:
    """`fn(state)`, as a program whose arguments are the weights and averages that may be split."""

    def of_weights(arguments: list[Weights]) -> PyTree:
        weights, averages = arguments
        return fn(dataclasses.replace(state.with_weights(weights), ema=state.ema and state.ema | averages))

    small = state.small_stats
    arguments = [
        {name: x for name, x in part.items() if name not in small} for part in (state.weights, state.ema or {})
    ]
    return run_edited(of_weights, arguments, edits)


def _keys(seed: Any, state: TrainState, training: bool, phase: int) -> jax.Array:
    """For the whole step, the user's rows, the layers' rows and the model's streams. Stored runs depend on them."""
    # Evaluation has a key of its own that ignores the step, so the same weights always get the same score.
    key = jax.random.fold_in(jax.random.key(seed), state.step + 1 if training else 0)
    # The first four folds are what `split` gives.
    return jax.random.split(jax.random.fold_in(key, 4 + phase) if phase else key, 4)
