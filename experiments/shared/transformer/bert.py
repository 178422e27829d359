"""BERT and DistilBERT with a classifier on the first token."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from experiments.shared.transformer.blocks import Block, BlockConfig, Table, dense, dropout, layer_norm


@dataclass(frozen=True)
class BertConfig:
    """The sizes of an encoder.

    Attributes:
        segments: How many kinds of token it tells apart, for the two texts of a pair. DistilBERT has none.
    """

    distilled: bool
    vocabulary: int
    positions: int
    segments: int
    layers: int
    block: BlockConfig
    head_dropout: float


class BertClassifier(nnx.Module):
    def __init__(self, config: BertConfig, classes: int, rngs: nnx.Rngs) -> None:
        width = config.block.width
        self.config = config
        self.words = Table(config.vocabulary, width, rngs)
        self.positions = Table(config.positions, width, rngs)
        self.segments = Table(config.segments, width, rngs) if config.segments else None
        self.norm = layer_norm(config.block, rngs)
        self.dropout = dropout(config.block.dropout)
        self.blocks = nnx.List([Block(config.block, rngs) for _ in range(config.layers)])
        self.pooler = dense(width, width, rngs)
        self.head_dropout = dropout(config.head_dropout)
        self.head = dense(width, classes, rngs)

    def __call__(self, ids: jax.Array, lengths: jax.Array, first_lengths: jax.Array) -> jax.Array:
        """Gives `[batch, classes]` logits, in at least float32.

        Args:
            ids: `[batch, length]` tokens. Those past a row's length change nothing.
            lengths: `[batch]`, the real tokens of each row.
            first_lengths: `[batch]`, how many of them belong to the first text of a pair.
        """
        places = jnp.arange(ids.shape[1])
        x = self.words(ids) + self.positions(places)
        if self.segments is not None:
            x += self.segments(jnp.minimum(places >= first_lengths[:, None], self.config.segments - 1))
        x = self.dropout(self.norm(x))

        mask = (places < lengths[:, None])[:, None, None, :]
        *earlier, last = self.blocks
        for block in earlier:
            x = block(x, mask)
        # Only the first token is read, so the last block needs nothing of the others but their keys and values.
        queries, _, _ = last.project(x[:, :1])
        _, keys, values = last.project(x)
        first = last.finish(x[:, :1], last.attend(queries, keys, values, mask))[:, 0]

        pooled = (jax.nn.relu if self.config.distilled else jnp.tanh)(self.pooler(first))
        logits = self.head(self.head_dropout(pooled))
        return logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
