"""GPT-2 on the shared blocks. Whatever comes before the first token, such as a prompt, is a `Prefix`."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpar._errors import InputError
from jaxpar.models._attention import Look
from jaxpar.models._blocks import Block, BlockConfig, Table, check_room, layer_norm, places_of
from jaxpar.models._config import HARMLESS, Classes, Config, Origin
from jaxpar.models._files import Source, weights_of
from jaxpar.models._language import Attend, LanguageModel, Outline, Prefix
from jaxpar.models._state_dicts import Tensors, bare_names, fill
from jaxpar.storage import PathLike

# Each size, with its keys in config.json, of which the first counts and the last is the usual one, and its default.
_KEYS = {
    "vocabulary": ("vocab_size", 50257),
    "positions": ("max_position_embeddings n_positions", 1024),
    "layers": ("num_hidden_layers n_layer", 12),
    "width": ("hidden_size n_embd", 768),
    "heads": ("num_attention_heads n_head", 12),
    "activation": ("activation_function", "gelu_new"),
    "epsilon": ("layer_norm_epsilon", 1e-5),
}
# Dropout, which this model doesn't have, settings of other heads, the precision of 16-bit attention, and old keys.
_HARMLESS = "*_pdrop summary_* reorder_and_upcast_attn n_ctx n_special predict_special_tokens"


@dataclass(frozen=True)
class Gpt2Config:
    """The sizes of a decoder, and the id of the token that ends a text."""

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
        """Reads the sizes from a model's folder or hub name."""
        return cls._from_json(Source(source).config_of("gpt2"))

    @classmethod
    def _from_json(cls, stored: Config) -> "Gpt2Config":
        stored.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, tie_word_embeddings=True)
        stored.require(is_causal=True, add_cross_attention=False, is_encoder_decoder=False)
        sizes = {name: stored.get(keys, default) for name, (keys, default) in _KEYS.items()}
        ends = stored.values.get("eos_token_id")
        end_token = ends[0] if ends and isinstance(ends, list) else stored.get("eos_token_id", 50256)
        config = cls(**sizes, end_token=end_token, feed_forward=stored.get("n_inner", 4 * sizes["width"]))
        stored.refuse_rest(HARMLESS, _HARMLESS)
        return config

    def _block(self) -> BlockConfig:
        sizes = {name: getattr(self, name) for name in ("width", "heads", "feed_forward", "activation", "epsilon")}
        return BlockConfig(**sizes, norm_first=True, dropout=0.0, attention_dropout=0.0)


class Gpt2(LanguageModel):
    """Maps tokens to the logits of the next ones. It has no dropout."""

    def __init__(self, config: Gpt2Config, rngs: nnx.Rngs) -> None:
        self.config, self.origin, block = config, Origin(), config._block()
        check_room(block, config.layers, config.vocabulary + config.positions)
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
            prefix: Keys and values that all tokens see first. They take up no position.
            segments: With `positions`, as `jaxpar.data.pack` gives them. A token sees only its own segment.
        """
        positions = places_of(tokens, self.config.positions) if positions is None else positions
        if prefix is not None:
            mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None, :]
            return self.logits(tokens, positions, self._after(prefix, tokens.shape, mask))
        if segments is not None:
            return self._scored(self.features(tokens, segments, positions))
        return self.logits(tokens, positions, lambda layer, *x: self.blocks[layer].attend(*x, None, causal=True))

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

    @property
    def outline(self) -> Outline:
        config = self.config
        return Outline(
            [Look((config.width // config.heads) ** -0.5)] * config.layers, config.positions, (config.end_token,)
        )

    @property
    def output(self) -> Table:
        return self.words

    def through(self, tokens: jax.Array, positions: jax.Array, attend: Attend) -> jax.Array:
        x = self.words(tokens) + self.positions(positions)
        for layer, block in enumerate(self.blocks):
            x = block(x, None, attend=functools.partial(attend, layer))
        return self.norm(x)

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

    def config_json(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Its config.json for transformers: the `stored` settings, with its own sizes."""
        own = {keys.split()[-1]: getattr(self.config, name) for name, (keys, _) in _KEYS.items()}
        own |= {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_inner": self.config.feed_forward}
        if self.config.end_token not in np.ravel(stored.get("eos_token_id", [])):  # It may be one of several.
            own["eos_token_id"] = self.config.end_token
        return {"bos_token_id": self.config.end_token} | stored | own


def load_gpt2(source: Source, stored: Config, classes: Classes | None, _: nnx.Rngs) -> tuple[Gpt2, Tensors]:
    if classes is not None:
        raise InputError(f"{source} is a GPT-2, which predicts tokens. Leave classes out.")
    config = Gpt2Config._from_json(stored)
    check_room(config._block(), config.layers, config.vocabulary + config.positions)
    tensors = bare_names(weights_of(source), "transformer.")
    head = tensors.pop("lm_head.weight", None)  # Of tied weights, either or both may have been kept.
    if head is not None and not np.array_equal(tensors.setdefault("wte.weight", head), head):
        raise InputError(f"The lm_head of {source} differs from its wte. Give a GPT-2 whose two tables are tied.")
    model = nnx.eval_shape(lambda: Gpt2(config, nnx.Rngs(0)))
    further = "".join(f" h.{number}.*" for number in range(config.layers, len(tensors) // 12))
    other_heads = "score.* classifier.* qa_outputs.* multiple_choice_head.*"
    fill(model.torch_layers()["transformer"], tensors, source, "*.attn.bias *.attn.masked_bias", other_heads + further)
    return model, tensors
