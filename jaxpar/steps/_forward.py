"""One call of the user's function on one microbatch, with the model, the keys and the row mask in place."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from jaxpar import _jaxpr
from jaxpar._jaxpr import NARROW, Program, run_edited
from jaxpar._trees import PyTree, named_leaves
from jaxpar.backend import Tuning
from jaxpar.nn import Mode, adopt_linen, marking
from jaxpar.parallel import (
    Axis,
    Batch,
    Padding,
    Placement,
    Rows,
    Sites,
    SplitShapes,
    count_of,
    layout_of,
    positions_of,
    real_slots,
    using,
)
from jaxpar.steps._context import Context, StepContext
from jaxpar.steps._description import Call, StepDescription, TrainState, shown_scalars
from jaxpar.steps._model import Weights, refusing_constraints
from jaxpar.steps._options import Precision, StepOptions
from jaxpar.steps._review import Reviewer
from jaxpar.steps._survey import SurveyContext

Edit = Callable[[Program], Program]


@dataclass(frozen=True, eq=False)
class Forward:
    """Calls the user's functions for the train, eval and predict steps of one description on one placement.

    Attributes:
        cuts: Into how many microbatches a batch is cut for the functions whose result that can't change.
        _divided: A function that crosses rows is run by a copy of this object, which gives it all real rows at once
            and no padding. On that copy, this is the original.
    """

    description: StepDescription
    placement: Placement
    cuts: int = 1
    _divided: "Forward | None" = None

    @property
    def options(self) -> StepOptions:
        return self.description.options

    @cached_property
    def precision(self) -> Precision:
        return self.options.numbers

    @cached_property
    def tuning(self) -> Tuning:
        return self.placement.tuning

    @cached_property
    def reviewer(self) -> Reviewer:
        def traced(call: Call, state: TrainState, batch: Batch, sites: Sites) -> Weights:
            after = self._run(call, state, batch, 0, sites)[1]
            return after if call.training else state.weights

        return self._divided.reviewer if self._divided else Reviewer(traced, self.placement.layout)

    def split_shapes(self, state: TrainState) -> SplitShapes:
        return self.placement.slicing(state.weights, self.description.fsdp_axes).shapes(state.weights)

    def over_batch(
        self,
        calls: Sequence[Call],
        fn: Callable[..., PyTree],
        state: TrainState,
        batch: Batch,
        *more: PyTree,
        per_row: bool = False,
    ) -> PyTree:
        """Runs `fn(forward, state, batch, *more)` as `Placement.over_batch` does, on the rows that `calls` need."""
        forward, slots, count = self, None, len(batch.valid)
        if self.cuts > 1 and self.reviewer.may_cut(calls, state, batch):
            batch = dataclasses.replace(batch, _layout=layout_of(batch).cut(self.cuts))
        if sum(self.reviewer.needs_whole_batch(call, state, batch) for call in calls):  # Any of them may be refused.
            forward = dataclasses.replace(self, placement=self.placement.undivided(), _divided=self)
            if layout_of(batch).microbatches > 1 or count_of(batch) != (count, count):
                slots, layout = real_slots(batch), dataclasses.replace(layout_of(batch), microbatches=1)
                real = jax.tree.map(lambda field: forward.placement.axis.own(field[slots]), batch)
                batch = dataclasses.replace(real, _layout=layout)

        def of_rows(shared: tuple[Any, ...], batch: Batch) -> PyTree:
            return fn(forward, shared[0], batch, *shared[1:])

        run, inputs = (
            forward.placement.over_batch(of_rows, self.split_shapes(state), per_row=per_row),
            ((state, *more), batch),
        )
        if len(batch.valid) % len(self.placement.devices) and jax.__version_info__ < (0, 12):
            results = run_edited(lambda inputs: run(*inputs), inputs, [_jaxpr.with_int32_scatters])
        else:
            results = run(*inputs)
        if slots is None or not per_row:
            return results
        return jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype).at[slots].set(x), results)

    def __call__(self, call: Call, state: TrainState, batch: Batch, seed: Any = None) -> tuple[PyTree, Weights]:
        """Inside `over_batch`, returns the function's result as `call` reads it, and the statistics that it left."""
        survey, count, is_whole = self.reviewer.survey(call, state, batch), count_of(batch), self._divided is not None
        sites = survey.known_sites(len(batch.valid) if is_whole else layout_of(batch).microbatch_size)

        def run(state: TrainState) -> tuple[PyTree, Weights, list[jax.Array]]:
            result, after, overflows = self._run(call, state, batch, seed, sites)
            stats = {name: jnp.asarray(after.get(name, old), old.dtype) for name, old in state.stats.items()}
            return result, stats, overflows

        def checked(state: TrainState) -> tuple[PyTree, Weights, list[jax.Array]]:
            error, (result, stats, overflows) = checkify.checkify(run)(state)
            return result, stats, [*overflows, *(x for x in jax.tree.leaves(error) if x.dtype == bool)]

        fn, edits = (
            checked if survey.has_inner_counts else run,
            self._edits(call, state, batch, survey.has_narrow_lookups),
        )
        result, stats, overflows = _run_edited(fn, state, edits) if edits else fn(state)
        if overflows:
            result = call.with_overflows(result, jnp.stack(overflows).sum(), self.placement.axis)
        return result, state.stats if is_whole and count and not count.real else stats

    def _edits(self, call: Call, state: TrainState, batch: Batch, has_narrow_lookups: bool) -> list[Edit]:
        """What is done to the function's traced program before it is differentiated, in this order."""
        edits: list[Edit] = [_jaxpr.rounded_late] if self._mode(state, call.training).dtype in NARROW else []
        if call.training and has_narrow_lookups:
            edits.append(functools.partial(_jaxpr.with_wide_lookups, self.placement.axis.split, batch.data))
        if call.training and self.options.remat:
            edits.append(self._recomputation(call, state, batch))
        if call.training and self.tuning.kernels_first:
            edits.append(functools.partial(_jaxpr.kernel_gradients_first, self.placement.axis.split))
        if self.placement.gathers_by_layer:
            slicing = self.placement.slicing(state.weights, self.description.fsdp_axes)
            axes = [slicing.axis(x.shape, name) for name, x in named_leaves(_splittable(state)).items()]
            edits.append(_jaxpr.Gathering(axes, slicing.parts, slicing.along, self.tuning.gathers_in_turn))
        return edits

    def _recomputation(self, call: Call, state: TrainState, batch: Batch) -> Edit:
        placement, learners = self.placement, set(self.description.phases[call.phase].learners.names)
        learns = [name.removeprefix("0/") in learners for name in named_leaves(_splittable(state))]
        # Barriers would keep XLA from adding up whole gradients once for all microbatches, and change exact bits.
        is_replicated = placement.axis.name is None and len(placement.devices) > placement.weight_parts == 1
        in_order = not (self.options.exact or (is_replicated and layout_of(batch).microbatches > 1))
        return _jaxpr.Recomputation(self.options.remat_level or "full", bool(self.description.remat), learns, in_order)

    def _mode(self, state: TrainState, training: bool, convolution: Callable[..., Any] | None = None) -> Mode:
        dtype = self.precision.compute_type
        if dtype is None and any(weight.dtype in NARROW for weight in state.frozen.values()):
            dtype = jnp.float32  # Left alone, their layers would compute in the weights' own type.
        return Mode(training, dtype, convolution)

    def _run(
        self, call: Call, state: TrainState, batch: Batch, seed: Any, sites: Sites
    ) -> tuple[PyTree, Weights, list[jax.Array]]:
        """A survey's abstract trace comes through here too. It is the same on any devices, and has no remat."""
        axis, context = (Axis(), SurveyContext) if sites.is_survey else (self.placement.axis, Context)
        mode = self._mode(state, call.training, None if sites.is_survey else self.tuning.convolution)
        remat = self.description.remat if call.training and not sites.is_survey else frozenset()
        seed = self.options.seed if seed is None else seed
        _, user_key, layer_key, stream_key = _keys(seed, state, call.training, call.phase)
        per_row = jax.vmap(jax.random.fold_in, in_axes=(None, 0))
        valid, positions = batch.valid, positions_of(batch)

        model = self.description.architecture.for_step(state.weights, mode, stream_key)
        momentum, padding = state.scalars["batch_norm_momentum"], Padding.NONE if self._divided else Padding.PRESENT
        keys = per_row(layer_key, positions)
        rows = Rows(valid, axis.sum(valid.sum()), axis, keys, layer_key, momentum, sites, padding)
        step = self.step_context(state, mode, seed)
        ctx = context(step, rows, per_row(user_key, positions), layout_of(batch).microbatch_size)
        with (
            using(rows),
            adopt_linen(mode, model),
            marking(model, remat),
            self.precision.explaining(),
            refusing_constraints(),
        ):
            result = call.fn(model, batch.data, ctx)
        result, after = self.description.architecture.weights_left(model, result)
        return call.read(result, rows), after, rows.overflows

    def step_context(self, state: TrainState, mode: Mode | None = None, seed: Any = None) -> StepContext:
        """The part of `ctx` that has no rows. By default it is that of a train step."""
        mode = mode or self._mode(state, True)
        shared_key, *_, stream_key = _keys(self.options.seed if seed is None else seed, state, mode.training, 0)

        def averaged() -> Any:
            weights = jax.lax.stop_gradient(state.averaged().weights)
            return self.description.architecture.for_step(
                weights, dataclasses.replace(mode, training=False), stream_key
            )

        return StepContext(shared_key, state.step, mode.training, shown_scalars(state.scalars), averaged)


