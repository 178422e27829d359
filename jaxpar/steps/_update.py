"""A train step: each phase's gradients and update, then `after_step`, then the average; or nothing at all.

Each device differentiates its own share of the loss: its rows' sum, divided by the whole batch's weight. The shares add
up to the loss, so their gradients are summed, never averaged, and a device that holds only padding adds nothing.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpar._errors import InputError, shorten
from jaxpar._jaxpr import NARROW, programs, used_only_as
from jaxpar._trees import PyTree
from jaxpar.metrics import Totals, of_phases, unless_skipped, with_reading
from jaxpar.optim import learning_rates
from jaxpar.parallel import Batch, layout_of, ratio
from jaxpar.steps._description import Call, Phase, TrainState
from jaxpar.steps._forward import Forward, each_microbatch
from jaxpar.steps._model import FP8_SCALES, Weights
from jaxpar.steps._options import Ema
from jaxpar.steps._survey import without_draws

_BUNDLE_ARRAYS, _SMALL_SIZE = 32, 4096


class Sums(NamedTuple):
    """What adds up over microbatches and devices."""

    loss: jax.Array
    gradients: Weights
    totals: Totals


def gradients_of(
    forward: Forward, phase: Phase, state: TrainState, batch: Batch, reviewed: Call | None = None
) -> tuple[Sums, Weights]:
    """Returns the whole batch's loss, gradients and metrics, and the statistics that it leaves.

    If `check` has wrapped the phase's loss, `reviewed` is the original, which decides whether padding is removed.
    """

    def of_all_devices(forward: Forward, state: TrainState, batch: Batch) -> tuple[Sums, Weights]:
        if layout_of(batch).microbatches == 1:
            sums, stats = _microbatch(phase, forward, state, batch, None)
        else:
            sums, stats = _accumulate(phase, forward, state, batch)
        return forward.placement.axis.sum(_in_sum_types(phase, forward, sums, state, batch)), stats

    sums, stats = forward.over_batch([reviewed or phase.call], of_all_devices, state, batch)
    gradients = {name: gradient.astype(state.params[name].dtype) for name, gradient in sums.gradients.items()}
    if state.loss_scale is not None:
        gradients = {name: gradient / state.loss_scale.factor for name, gradient in gradients.items()}
    return sums._replace(gradients=gradients), stats


def _in_sum_types(phase: Phase, forward: Forward, sums: Sums, state: TrainState, batch: Batch) -> Sums:
    """Has "pmap" do what XLA does otherwise: a gradient crosses devices in the type that its layer computes in."""
    dtype, layout = forward.precision.compute_type, layout_of(batch)
    if forward.placement.axis.programs == 1 or dtype not in NARROW:
        return sums
    first = jax.tree.map(lambda slots: layout.split(slots)[0], batch)
    names = list(sums.gradients)
    program = jax.make_jaxpr(
        lambda own: forward(phase.call, state.with_weights(dict(zip(names, own, strict=True))), first)
    )
    is_cast = used_only_as(programs.pruned(program([state.weights[name] for name in names])), dtype)
    narrow = {name: sums.gradients[name].astype(dtype) for name in itertools.compress(names, is_cast)}
    return sums._replace(gradients=sums.gradients | narrow)


def _accumulate(phase: Phase, forward: Forward, state: TrainState, batch: Batch) -> tuple[Sums, Weights]:
    axis = forward.placement.axis

    # A first pass for the terms' weights. XLA drops whatever they don't depend on, which is usually the model.
    def weigh(microbatch: Batch) -> tuple[dict[str, jax.Array], Totals]:
        (sums, totals), _ = forward(phase.call, state, microbatch)
        return {name: weight for name, (_, weight) in sums.items()}, totals

    weights, totals = each_microbatch(weigh, batch)
    weights = axis.sum({name: each.sum() for name, each in weights.items()})

    # Each microbatch starts from the values that the user's variables had before the step. Only `+=` updates add up.
    written = forward.reviewer.survey(phase.call, state, batch).written
    own = {name: stat for name, stat in state.stats.items() if name in written}

    def add(carry: tuple[Sums, Weights], microbatch: Batch) -> tuple[Sums, Weights]:
        sums, stats = _microbatch(phase, forward, dataclasses.replace(state, stats=carry[1] | own), microbatch, weights)
        stats |= {name: carry[1][name] + (stats[name] - own[name]) for name in own if written[name].adds_to == name}
        return jax.tree.map(lambda old, new: old + new.astype(old.dtype), carry[0], sums), stats

    def add_unless_empty(carry: tuple[Sums, Weights], microbatch: Batch) -> tuple[tuple[Sums, Weights], None]:
        has_rows = axis.sum(microbatch.valid.sum()) > 0
        if forward.tuning.choose is jax.lax.cond:
            return jax.lax.cond(has_rows, add, lambda carry, _: carry, carry, microbatch), None
        # With the sums in no branch, XLA adds them up across devices once, after the loop. Padding adds nothing.
        sums, stats = add(carry, microbatch)
        return (sums, forward.tuning.choose(has_rows, lambda: stats, lambda: carry[1])), None

    nothing = Sums(
        jnp.zeros((), float),
        jax.tree.map(jnp.zeros_like, phase.learners.among(state.params)),
        jax.tree.map(lambda each: jnp.zeros(each.shape[1:], each.dtype), totals),
    )
    return jax.lax.scan(add_unless_empty, (nothing, state.stats), jax.tree.map(layout_of(batch).split, batch))[0]


def _microbatch(
    phase: Phase, forward: Forward, state: TrainState, batch: Batch, weights: dict[str, Any] | None
) -> tuple[Sums, Weights]:
    def scaled_share(learning: Weights, scales: Weights) -> tuple[jax.Array, PyTree]:
        (sums, totals), stats = forward(phase.call, state.with_weights(learning | scales), batch)
        whole = weights or forward.placement.axis.sum({name: weight for name, (_, weight) in sums.items()})
        share = jnp.stack([ratio(total, whole[name]) for name, (total, _) in sums.items()]).sum()
        return share if state.loss_scale is None else share * state.loss_scale.factor, (share, totals, stats)

    learning = phase.learners.among(state.params)
    scales = {name: stat for name, stat in state.stats.items() if name.startswith(FP8_SCALES)}
    (gradients, measured), (share, totals, stats) = jax.grad(scaled_share, (0, 1), has_aux=True)(learning, scales)
    # The scales track the largest values in the whole batch. A layer that didn't run gives zeros, and keeps its own.
    stats |= {name: jnp.where(x.any(), x, scales[name]) for name, x in forward.placement.axis.max(measured).items()}
    # For a complex weight, JAX's gradient is the conjugate of the direction that optax expects.
    return Sums(share, {name: gradient.conj() for name, gradient in gradients.items()}, totals), stats


def updated(forward: Forward, state: TrainState, batch: Batch) -> tuple[TrainState, Totals]:
    """One train step. Its checks for NaN see the same values on every device, so all devices skip together."""
    results: dict[str | None, Totals] = {}
    finite: list[jax.Array] = []
    phases, norms = forward.description.phases, []

    def so_far() -> TrainState:  # Deferred, so that under `lax.cond` a skipped step doesn't compute the update.
        return state

    for phase in phases:
        before = so_far()
        sums, stats = gradients_of(forward, phase, before, batch)
        # Squares, because a gradient whose square overflows would ruin Adam's second moment for good.
        squares = jnp.stack([jnp.sum(each * each.conj()).real for each in _bundled(sums.gradients.values())]).sum()
        finite += [jnp.isfinite(sums.loss), jnp.isfinite(squares), *_stay_finite(stats, before.stats)]
        results[phase.name] = sums.totals
        norms.append(jnp.sqrt(squares))
        so_far = functools.partial(_optimized, phase, before, sums, stats)
    if (after_step := forward.description.after_step) is not None:
        before = so_far()
        written = _written_after_step(forward, after_step, before)
        finite += _stay_finite(written, before.weights)
        so_far = functools.partial(before.with_weights, written)

    applied = jnp.stack(finite).all()
    kept = forward.tuning.choose(
        applied, lambda: _typed_like(state, _averaged(forward.options.ema, so_far())), lambda: state
    )
    totals = _with_readings(phases, unless_skipped(of_phases(results), applied, jnp.stack(norms)), kept)
    if state.loss_scale is not None:
        kept = dataclasses.replace(kept, loss_scale=state.loss_scale.after(applied))
    return dataclasses.replace(kept, step=state.step + 1, skipped=state.skipped + ~applied), totals


def _written_after_step(forward: Forward, after_step: Callable[..., Any], state: TrainState) -> Weights:
    architecture, old = forward.description.architecture, state.weights

    def run() -> Weights:
        model = architecture.ordinary(old)
        return architecture.weights_after(model, after_step(model, forward.step_context(state)))

    new = without_draws(run, after_step)
    if changed := [name for name in old if name not in new or jnp.shape(new[name]) != old[name].shape]:
        raise InputError(f"after_step removed {shorten(changed)}, or changed its shape. It may only change values.")
    written = {name: jnp.asarray(new[name], own.dtype) for name, own in old.items() if new[name] is not own}
    if narrow := [name for name, weight in written.items() if weight.dtype in NARROW]:
        raise InputError(
            f"after_step writes {shorten(narrow, 3)}, which has 16 bits, so small changes would be rounded away. "
            "Build it in float32: precision= still makes its layer compute in 16 bits."
        )
    return written


def _averaged(ema: Ema | None, state: TrainState) -> TrainState:
    if state.ema is None or ema is None:
        return state
    weights, share = state.weights, 1 - (ema.decay(state.step - state.skipped) if callable(ema.decay) else ema.decay)
    means = {name: _towards(mean, weights[name], share) for name, mean in state.ema.items()}
    return dataclasses.replace(state, ema=means)


def _with_readings(phases: Iterable[Phase], totals: Totals, state: TrainState) -> Totals:
    for phase in phases:
        for name, rate in learning_rates(phase.optimizer, phase.own_state(state.opt_state)).items():
            totals = with_reading(totals, name, rate * state.scalars["lr_scale"], phase.name)
    return totals if state.loss_scale is None else with_reading(totals, "loss_scale", state.loss_scale.factor)


def _optimized(phase: Phase, state: TrainState, sums: Sums, stats: Weights) -> TrainState:
    learners, scale = phase.learners, state.scalars["lr_scale"]
    updates, own = phase.optimizer.update(
        learners.as_tree(sums.gradients),
        phase.own_state(state.opt_state),
        learners.as_tree(state.params),
        value=sums.loss,
    )
    params = {name: state.params[name] + scale * change for name, change in learners.as_weights(updates).items()}
    state = dataclasses.replace(state, stats=stats, opt_state=phase.with_own_state(state.opt_state, own))
    return state.with_weights(params)


def _stay_finite(new: Weights, old: Weights) -> list[jax.Array]:
    """A constant such as an attention mask may hold infinities; only what turns non-finite counts."""
    pairs = zip(_bundled(new.values()), _bundled(old[name].astype(new[name].dtype) for name in new), strict=True)
    return [(jnp.isfinite(now) | (now == was)).all() for now, was in pairs]


def _bundled(arrays: Iterable[jax.Array]) -> list[jax.Array]:
    """Stacks small arrays that are alike. A reduction for each of thousands would triple the time to compile."""
    alike: dict[Any, list[jax.Array]] = {}
    for array in arrays:
        alike.setdefault((array.shape, array.dtype), []).append(array)
    bundles = []
    for group in alike.values():
        count = _BUNDLE_ARRAYS if group[0].size <= _SMALL_SIZE else 1
        for start in range(0, len(group), count):
            bundles.append(group[start] if count == 1 else jnp.stack(group[start : start + count]))
    return bundles


def _typed_like(old: TrainState, new: TrainState) -> TrainState:
    return jax.tree.map(lambda was, now: now if now is was else jnp.asarray(now, was.dtype), old, new)


def _towards(mean: jax.Array, value: jax.Array, share: Any) -> jax.Array:
    return jnp.where(value == mean, mean, mean + share * (value - mean))
