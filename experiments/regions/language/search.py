"""Greedy and beam search as one compiled program, whose work follows the sentences that are still unfinished.

The wanted rows wait in a queue. A fixed number of *slots* each search for one row's sentence, at a step of their own,
and take the next row as soon as they finish. Once the queue is empty, the last searches move to fewer slots.

The rules are those of transformers' `generate` with `early_stopping=True` and a length penalty of 1. With one beam,
they amount to greedy search.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from experiments.regions.language.cache import PAGE, LayerCache, pages_for
from experiments.regions.layers import take
from jaxpar.models import Gpt2, Prefix

T = TypeVar("T")

_SHRINK = 2  # Each smaller count of slots is one more loop to compile.
_MOST_LOOPS = 4
_GROUP = 128


class Starts(NamedTuple):
    """Where each row's search starts: its prefix, then `token` at `position`. Only `wanted` rows are searched."""

    prefix: Prefix
    token: jax.Array
    position: jax.Array
    wanted: jax.Array

    @classmethod
    def after(cls, model: Gpt2, prompts: jax.Array, lengths: jax.Array) -> "Starts":
        """For continuing `prompts`, `[rows, longest]`, padded at the end. An empty prompt is not continued."""
        last = jnp.maximum(lengths - 1, 0)
        return cls(model.read(prompts, last), prompts[jnp.arange(len(prompts)), last], last, lengths > 0)


class Sentences(NamedTuple):
    """What a search found.

    Attributes:
        tokens: `[rows, max_tokens]`, filled up with the end token.
        lengths: `[rows]`, with the end token if one was reached; 0 for a row that wasn't wanted.
        work: How many steps were computed, added over all slots, busy or idle.
    """

    tokens: jax.Array
    lengths: jax.Array
    work: jax.Array


class _Slots(NamedTuple):
    """Every array has the slots as its first axis."""

    busy: jax.Array
    row: jax.Array
    step: jax.Array
    last: jax.Array  # [slots, beams]: the token to feed.
    scores: jax.Array  # [slots, beams]: summed log-probabilities.
    tokens: jax.Array  # [slots, beams, max_tokens]
    lineage: jax.Array
    finished: jax.Array  # How many beams have ended.
    best: jax.Array  # The score of the best of those, which is already among the results.
    caches: list[LayerCache]


class _State(NamedTuple):
    slots: _Slots
    taken: jax.Array  # From the queue.
    found: Sentences


