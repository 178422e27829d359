"""The train step.

Each device differentiates its own share of the loss: its rows' sum, divided by the whole batch's weight. The shares add
up to the loss, so their gradients are summed, never averaged, and a device that holds only padding adds nothing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxpar._trees import PyTree
from jaxpar.data._batch import Batch, layout_of
from jaxpar.metrics._totals import Totals, pack, unless_skipped, with_reading
from jaxpar.optim._optimizers import learning_rate_in
from jaxpar.parallel._collectives import ratio
from jaxpar.steps._forward import Forward, UserFunction
from jaxpar.steps._model import Weights
from jaxpar.steps._objective import tally
from jaxpar.steps._state import Ema, TrainState


class _Sums(NamedTuple):
    """What adds up over microbatches and devices."""

    loss: jax.Array
    gradients: Weights
    totals: Totals


@dataclasses.dataclass(frozen=True)
class TrainStep:
    forward: Forward
    loss: UserFunction
    optimizer: optax.GradientTransformationExtraArgs
    ema: Ema | None

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Totals]:
        (loss, gradients, totals), stats = self.differentiate(state, batch)
        if state.loss_scale is not None:
            gradients = {name: gradient / state.loss_scale.factor for name, gradient in gradients.items()}

        # A constant such as an attention mask may hold infinities; only what turns non-finite counts.
        changed = {name: jnp.where(stat == state.stats[name], 0, stat) for name, stat in stats.items()}
        applied = _all_finite(loss, gradients, changed)
        choose = jax.lax.cond if self.forward.strategy.on_cpu else _by_select
        kept = choose(applied, lambda: self._update(state, gradients, stats, loss), lambda: state)

        totals = unless_skipped(totals, applied)
        if (rate := learning_rate_in(kept.opt_state)) is not None:
            totals = with_reading(totals, "learning_rate", rate * state.scalars["lr_scale"])
        if state.loss_scale is not None:
            totals = with_reading(totals, "loss_scale", state.loss_scale.factor)
            kept = dataclasses.replace(kept, loss_scale=state.loss_scale.after(applied))
        return dataclasses.replace(kept, step=state.step + 1, skipped=state.skipped + ~applied), totals

    def differentiate(self, state: TrainState, batch: Batch) -> tuple[_Sums, Weights]:
        """The whole batch's loss, gradients and metrics, and the statistics that it leaves."""
        return self.forward.strategy.over_batch(self._differentiate)(state, batch)

    def _update(self, state: TrainState, gradients: Weights, stats: Weights, loss: jax.Array) -> TrainState:
        architecture = self.forward.architecture
        updates, opt_state = self.optimizer.update(
            architecture.as_tree(gradients), state.opt_state, architecture.as_tree(state.params), value=loss
        )
        scale = state.scalars["lr_scale"]
        params = {
            name: state.params[name] + scale * change for name, change in architecture.as_weights(updates).items()
        }
        ema = state.ema
        if ema is not None and self.ema is not None:
            current = params | stats
            ema = {name: _towards(mean, current[name], 1 - self.ema.decay) for name, mean in ema.items()}
        updated = dataclasses.replace(state, params=params, stats=stats, opt_state=opt_state, ema=ema)
        return jax.tree.map(lambda new, old: new if new is old else jnp.asarray(new, old.dtype), updated, state)

    def _differentiate(self, state: TrainState, batch: Batch) -> tuple[_Sums, Weights]:
        strategy = self.forward.strategy
        if strategy.layout.microbatches == 1:
            sums, stats = self._microbatch(state, batch, None)
        else:
            sums, stats = self._accumulate(state, batch)
        return strategy.axis.sum(sums), stats

    def _accumulate(self, state: TrainState, batch: Batch) -> tuple[_Sums, Weights]:
        strategy = self.forward.strategy

        # A first pass for the terms' weights. XLA drops whatever they don't depend on, which is usually the model.
        def weigh(microbatch: Batch) -> tuple[dict[str, jax.Array], Totals]:
            sums, totals, _ = self._terms(state, microbatch)
            return {name: weight for name, (_, weight) in sums.items()}, totals

        weights, totals = self.forward.each_microbatch(weigh, batch)
        weights = strategy.axis.sum({name: each.sum() for name, each in weights.items()})

        def add(carry: tuple[_Sums, Weights], microbatch: Batch) -> tuple[_Sums, Weights]:
            sums, stats = self._microbatch(dataclasses.replace(state, stats=carry[1]), microbatch, weights)
            return jax.tree.map(lambda old, new: old + new.astype(old.dtype), carry[0], sums), stats

        def add_unless_empty(carry: tuple[_Sums, Weights], microbatch: Batch) -> tuple[tuple[_Sums, Weights], None]:
            has_rows = strategy.axis.sum(microbatch.valid.sum()) > 0
            return jax.lax.cond(has_rows, add, lambda carry, _: carry, carry, microbatch), None

        nothing = _Sums(
            jnp.zeros((), float),
            jax.tree.map(jnp.zeros_like, state.params),
            jax.tree.map(lambda each: jnp.zeros(each.shape[1:], each.dtype), totals),
        )
        return jax.lax.scan(add_unless_empty, (nothing, state.stats), jax.tree.map(layout_of(batch).split, batch))[0]

    def _microbatch(self, state: TrainState, batch: Batch, weights: dict[str, Any] | None) -> tuple[_Sums, Weights]:
        def scaled_share(params: Weights) -> tuple[jax.Array, PyTree]:
            sums, totals, stats = self._terms(dataclasses.replace(state, params=params), batch)
            whole = weights or self.forward.strategy.axis.sum({name: weight for name, (_, weight) in sums.items()})
            share = jnp.stack([ratio(total, whole[name]) for name, (total, _) in sums.items()]).sum()
            return share if state.loss_scale is None else share * state.loss_scale.factor, (share, totals, stats)

        gradients, (share, totals, stats) = jax.grad(scaled_share, has_aux=True)(state.params)
        # For a complex weight, JAX's gradient is the conjugate of the direction that optax expects.
        return _Sums(share, {name: gradient.conj() for name, gradient in gradients.items()}, totals), stats

    def _terms(self, state: TrainState, batch: Batch) -> tuple[dict[str, Any], Totals, Weights]:
        result, stats = self.forward(self.loss, state, batch, training=True)
        terms, metrics = tally(result, batch.valid)
        totals = pack(terms, metrics, batch.valid.sum(), training=True)
        return {name: term.sums for name, term in terms.items()}, totals, stats


def _all_finite(loss: jax.Array, gradients: Weights, stats: Weights) -> jax.Array:
    """Its inputs are the same on every device, so all devices skip together."""
    # Squares, because a gradient whose square overflows would ruin Adam's second moment for good.
    squares = sum(jnp.sum(gradient * gradient.conj()).real for gradient in gradients.values())
    return jnp.stack([jnp.isfinite(value).all() for value in (loss, squares, *stats.values())]).all()


def _by_select(condition: jax.Array, if_true: Callable[[], PyTree], if_false: Callable[[], PyTree]) -> PyTree:
    """`lax.cond` with both sides computed. A branch saves a CPU its copies, but makes a GPU wait for the host."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true(), if_false())


def _towards(mean: jax.Array, value: jax.Array, share: float) -> jax.Array:
    return jnp.where(value == mean, mean, mean + share * (value - mean))
