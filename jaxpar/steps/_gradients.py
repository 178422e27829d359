"""One phase's loss and gradients over the whole batch.

Each device differentiates its own share of the loss: its rows' sum, divided by the whole batch's weight. The shares add
up to the loss, so their gradients are summed, never averaged, and a device that holds only padding adds nothing.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpar._jaxpr import NARROW, pruned, used_only_as
from jaxpar._trees import PyTree
from jaxpar.metrics import Totals
from jaxpar.parallel import Batch, layout_of, ratio
from jaxpar.steps._description import Call, Phase
from jaxpar.steps._forward import Forward, each_microbatch
from jaxpar.steps._model import Weights
from jaxpar.steps._state import TrainState

# Linen's FP8 layers keep their scales in this collection, and hand back new values in place of their gradients.
_FP8_SCALES = "_overwrite_with_gradient/"


class Sums(NamedTuple):
    """What adds up over microbatches and devices."""

    loss: jax.Array
    gradients: Weights
    totals: Totals


def gradients_of(
    forward: Forward, phase: Phase, state: TrainState, batch: Batch, reviewed: Call | None = None
) -> tuple[Sums, Weights]:
    """Returns the whole batch's loss, gradients and metrics, and the statistics that it leaves.

    If the phase's loss only wraps another to watch it, that one is `reviewed` and decides which rows both are given.
    """

    def of_all_devices(forward: Forward, state: TrainState, batch: Batch) -> tuple[Sums, Weights]:
        if forward.placement.layout.microbatches == 1:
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
    is_cast = used_only_as(pruned(program([state.weights[name] for name in names])), dtype)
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

    # Each microbatch finds the user's own variables as the step did, so that they move once. Only sums add up.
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
    scales = {name: stat for name, stat in state.stats.items() if name.startswith(_FP8_SCALES)}
    (gradients, measured), (share, totals, stats) = jax.grad(scaled_share, (0, 1), has_aux=True)(learning, scales)
    # The scales track the largest values in the whole batch. A layer that didn't run gives zeros, and keeps its own.
    stats |= {name: jnp.where(x.any(), x, scales[name]) for name, x in forward.placement.axis.max(measured).items()}
    # For a complex weight, JAX's gradient is the conjugate of the direction that optax expects.
    return Sums(share, {name: gradient.conj() for name, gradient in gradients.items()}, totals), stats
