"""What a train step does to the state: each phase's update, then `after_step`, then the average; or nothing at all."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxpar._errors import InputError, shorten
from jaxpar._jaxpr import NARROW
from jaxpar.metrics import Totals, of_phases, unless_skipped, with_reading
from jaxpar.optim import learning_rates
from jaxpar.parallel import Batch
from jaxpar.steps._description import Phase
from jaxpar.steps._draws import without_draws
from jaxpar.steps._forward import Forward
from jaxpar.steps._gradients import Sums, gradients_of
from jaxpar.steps._model import Weights
from jaxpar.steps._options import Ema
from jaxpar.steps._state import TrainState

_BUNDLE_ARRAYS, _SMALL_SIZE = 32, 4096


def updated(forward: Forward, state: TrainState, batch: Batch) -> tuple[TrainState, Totals]:
    """One train step. Its checks for NaN see the same values on every device, so all devices skip together."""
    results: dict[str | None, Totals] = {}
    finite: list[jax.Array] = []
    phases, norms = forward.description.phases, []

    def so_far() -> TrainState:  # A function, so that a backend which branches leaves a skipped update undone.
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
