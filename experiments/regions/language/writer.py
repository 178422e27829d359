"""GPT-2 conditioned on a region by pseudo self-attention: one more key and value in each layer, with no position."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxpar
from experiments.regions.layers import Mlp, linear, take
from jaxpar.lm import Search, Starts
from jaxpar.models import Gpt2, Prefix

_SHORTEST_BUCKET = 24


class Writer(nnx.Module):
    """Writes a region's sentences from its feature. GPT-2's end token also starts a text, and pads it."""

    def __init__(self, gpt2: Gpt2, feature_width: int, rngs: nnx.Rngs) -> None:
        width = gpt2.config.width
        self.gpt2 = gpt2
        self.adapter = Mlp((feature_width, width, width), rngs)
        self.keys = nnx.List([linear(width, width, rngs) for _ in gpt2.blocks])
        self.values = nnx.List([linear(width, width, rngs) for _ in gpt2.blocks])

    def take_positions_from_words(self) -> None:
        """The original looks positions up in the word table. A copy of its first rows does the same while frozen."""
        words, positions = self.gpt2.words.embedding, self.gpt2.positions.embedding
        positions.set_value(jnp.take(words[...], jnp.arange(positions.shape[0]), axis=0, mode="clip"))

    def condition(self, features: jax.Array) -> Prefix:
        """From `[rows, feature width]`."""
        x, split_heads = self.adapter(features)[:, None], self.gpt2.blocks[0].split_heads
        keys, values = ([split_heads(layer(x)) for layer in layers] for layers in (self.keys, self.values))
        return Prefix(keys, values, jnp.ones((len(features), 1), bool))

    def surprise(self, features: jax.Array, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        """Each image's cross-entropy, summed over the first `lengths` tokens of each of its regions.

        Regions take turns from the longest text down. A turn computes only as many tokens as its longest text needs,
        and none once the texts run out. Only one turn's activations are in memory, in the backward pass too.

        Args:
            features: `[batch, regions, feature width]`.
            tokens: `[batch, regions, longest]`, with the end token after each text.
            lengths: `[batch, regions]`, counting the end token; 0 leaves a region out.
        """
        return jaxpar.parallel.per_device(Writer._surprise, self)(features, tokens, lengths)

    def _surprise(self, features: jax.Array, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        buckets = [tokens.shape[-1]]
        while buckets[0] // 3 >= _SHORTEST_BUCKET:
            buckets.insert(0, buckets[0] // 3)
        wide = jnp.promote_types(features.dtype, jnp.float32)

        def scored(bucket: int, features: jax.Array, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
            if not bucket:
                return jnp.zeros(len(features), wide)
            inputs = jnp.pad(tokens[:, : bucket - 1], ((0, 0), (1, 0)), constant_values=self.gpt2.config.end_token)
            logits = self.gpt2(inputs, self.condition(features))
            each = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, :bucket])
            return jnp.where(jnp.arange(bucket) < lengths[:, None], each, 0).sum(-1, dtype=wide)

        def turn(regions: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
            needed = jnp.sum(regions[2].max() > jnp.array([0, *buckets[:-1]]))
            return jax.lax.switch(needed, [functools.partial(scored, bucket) for bucket in (0, *buckets)], *regions)

        order = jnp.argsort(-lengths, axis=1)
        turns = tuple(take(array, order).swapaxes(0, 1) for array in (features, tokens, lengths))
        return jax.lax.map(jax.checkpoint(turn, prevent_cse=False), turns).sum(0)

    def write(self, features: jax.Array, selected: jax.Array, search: Search) -> tuple[jax.Array, jax.Array]:
        """Tokens, `[batch, regions, max_tokens]`, and their lengths, which are 0 where a region isn't `selected`.

        Each device queues the selected regions of its own images, and searches without waiting for the others.
        """

        def on_one_device(writer: Writer, features: jax.Array, selected: jax.Array) -> tuple[jax.Array, jax.Array]:
            zeros = jnp.zeros(selected.size, jnp.int32)
            prefix = writer.condition(features.reshape(selected.size, -1))
            found = search(writer.gpt2, Starts(prefix, zeros + search.stop[0], zeros, selected.reshape(-1)))
            return found.tokens.reshape(*selected.shape, -1), found.lengths.reshape(selected.shape)

        tokens, lengths = jaxpar.parallel.per_device(on_one_device, self)(features, selected)
        return tokens, lengths
