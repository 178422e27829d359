"""Finds why a step was skipped, by running it again with every layer watched. That is compiled only when needed."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar._trees import PyTree
from jaxpar.metrics import Mean
from jaxpar.nn import watching, without_state
from jaxpar.parallel import Batch, Holds, Role, Rows, current_rows, layout_of
from jaxpar.steps._context import Context, Penalty, read_for_training, terms_and_metrics
from jaxpar.steps._description import Call, Phase, TrainState
from jaxpar.steps._forward import Forward, each_microbatch

_MOST_PLACES = 4096
_TERM = "the loss term"


@dataclass(frozen=True)
class Finding:
    """What made one phase of a step non-finite.

    Attributes:
        place: Where a NaN or an infinity first appears; None if no array with rows shows it.
        rows: The batch's rows that have it there.
        parameters: Those whose gradients it reaches.
        is_harmful: Whether it reaches those or the loss. An infinity that masks a softmax does neither.
    """

    phase: str | None
    place: str | None
    rows: list[int]
    parameters: list[str]
    is_harmful: bool


class Diagnosis:
    """Examines one phase. It has no loss scale, so it finds nothing in a step that only the scale made overflow."""

    def __init__(self, forward: Forward, phase: Phase) -> None:
        self._placement, self._phase, self._watch = forward.placement, phase, _Watch(phase)
        self._step = jax.jit(functools.partial(forward.over_batch, [phase.call], self._watch.flags, per_row=True))

    def __call__(self, state: TrainState, batch: Batch, rows: int) -> Finding:
        """All hosts must call this together. `rows` is the number of real rows in the batch."""
        flags = self._placement.rows_to_host((*self._step(state, batch), batch.valid), layout_of(batch), rows)
        forwards, backwards, gradients = (each & flags[-1][:, None] for each in flags[:-1])
        names, phase = self._phase.learners.names, self._phase.name
        parameters = [name for name, is_hit in zip(names, gradients.any(0), strict=True) if is_hit]
        places = self._watch.places
        is_harmful = bool(parameters) or any(places[at].startswith(_TERM) for at in np.flatnonzero(forwards.any(0)))
        for hits, order, text in ((forwards, 1, "{}"), (backwards, -1, "the gradient that reaches {}")):
            for number in np.flatnonzero(hits.any(0))[::order][:1]:
                hit_rows = np.flatnonzero(hits[:, number]).tolist()
                return Finding(phase, text.format(places[number]), hit_rows, parameters, is_harmful)
        return Finding(phase, None, [], parameters, is_harmful)


class _Watch:
    """Adds a zero for each row to each watched array. That zero's gradient shows where the backward pass fails."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._call = Call(self._watched_loss, self._read, training=True, phase=phase.number)
        self.places: list[str] = []
        self._flags: list[jax.Array] = []

    def flags(self, forward: Forward, state: TrainState, batch: Batch) -> tuple[jax.Array, ...]:
        """For each slot: which places are non-finite, forwards and backwards, and which parameters' gradients."""
        each = each_microbatch(lambda rows: self._microbatch(forward, state, rows), batch)
        return jax.tree.map(layout_of(batch).join, each)

    def _microbatch(self, forward: Forward, state: TrainState, batch: Batch) -> tuple[jax.Array, ...]:
        def loss(learning: PyTree, zeros: jax.Array) -> tuple[jax.Array, jax.Array]:
            watched = dataclasses.replace(batch, data=(batch.data, zeros))
            return forward(self._call, state.with_weights(learning), watched)[0]

        slots, learners = len(batch.valid), self._phase.learners
        (gradients, backwards), forwards = jax.grad(loss, (0, 1), has_aux=True)(
            learners.among(state.params), jnp.zeros((slots, _MOST_PLACES), jnp.float32)
        )
        reached = jnp.stack([~jnp.isfinite(jnp.sum(jnp.abs(gradients[name]) ** 2)) for name in learners.names])
        return forwards, ~jnp.isfinite(backwards[:, : forwards.shape[1]]), jnp.tile(reached, (slots, 1))

    def _watched_loss(self, model: Any, batch: tuple[PyTree, jax.Array], ctx: Context) -> Any:
        data, self._zeros = batch
        self.places, self._flags = [], []
        with watching(model, self._note):
            terms, _ = terms_and_metrics(without_state(self._phase.loss(model, data, ctx))[0])
        for name, term in terms.items():
            if isinstance(term, Mean):
                weights = jnp.asarray(term.weights)
                weights = weights.reshape(weights.shape + (1,) * (jnp.ndim(term.values) - weights.ndim))
                self._note(f"{_TERM} {name!r}", jnp.where(weights != 0, term.values, 0))
            elif not isinstance(term, Penalty):
                self._note(f"{_TERM} {name!r}", term)
        return terms

    def _read(self, terms: Any, rows: Rows) -> tuple[jax.Array, jax.Array]:
        sums, _ = read_for_training(terms, rows)
        loss = sum(total / jnp.maximum(weight, 1) for total, weight in sums.values())
        return jnp.asarray(loss), jnp.stack([*self._flags, jnp.zeros_like(rows.valid)], 1)

    def _note(self, place: str, x: Any) -> Any:
        rows, count = current_rows(), len(self._zeros)
        is_float = isinstance(x, jax.Array) and x.ndim and x.size and jnp.issubdtype(x.dtype, jnp.floating)
        if rows is None or not is_float or len(self.places) == _MOST_PLACES - 1:
            return x
        where = rows.find(x, "", Role.INPUT, count)
        if where is None or where.holds is not Holds.LOCAL:
            return x
        by_row = where.by_row(x, count)
        zeros = self._zeros[:, len(self.places)].reshape(count, *[1] * (by_row.ndim - 1))
        self.places.append(place)
        self._flags.append(~jnp.isfinite(by_row.reshape(count, -1)).all(1))
        return where.from_rows(by_row + zeros.astype(x.dtype))