def each_microbatch(fn: Callable[[Batch], PyTree], batch: Batch) -> PyTree:
    """`fn`'s results for one microbatch after another, stacked."""
    if layout_of(batch).microbatches == 1:
        return jax.tree.map(lambda leaf: leaf[None], fn(batch))
    return jax.lax.map(fn, jax.tree.map(layout_of(batch).split, batch))


def _run_edited(fn: Callable[[TrainState], PyTree], state: TrainState, edits: list[Edit]) -> PyTree:
    """Runs `fn(state)` as an edited program, whose arguments are the weights and averages that may be split."""

    def of_weights(arguments: list[Weights]) -> PyTree:
        weights, averages = arguments
        return fn(dataclasses.replace(state.with_weights(weights), ema=state.ema and state.ema | averages))

    return run_edited(of_weights, _splittable(state), edits)


def _splittable(state: TrainState) -> list[Weights]:
    small = state.small_stats
    return [{name: x for name, x in part.items() if name not in small} for part in (state.weights, state.ema or {})]


def _keys(seed: Any, state: TrainState, training: bool, phase: int) -> jax.Array:
    """Four keys: the step's, and those for the user's rows, the layers and the streams. Stored runs depend on them."""
    # Evaluation has a key of its own that ignores the step, so the same weights always get the same score.
    # Under a vmap, JAX's other generators draw for all rows from the first one's key.
    key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), state.step + 1 if training else 0)
    # The first four folds are what `split` gives.
    return jax.random.split(jax.random.fold_in(key, 4 + phase) if phase else key, 4)
