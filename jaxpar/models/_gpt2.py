"""GPT-2 on the shared blocks. Whatever comes before the first token, such as a prompt, is a `Prefix`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpar._errors import InputError
from jaxpar.models._blocks import Block, BlockConfig, Table, layer_norm, places_of, segment_mask
from jaxpar.models._source import Config, Origin, Source
from jaxpar.storage import PathLike

Attend = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]
"""From a layer's number, queries, keys and values to what the queries see."""


# Each size, with its key in config.json and the default there.
_KEYS = {
    "vocabulary": ("vocab_size", 50257),
    "end_token": ("eos_token_id", 50256),
    "positions": ("n_positions", 1024),
    "layers": ("n_layer", 12),
    "width": ("n_embd", 768),
    "heads": ("n_head", 12),
    "activation": ("activation_function", "gelu_new"),
    "epsilon": ("layer_norm_epsilon", 1e-5),
}


@dataclass(frozen=True)
class Gpt2Config:
    """The sizes of a decoder."""

    vocabulary: int
    end_token: int
    positions: int
    layers: int
    width: int
    heads: int
    feed_forward: int
    activation: str = "gelu_new"
    epsilon: float = 1e-5

    @classmethod
    def read(cls, source: PathLike) -> "Gpt2Config":
        """Those of a model's folder or hub name."""
        return cls._from_json(Source(source).config_of("gpt2"))

    @classmethod
    def _from_json(cls, stored: Config) -> "Gpt2Config":
        usual = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "tie_word_embeddings": True}
        for key, value in usual.items():
            if stored.get(key, value) != value:
                raise InputError(f"By {stored.place}, it is a GPT-2 with another {key}, which isn't supported.")
        sizes = {name: stored.get(key, default) for name, (key, default) in _KEYS.items()}
        return cls(**sizes, feed_forward=stored.get("n_inner", 4 * sizes["width"]))

    def _to_json(self) -> dict[str, Any]:
        config = {key: getattr(self, name) for name, (key, _) in _KEYS.items()}
        return config | {"model_type": "gpt2", "n_inner": self.feed_forward}


class Prefix(NamedTuple):
    """Keys and values that every token of a row sees.

    Attributes:
        keys: For each layer, `[rows, heads, length, width / heads]`.
        values: Likewise.
        mask: `[rows, length]`, False on padding.
    """

    keys: list[jax.Array]
    values: list[jax.Array]
    mask: jax.Array


class Gpt2(nnx.Module):
    """Maps tokens to the logits of the next ones. It has no dropout."""

    def __init__(self, config: Gpt2Config, rngs: nnx.Rngs) -> None:
        self.config, self.origin = config, Origin()
        block = BlockConfig(
            config.width,
            config.heads,
            config.feed_forward,
            norm_first=True,
            activation=config.activation,
            epsilon=config.epsilon,
            dropout=0.0,
            attention_dropout=0.0,
        )
        self.words = Table(config.vocabulary, config.width, rngs)
        self.positions = Table(config.positions, config.width, rngs)
        self.blocks = nnx.List([Block(block, rngs) for _ in range(config.layers)])
        self.norm = layer_norm(block, rngs)

    def __call__(
        self,
        tokens: jax.Array,
        prefix: Prefix | None = None,
        *,
        segments: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> jax.Array:
        """The next token's logits at each place of `tokens`, `[rows, length]`.

        Args:
            prefix: It takes up no position.
            segments: With `positions`, as `jaxpar.data.pack` gives them. A token sees only its own segment.
        """
        mask = None if segments is None else segment_mask(segments)
        positions = places_of(tokens, self.config.positions) if positions is None else positions
        if prefix is not None:
            return self.logits(tokens, positions, self._after(prefix, tokens.shape, mask))
        x = self.words(tokens) + self.positions(positions)
        for block in self.blocks:
            x = block(x, mask, causal=True)
        return self._head(x)

    def _after(self, prefix: Prefix, shape: tuple[int, ...], mask: jax.Array | None) -> Attend:
        rows, length = shape
        sees_prefix = jnp.broadcast_to(prefix.mask[:, None, None], (rows, 1, length, prefix.mask.shape[1]))
        sees_tokens = jnp.broadcast_to(jnp.tri(length, dtype=bool), (rows, 1, length, length))
        sees = jnp.concatenate([sees_prefix, sees_tokens if mask is None else sees_tokens & mask], -1)

        def attend(layer: int, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
            keys = jnp.concatenate([prefix.keys[layer], keys], -2)
            values = jnp.concatenate([prefix.values[layer], values], -2)
            return self.blocks[layer].attend(queries, keys, values, sees)

        return attend

    def logits(self, tokens: jax.Array, positions: jax.Array, attend: Attend) -> jax.Array:
        """`[rows, length]` to `[rows, length, vocabulary]` in at least float32, with the caller's attention."""
        x = self.words(tokens) + self.positions(positions)
        for layer, block in enumerate(self.blocks):
            x = block.finish(x, attend(layer, *block.project(x)))
        return self._head(x)

    def _head(self, x: jax.Array) -> jax.Array:
        logits = self.words.attend(self.norm(x))
        return logits.astype(jnp.promote_types(logits.dtype, jnp.float32))

    def read(self, tokens: jax.Array, lengths: jax.Array) -> Prefix:
        """The first `lengths` tokens of each row as a prefix."""
        prefix = Prefix([], [], jnp.arange(tokens.shape[1]) < lengths[:, None])

        def attend(layer: int, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
            prefix.keys.append(keys)
            prefix.values.append(values)
            return self.blocks[layer].attend(queries, keys, values, jnp.tri(tokens.shape[1], dtype=bool))

        self.logits(tokens, jnp.arange(tokens.shape[1]), attend)  # Under `jax.jit`, the unused logits cost nothing.
        return prefix

    def torch_layers(self) -> dict[str, Any]:
        """Its layers under the names of transformers' `GPT2LMHeadModel`, whose `lm_head` is tied to `wte`."""
        layers: dict[str, Any] = {"wte": self.words, "wpe": self.positions, "ln_f": self.norm}
        for number, block in enumerate(self.blocks):
            layers[f"h.{number}"] = {
                "ln_1": block.attention_norm,
                "attn.c_attn": [block.query, block.key, block.value],
                "attn.c_proj": [block.output],
                "ln_2": block.feed_forward_norm,
                "mlp.c_fc": [block.expand],
                "mlp.c_proj": [block.contract],
            }
        return {"transformer": layers}