@dataclass(frozen=True)
class Search:
    """Call it under `jax.jit`.

    Attributes:
        end_token: Ends a sentence.
        max_tokens: Ends it at the latest.
        slots: How many rows are searched at a time. It changes the speed and the memory, and no rule.
        counts_start: As in transformers 4.19, a sentence that is cut off at `max_tokens` counts its start token too
            when its score is divided by its length.
    """

    end_token: int
    beams: int
    max_tokens: int
    slots: int
    counts_start: bool = False

    def __call__(self, model: Gpt2, starts: Starts) -> Sentences:
        rows = len(starts.wanted)
        queue, queued = jnp.argsort(~starts.wanted, stable=True).astype(jnp.int32), starts.wanted.sum(dtype=jnp.int32)
        counts = [min(self.slots, rows)]
        while counts[-1] >= 2 * _SHRINK and len(counts) < _MOST_LOOPS:
            counts.append(counts[-1] // _SHRINK)

        def more_left_than(count: int, state: _State) -> jax.Array:
            return state.slots.busy.sum() + queued - state.taken > count

        def turn(state: _State) -> _State:
            return self._step(model, starts, self._refilled(state, starts, queue, queued))

        zero = jnp.zeros((), jnp.int32)
        nothing = Sentences(jnp.full((rows, self.max_tokens), self.end_token, jnp.int32), zero.repeat(rows), zero)
        state = _State(self._idle(counts[0], starts.prefix), zero, nothing)
        for fewer in [*counts[1:], 0]:
            state = jax.lax.while_loop(functools.partial(more_left_than, fewer), turn, state)
            busy_first = jnp.argsort(~state.slots.busy, stable=True)[:fewer]
            state = state._replace(slots=_rows_of(state.slots, busy_first))
        return state.found

    def _idle(self, slots: int, prefix: Prefix) -> _Slots:
        wide = jnp.promote_types(prefix.keys[0].dtype, jnp.float32)
        return _Slots(
            busy=jnp.zeros(slots, bool),
            row=jnp.zeros(slots, jnp.int32),
            step=jnp.zeros(slots, jnp.int32),
            last=jnp.zeros((slots, self.beams), jnp.int32),
            scores=jnp.zeros((slots, self.beams), wide),
            tokens=jnp.zeros((slots, self.beams, self.max_tokens), jnp.int32),
            lineage=jnp.zeros((slots, self.beams, pages_for(self.max_tokens) * PAGE), jnp.int32),
            finished=jnp.zeros(slots, jnp.int32),
            best=jnp.zeros(slots, wide),
            caches=[LayerCache.empty(slots, self.beams, self.max_tokens, keys) for keys in prefix.keys],
        )

    def _refilled(self, state: _State, starts: Starts, queue: jax.Array, queued: jax.Array) -> _State:
        """Idle slots take the next rows. What they left in the cache stays there, hidden by the new lineage."""
        slots = state.slots
        idle = ~slots.busy
        place = state.taken + jnp.cumsum(idle, dtype=jnp.int32) - 1
        starting = idle & (place < queued)
        row = jnp.where(starting, queue.at[place].get(mode="clip"), slots.row)

        def reset(array: jax.Array, value: jax.typing.ArrayLike) -> jax.Array:
            return jnp.where(idle.reshape(-1, *[1] * (array.ndim - 1)), jnp.asarray(value, array.dtype), array)

        slots = slots._replace(
            busy=slots.busy | starting,
            row=row,
            step=reset(slots.step, 0),
            last=reset(slots.last, starts.token[row, None]),
            # The beams start alike, so only one may be continued.
            scores=reset(slots.scores, jnp.where(jnp.arange(self.beams) == 0, 0, -jnp.inf)),
            tokens=reset(slots.tokens, self.end_token),
            lineage=reset(slots.lineage, -1),
            finished=reset(slots.finished, 0),
            best=reset(slots.best, -jnp.inf),
        )
        return state._replace(slots=slots, taken=state.taken + starting.sum(dtype=jnp.int32))

    def _step(self, model: Gpt2, starts: Starts, state: _State) -> _State:
        slots, found, beams = state.slots, state.found, self.beams
        now = slots.step[:, None, None] == jnp.arange(slots.lineage.shape[-1])
        lineage = jnp.where(now, jnp.arange(beams, dtype=jnp.int32)[:, None], slots.lineage)
        prefix, caches = _rows_of(starts.prefix, slots.row), list(slots.caches)

        def attend(layer: int, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
            caches[layer] = caches[layer].written(slots.step, keys, values)
            own_prefix = prefix.keys[layer], prefix.values[layer], prefix.mask
            return caches[layer].attend(queries, lineage, slots.step.max() // PAGE + 1, own_prefix)

        logits = model.logits(slots.last, (starts.position[slots.row] + slots.step)[:, None], attend)
        # Each beam can end in one way only, so of twice as many candidates as beams, enough go on.
        scores, parents, tokens = _best_continuations(logits, slots.scores, 2 * beams)
        written = jnp.where(now[..., : self.max_tokens], tokens[..., None], take(slots.tokens, parents))

        length = slots.step + 1
        at_limit = length == self.max_tokens
        ends = tokens == self.end_token
        # A candidate counts as finished only if it would have been one of the beams.
        finishing = ends & (scores > -jnp.inf) & (jnp.arange(2 * beams) < beams)
        finished = slots.finished + finishing.sum(-1, dtype=jnp.int32)
        cut_off = ~ends & (at_limit & ((finished < beams) | (not self.counts_start)))[:, None]
        means = jnp.where(finishing | cut_off, scores / (length[:, None] + self.counts_start * cut_off), -jnp.inf)
        first, score = means.argmax(-1)[:, None], means.max(-1)
        row = jnp.where(slots.busy & (score > slots.best), slots.row, len(found.lengths))
        found = Sentences(
            found.tokens.at[row].set(take(written, first)[:, 0], mode="drop"),
            found.lengths.at[row].set(length, mode="drop"),
            found.work + len(row),
        )

        going_on = jnp.argsort(ends, stable=True)[:, :beams]
        slots = slots._replace(
            busy=slots.busy & (finished < beams) & ~at_limit,
            step=length,
            last=take(tokens, going_on),
            scores=take(jnp.where(ends, -jnp.inf, scores), going_on),
            tokens=take(written, going_on),
            lineage=take(lineage, take(parents, going_on)),
            finished=finished,
            best=jnp.maximum(slots.best, score),
            caches=caches,
        )
        return _State(slots, state.taken, found)


def _best_continuations(logits: jax.Array, scores: jax.Array, count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The summed log-probability, beam and token of each slot's `count` best candidates, from the best down."""
    top, tokens = top_k(logits, min(count, logits.shape[-1]))
    peak = top.max(-1, keepdims=True)  # Slicing `top` instead would make XLA sort where it could select.
    normaliser = peak + jnp.log(jnp.exp(logits - peak).sum(-1, keepdims=True))
    best, place = jax.lax.top_k((top - normaliser + scores[..., None]).reshape(len(scores), -1), count)
    return best, place // top.shape[-1], take(tokens.reshape(len(scores), -1), place)


def top_k(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """`jax.lax.top_k`, faster on a long axis: the k largest lie in the k groups with the largest maxima."""
    *leading, length = values.shape
    groups = length // _GROUP
    if groups <= 2 * k:
        top, place = jax.lax.top_k(values, k)
        return top, place
    grouped = values[..., : groups * _GROUP].reshape(*leading, groups, _GROUP)
    chosen = jnp.sort(jax.lax.top_k(grouped.max(-1), k)[1])  # In order, so that ties still go to the lower index.
    places = (chosen[..., None] * _GROUP + jnp.arange(_GROUP, dtype=jnp.int32)).reshape(*leading, -1)
    rest = jnp.arange(groups * _GROUP, length, dtype=jnp.int32)
    places = jnp.concatenate([places, jnp.broadcast_to(rest, (*leading, len(rest)))], -1)
    top, place = jax.lax.top_k(jnp.take_along_axis(values, places, -1), k)
    return top, jnp.take_along_axis(places, place, -1)


def _rows_of(tree: T, rows: jax.Array) -> T:
    return jax.tree.map(lambda array: array[rows], tree)
