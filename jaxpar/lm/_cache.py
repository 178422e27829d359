"""A cache of keys and values that is never reordered, and is read only as far as it is filled.

Each beam writes to a place of its own. When a beam is forked, only its *lineage* is copied: for each past step, the
beam that its ancestor was then. A beam attends to all beams of its slot, under the mask that its lineage gives.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpar.models import Look, Softmax, grouped, masked, mixed


class LayerCache(NamedTuple):
    """Both are `[slots, key heads, steps * beams, depth]`."""

    keys: jax.Array
    values: jax.Array

    @classmethod
    def empty(cls, slots: int, entries: int, like: jax.Array) -> "LayerCache":
        zeros = jnp.zeros((slots, like.shape[1], entries, like.shape[3]), like.dtype)
        return cls(zeros, zeros)

    @jax.jit
    def written(self, step: jax.Array, keys: jax.Array, values: jax.Array) -> "LayerCache":
        """With `[slots, key heads, beams, depth]` stored at `step`, which is one for all slots or one for each."""

        def write(old: jax.Array, step: jax.Array, new: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(old, new, step * keys.shape[2], old.ndim - 2)

        put = jax.vmap(write) if step.ndim else write
        return LayerCache(put(self.keys, step, keys), put(self.values, step, values))

    @functools.partial(jax.jit, static_argnames=("look", "page"))
    def attend(
        self,
        queries: jax.Array,
        look: Look,
        page: int,
        step: jax.Array,
        lineage: jax.Array,
        prefix: tuple[jax.Array, ...],
    ) -> jax.Array:
        """Softmax attention over the prefix and the pages that any slot has reached, added up page by page.

        Args:
            queries: `[slots, heads, beams, depth]`, as is the result.
            page: How many steps are read at a time.
            step: `[slots]`.
            lineage: `[slots, beams, the steps of all pages]` beams; -1 for the steps to come.
            prefix: Keys and values, `[slots, key heads, length, depth]`, and their mask, `[slots, length]`.
        """
        (slots, _, beams, _), (keys, values, present) = queries.shape, prefix
        by_group = grouped(queries, keys)

        def add(sums: Softmax, keys: jax.Array, values: jax.Array, sees: jax.Array) -> Softmax:
            return sums.add(masked(look.scores(by_group, keys), sees[:, None, None]), functools.partial(mixed, values))

        def add_page(number: jax.Array | int, sums: Softmax) -> Softmax:
            ancestors = jax.lax.dynamic_slice_in_dim(lineage, number * page, page, axis=2)
            near = look.reaches(step[:, None, None] - number * page - jnp.arange(page))
            sees = (near[..., None] & (ancestors[..., None] == jnp.arange(beams))).reshape(slots, beams, -1)
            keys, values = (jax.lax.dynamic_slice_in_dim(x, number * page * beams, page * beams, 2) for x in self)
            return add(sums, keys, values, sees)

        behind = step[:, None] + jax.lax.cumsum(present.astype(jnp.int32), 1, reverse=True)
        sums = add(Softmax.empty(by_group), keys, values, (present & look.reaches(behind))[:, None])
        if lineage.shape[2] == page:
            sums = add_page(0, sums)
        else:
            sums = jax.lax.fori_loop(jnp.zeros((), step.dtype), step.max() // page + 1, add_page, sums)
        return sums.mean.astype(queries.dtype).reshape(queries.shape)
