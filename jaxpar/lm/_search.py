"""Greedy search, sampling and beam search as one compiled loop.

A *slot* searches for one row's text. Usually each row has its own, and all take their steps together, so the rows and
the weights may be split over devices. With `slots`, the rows wait in a queue instead, and a slot takes the next one as
soon as it is free. Once the queue is empty, the last searches move to fewer slots.

Beams follow the rules of transformers' `generate` with `early_stopping=True` and a length penalty of 1.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxpar._errors import InputError, check_count
from jaxpar._jaxpr import vouching
from jaxpar.lm._cache import LayerCache
from jaxpar.lm._choices import best_continuations, drawn
from jaxpar.models import LanguageModel, Prefix

T = TypeVar("T")

_SHRINK = 2  # Each smaller count of slots is one more loop to compile.
_MOST_LOOPS = 4
# The steps in a page of the cache. A queue pays where most texts end long before `max_tokens`, and so do short pages.
_PAGE, _PAGE_OF_A_QUEUE = 128, 8


class Starts(NamedTuple):
    """Where each row's search starts: its prefix, then `token` at `position`. Only `wanted` rows are searched.

    Attributes:
        keys: For sampling, a PRNG key for each row.
    """

    prefix: Prefix
    token: jax.Array
    position: jax.Array
    wanted: jax.Array
    keys: jax.Array | None = None

    @classmethod
    def after(
        cls, model: LanguageModel, prompts: jax.Array, lengths: jax.Array, keys: jax.Array | None = None
    ) -> "Starts":
        """For continuing `prompts`, `[rows, longest]`, padded at the end. An empty prompt is not continued."""
        last = jnp.maximum(lengths - 1, 0)
        token = jnp.take_along_axis(prompts, last[:, None], 1)[:, 0]
        return cls(jax.lax.stop_gradient(model).read(prompts, last), token, last, lengths > 0, keys)

    def repeated(self, count: int) -> "Starts":
        """Each row `count` times in a row, each time with a key of its own."""
        keys = None if self.keys is None else jax.vmap(lambda key: jax.random.split(key, count))(self.keys).reshape(-1)
        return jax.tree.map(lambda x: jnp.repeat(x, count, 0), self._replace(keys=None))._replace(keys=keys)


class Texts(NamedTuple):
    """What a search found.

    Attributes:
        tokens: `[rows, max_tokens]`, filled up with the first stop token, or else with 0.
        lengths: `[rows]`, with the stop token if one was reached; 0 for a row that wasn't wanted.
        work: How many steps were computed, added over all slots, busy or idle.
    """

    tokens: jax.Array
    lengths: jax.Array
    work: jax.Array


class _Slots(NamedTuple):
    """Every array has the slots as its first axis."""

    busy: jax.Array
    step: jax.Array
    last: jax.Array  # [slots, beams]: the token to feed.
    scores: jax.Array  # [slots, beams]: summed log-probabilities.
    tokens: jax.Array  # [slots, beams, max_tokens]
    lineage: jax.Array
    finished: jax.Array  # How many beams have ended.
    best: jax.Array  # The score of the best of those, whose tokens and length come next.
    text: jax.Array
    length: jax.Array
    caches: list[LayerCache]


class _Queue(NamedTuple):
    slots: _Slots
    rows: jax.Array  # The row of each slot.
    taken: jax.Array
    found: Texts


@dataclass(frozen=True)
class Search:
    """Generates inside a loss or a predict function, or under your own `jax.jit`: call it with a model and `Starts`.

    No gradient passes through it. `jaxpar.lm.generate` describes the attributes that it shares.

    Attributes:
        slots: How many rows are searched at a time, from a queue. It changes the speed and the memory, and no rule.
            In a trainer, put such a search into `jaxpar.parallel.per_device`, so that each device has its own queue.
        counts_start: As in transformers 4.19, a text that is cut off at `max_tokens` counts its start token too when
            its score is divided by its length.
    """

    stop: tuple[int, ...]
    max_tokens: int
    beams: int = 1
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    slots: int | None = None
    counts_start: bool = False

    def __post_init__(self) -> None:
        for name in ("max_tokens", "beams", "top_k", "slots"):
            check_count(name, getattr(self, name), optional=name in ("top_k", "slots"))
        if not (0 <= self.temperature < math.inf and 0 < self.top_p <= 1):
            raise InputError(
                f"temperature must be at least 0, and top_p above 0 and at most 1, not {self.temperature} and "
                f"{self.top_p}."
            )
        if self.temperature and self.beams > 1:
            raise InputError("Beams are never drawn at random. Leave out either beams or temperature.")

    def __call__(self, model: LanguageModel, starts: Starts) -> Texts:
        if self.temperature and starts.keys is None:
            raise InputError("Sampling needs a key for each row. Give Starts keys, such as ctx.keys.")
        model, starts = jax.lax.stop_gradient(model), starts._replace(prefix=jax.lax.stop_gradient(starts.prefix))
        if self.slots:
            return self._queued(model, starts, self.slots)
        first = self._started(starts, self._empty_caches(len(starts.wanted), starts.prefix))
        with vouching():  # The rows share the number of turns, which changes none of their texts.
            step = functools.partial(self._step, model, starts)
            slots = jax.lax.while_loop(lambda slots: slots.busy.any(), step, first)
            return Texts(slots.text, slots.length, slots.step.sum())

    @property
    def _pages(self) -> tuple[int, int]:
        """How many pages the cache has, and how many steps each."""
        count = math.ceil(self.max_tokens / (_PAGE_OF_A_QUEUE if self.slots else _PAGE))
        return count, math.ceil(self.max_tokens / count)

    def _empty_caches(self, slots: int, prefix: Prefix) -> list[LayerCache]:
        return [LayerCache.empty(slots, math.prod(self._pages) * self.beams, keys) for keys in prefix.keys]

    def _started(self, starts: Starts, caches: list[LayerCache]) -> _Slots:
        """A slot for each of these rows. What is in the `caches` is hidden by the new lineage."""
        count, wide = len(starts.wanted), jnp.promote_types(caches[0].keys.dtype, jnp.float32)
        zeros, text = jnp.zeros(count, jnp.int32), jnp.full((count, self.max_tokens), (*self.stop, 0)[0], jnp.int32)
        return _Slots(
            busy=starts.wanted,
            step=zeros,
            last=jnp.repeat(starts.token.astype(jnp.int32)[:, None], self.beams, 1),
            # The beams start alike, so only one may be continued.
            scores=jnp.full((count, self.beams), -jnp.inf, wide).at[:, 0].set(0),
            tokens=jnp.repeat(text[:, None], self.beams, 1),
            lineage=jnp.full((count, self.beams, math.prod(self._pages)), -1, jnp.int32),
            finished=zeros,
            best=jnp.full(count, -jnp.inf, wide),
            text=text,
            length=zeros,
            caches=caches,
        )

    def _queued(self, model: LanguageModel, starts: Starts, most: int) -> Texts:
        rows = len(starts.wanted)
        order, queued = jnp.argsort(~starts.wanted, stable=True).astype(jnp.int32), starts.wanted.sum(dtype=jnp.int32)
        counts = [min(most, rows)]
        while counts[-1] >= 2 * _SHRINK and len(counts) < _MOST_LOOPS:
            counts.append(counts[-1] // _SHRINK)

        def more_left_than(count: int, queue: _Queue) -> jax.Array:
            return queue.slots.busy.sum() + queued - queue.taken > count

        def turn(queue: _Queue) -> _Queue:
            idle, found = ~queue.slots.busy, queue.found
            place = queue.taken + jnp.cumsum(idle, dtype=jnp.int32) - 1
            starting = idle & (place < queued)
            own = jnp.where(starting, order.at[place].get(mode="clip"), queue.rows)
            new = self._started(own_starts := _rows_of(starts, own)._replace(wanted=starting), queue.slots.caches)
            slots = self._step(model, own_starts, jax.tree.map(functools.partial(_where, idle), new, queue.slots))
            ended = jnp.where((starting | ~idle) & ~slots.busy, own, rows)
            tokens, lengths = (old.at[ended] for old in found[:2])
            found = Texts(
                tokens.set(slots.text, mode="drop"), lengths.set(slots.length, mode="drop"), found.work + len(own)
            )
            return _Queue(slots, own, queue.taken + starting.sum(dtype=jnp.int32), found)

        own, zero = jnp.zeros(counts[0], jnp.int32), jnp.zeros((), jnp.int32)
        idle = self._started(
            _rows_of(starts, own)._replace(wanted=own > 0), self._empty_caches(len(own), starts.prefix)
        )
        queue = _Queue(idle, own, zero, Texts(jnp.repeat(idle.text[:1], rows, 0), zero.repeat(rows), zero))
        for fewer in [*counts[1:], 0]:
            queue = jax.lax.while_loop(functools.partial(more_left_than, fewer), turn, queue)
            busy_first = jnp.argsort(~queue.slots.busy, stable=True)[:fewer]
            queue = queue._replace(slots=_rows_of(queue.slots, busy_first), rows=queue.rows[busy_first])
        return queue.found

    def _step(self, model: LanguageModel, starts: Starts, slots: _Slots) -> _Slots:
        now = slots.step[:, None, None] == jnp.arange(slots.lineage.shape[-1])
        lineage = jnp.where(now, jnp.arange(self.beams, dtype=jnp.int32)[:, None], slots.lineage)
        prefix, caches, looks = starts.prefix, list(slots.caches), model.outline.looks
        place = slots.step if self.slots else slots.step.max()

        def attend(layer: int, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
            caches[layer] = caches[layer].written(place, keys, values)
            own_prefix = prefix.keys[layer], prefix.values[layer], prefix.mask
            return caches[layer].attend(queries, looks[layer], self._pages[1], slots.step, lineage, own_prefix)

        logits = model.logits(slots.last, (starts.position + slots.step)[:, None], attend)
        slots = slots._replace(step=slots.step + 1, lineage=lineage, caches=caches)
        now = now[..., : self.max_tokens]
        return self._beams_after(logits, now, slots) if self.beams > 1 else self._one_after(logits, now, slots, starts)

    def _ends(self, tokens: jax.Array) -> jax.Array:
        return (tokens[..., None] == jnp.array(self.stop, jnp.int32)).any(-1)

    def _one_after(self, logits: jax.Array, now: jax.Array, slots: _Slots, starts: Starts) -> _Slots:
        if self.temperature:
            assert starts.keys is not None
            keys = jax.vmap(jax.random.fold_in)(starts.keys, slots.step)
            token = drawn(logits[:, 0] / self.temperature, keys, self.top_k, self.top_p)
        else:
            token = logits[:, 0].argmax(-1)
        token = token.astype(jnp.int32)[:, None]
        return slots._replace(
            busy=slots.busy & ~self._ends(token[:, 0]) & (slots.step < self.max_tokens),
            last=token,
            text=jnp.where(slots.busy[:, None] & now[:, 0], token, slots.text),
            length=slots.length + slots.busy,
        )

    def _beams_after(self, logits: jax.Array, now: jax.Array, slots: _Slots) -> _Slots:
        beams, length = self.beams, slots.step
        count = (1 + len(self.stop)) * beams  # Even if each beam ends in every way, enough of these candidates go on.
        scores, parents, tokens = best_continuations(logits, slots.scores, count)
        written = jnp.where(now, tokens[..., None], _take(slots.tokens, parents))
        at_limit, ends = length == self.max_tokens, self._ends(tokens)
        # A candidate counts as finished only if it would have been one of the beams.
        finishing = ends & (scores > -jnp.inf) & (jnp.arange(count) < beams)
        finished = slots.finished + finishing.sum(-1, dtype=jnp.int32)
        cut_off = ~ends & (at_limit & ((finished < beams) | (not self.counts_start)))[:, None]
        means = jnp.where(finishing | cut_off, scores / (length[:, None] + self.counts_start * cut_off), -jnp.inf)
        is_better = slots.busy & (means.max(-1) > slots.best)
        going_on = jnp.argsort(ends, stable=True)[:, :beams]
        return slots._replace(
            busy=slots.busy & (finished < beams) & ~at_limit,
            last=_take(tokens, going_on),
            scores=_take(jnp.where(ends, -jnp.inf, scores), going_on),
            tokens=_take(written, going_on),
            lineage=_take(slots.lineage, _take(parents, going_on)),
            finished=finished,
            best=jnp.maximum(slots.best, means.max(-1)),
            text=_where(is_better, _take(written, means.argmax(-1)), slots.text),
            length=jnp.where(is_better, length, slots.length),
        )


def _take(array: jax.Array, places: jax.Array) -> jax.Array:
    """Each slot's own `places` along the second axis of `array`."""
    return jax.vmap(lambda own, chosen: own[chosen])(array, places)


def _where(slots: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return old if new is old else jnp.where(slots.reshape(-1, *[1] * (old.ndim - 1)), new, old)


def _rows_of(tree: T, rows: jax.Array) -> T:
    return jax.tree.map(lambda array: array[rows], tree)
