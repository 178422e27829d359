"""A key-value cache for beam search that is never reordered, and is read only as far as it is filled.

Each beam writes to a lane of its own. When a beam is forked, only its *lineage* is copied: for each past step, the lane
that its ancestor wrote to. A beam attends to all lanes of its slot, under the mask that its lineage gives.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

PAGE = 8  # Steps in one page. Attention reads whole pages, up to the longest unfinished sentence.


def pages_for(steps: int) -> int:
    return -(-steps // PAGE)


class LayerCache(NamedTuple):
    """Both are `[slots, pages, heads, PAGE * beams, depth]`."""

    keys: jax.Array
    values: jax.Array

    @classmethod
    def empty(cls, slots: int, beams: int, steps: int, like: jax.Array) -> "LayerCache":
        _, heads, _, depth = like.shape
        zeros = jnp.zeros((slots, pages_for(steps), heads, PAGE * beams, depth), like.dtype)
        return cls(zeros, zeros)

    def written(self, steps: jax.Array, keys: jax.Array, values: jax.Array) -> "LayerCache":
        """With `[slots, heads, beams, depth]` stored at each slot's step."""

        def write(pages: jax.Array, step: jax.Array, new: jax.Array) -> jax.Array:
            zero = jnp.zeros_like(step)
            return jax.lax.dynamic_update_slice(
                pages, new[None], (step // PAGE, zero, step % PAGE * new.shape[1], zero)
            )

        return LayerCache(jax.vmap(write)(self.keys, steps, keys), jax.vmap(write)(self.values, steps, values))

    def attend(
        self, queries: jax.Array, lineage: jax.Array, pages: jax.Array, prefix: tuple[jax.Array, jax.Array, jax.Array]
    ) -> jax.Array:
        """Softmax attention over the prefix and the first `pages` pages, accumulated page by page.

        Args:
            queries: `[slots, heads, beams, depth]`, as is the result.
            lineage: `[slots, beams, all pages * PAGE]` lanes; -1 for the steps to come.
            prefix: Keys and values, `[slots, heads, length, depth]`, and their mask, `[slots, length]`.
        """
        slots, _, beams, depth = queries.shape
        scaled, wide = queries * depth**-0.5, jnp.promote_types(queries.dtype, jnp.float32)
        lowest = jnp.finfo(wide).min

        def add(sums: _Softmax, keys: jax.Array, values: jax.Array, mask: jax.Array) -> _Softmax:
            scores = jnp.where(mask[:, None], jnp.einsum("shqd,shkd->shqk", scaled, keys).astype(wide), lowest)
            peak = jnp.maximum(sums.peak, scores.max(-1, keepdims=True))
            weights, kept = jnp.exp(scores - peak), jnp.exp(sums.peak - peak)
            mixed = jnp.einsum("shqk,shkd->shqd", weights.astype(values.dtype), values)
            return _Softmax(peak, kept * sums.weight + weights.sum(-1, keepdims=True), kept * sums.mixed + mixed)

        def add_page(page: jax.Array, sums: _Softmax) -> _Softmax:
            lanes = jax.lax.dynamic_slice_in_dim(lineage, page * PAGE, PAGE, axis=2)
            mask = (lanes[..., None] == jnp.arange(beams)).reshape(slots, beams, -1)
            keys, values = (jax.lax.dynamic_index_in_dim(array, page, 1, keepdims=False) for array in self)
            return add(sums, keys, values, mask)

        zero = jnp.zeros((*queries.shape[:-1], 1), wide)
        keys, values, mask = prefix
        sums = add(_Softmax(zero + lowest, zero, jnp.zeros(queries.shape, wide)), keys, values, mask[:, None])
        sums = jax.lax.fori_loop(jnp.zeros_like(pages), pages, add_page, sums)
        return (sums.mixed / sums.weight).astype(queries.dtype)


class _Softmax(NamedTuple):
    """Sums of exp(score - peak), alone and times the values."""

    peak: jax.Array
    weight: jax.Array
    mixed: jax.Array
