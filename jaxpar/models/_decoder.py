"""One decoder for Llama, Mistral, Qwen and Gemma. Its layers have the names that transformers and PEFT give them."""

import functools
import json
import logging
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpar._errors import InputError
from jaxpar.models._blocks import ACTIVATIONS, Projection, Table, places_of, require_room
from jaxpar.models._config import Classes, Config, Origin
from jaxpar.models._decoder_config import ATTENTION, FEED_FORWARD, WITH_IMAGES, DecoderConfig, Rotary
from jaxpar.models._files import Source, weights_of
from jaxpar.models._language import Attend, LanguageModel, Outline
from jaxpar.models._state_dicts import Tensors, attach, bare_names

Rotation = tuple[jax.Array, jax.Array]  # Cosines and sines, which broadcast to `[rows, heads, length, depth / 2]`.
_LONGEST_WHOLE_ROW, _PIECE = 2**15, 2**13
_log = logging.getLogger("jaxpar")


class Norm(nnx.RMSNorm):
    """Normalises in at least float32, and keeps its input's type. Gemma stores each scale less one."""

    def __init__(self, width: int, config: DecoderConfig, rngs: nnx.Rngs) -> None:
        start = nnx.initializers.zeros if config.is_gemma else nnx.initializers.ones
        super().__init__(width, epsilon=config.epsilon, scale_init=start, param_dtype=config.dtype, rngs=rngs)
        self.offset = float(config.is_gemma)

    def __call__(self, x: jax.Array, mask: None = None) -> jax.Array:  # type: ignore[override]
        assert self.scale is not None
        return _normalised(x, self.scale[...], self.epsilon, self.offset)


# The backward pass computes this function and the next again, which is cheaper than keeping their parts.
@functools.partial(jax.jit, static_argnums=(2, 3))
@functools.partial(jax.checkpoint, static_argnums=(2, 3))
def _normalised(x: jax.Array, scale: jax.Array, epsilon: float, offset: float) -> jax.Array:
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)
    return (wide * (offset + scale.astype(wide.dtype))).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.checkpoint, static_argnums=0)
def _gated(activation: str, gate: jax.Array, x: jax.Array) -> jax.Array:
    return ACTIVATIONS[activation](gate) * x


@jax.jit
def _rotated(x: jax.Array, rotation: Rotation) -> jax.Array:
    (first, second), (cosine, sine) = jnp.split(x, 2, -1), rotation
    return jnp.concatenate([first * cosine - second * sine, second * cosine + first * sine], -1).astype(x.dtype)


def _rotation(rotary: Rotary, positions: jax.Array, dtype: Any) -> Rotation:
    places = jnp.asarray(positions, jnp.promote_types(dtype, jnp.float32))
    angles = places[..., None, :, None] * np.frombuffer(rotary.frequencies, np.float32)
    return jnp.cos(angles) * rotary.gain, jnp.sin(angles) * rotary.gain


class DecoderBlock(nnx.Module):
    """Self-attention and a gated feed-forward network. Each has a norm before it, and in a Gemma one after it too."""

    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs) -> None:
        def linear(name: str, inputs: int, outputs: int) -> Projection:
            return Projection(inputs, outputs, rngs, use_bias=name in config.biased, param_dtype=config.dtype)

        def norm(width: int, is_wanted: bool = True) -> Any:
            return Norm(width, config, rngs) if is_wanted else None

        width, depth = config.width, config.head_width
        self.depth, self.activation = depth, config.activation
        self.q_proj = linear("q_proj", width, config.heads * depth)
        self.k_proj = linear("k_proj", width, config.key_heads * depth)
        self.v_proj = linear("v_proj", width, config.key_heads * depth)
        self.o_proj = linear("o_proj", config.heads * depth, width)
        self.gate_proj = linear("gate_proj", width, config.feed_forward)
        self.up_proj = linear("up_proj", width, config.feed_forward)
        self.down_proj = linear("down_proj", config.feed_forward, width)
        self.q_norm, self.k_norm = (norm(depth, config.family in ("qwen3", "gemma3_text")) for _ in range(2))
        self.before_attention, self.after_attention = norm(width), norm(width, config.is_gemma)
        self.before_feed_forward, self.after_feed_forward = norm(width), norm(width, config.is_gemma)

    def __call__(self, x: jax.Array, rotation: Rotation, attend: Callable[..., jax.Array]) -> jax.Array:
        def heads(y: jax.Array, norm: Norm | None = None) -> jax.Array:
            return _if_any(norm, y.reshape(*y.shape[:2], -1, self.depth)).swapaxes(1, 2)

        y = self.before_attention(x)
        queries, keys = heads(self.q_proj(y), self.q_norm), heads(self.k_proj(y), self.k_norm)
        y = attend(_rotated(queries, rotation), _rotated(keys, rotation), heads(self.v_proj(y)))
        x += _if_any(self.after_attention, self.o_proj(y.swapaxes(1, 2).reshape(*x.shape[:2], -1)))
        return _in_pieces(self._with_feed_forward, x)

    def _with_feed_forward(self, x: jax.Array) -> jax.Array:
        y = self.before_feed_forward(x)
        y = self.down_proj(_gated(self.activation, self.gate_proj(y), self.up_proj(y)))
        return x + _if_any(self.after_feed_forward, y)

    def torch_layers(self) -> dict[str, Any]:
        layers = {f"self_attn.{name}": getattr(self, name) for name in (*ATTENTION, "q_norm", "k_norm")}
        layers |= {f"mlp.{name}": getattr(self, name) for name in FEED_FORWARD}
        layers["input_layernorm"] = self.before_attention
        layers["post_attention_layernorm"] = self.after_attention or self.before_feed_forward
        if self.after_attention:
            layers["pre_feedforward_layernorm"] = self.before_feed_forward
            layers["post_feedforward_layernorm"] = self.after_feed_forward
        return {name: layer for name, layer in layers.items() if layer is not None}


def _in_pieces(fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`fn`, which takes each token alone. A very long row goes through it piece by piece, forwards and backwards."""
    rows, length, width = x.shape
    if length <= _LONGEST_WHOLE_ROW:
        return fn(x)
    pieces = jnp.pad(x, [(0, 0), (0, -length % _PIECE), (0, 0)], mode="edge").reshape(rows, -1, _PIECE, width)
    # JAX remembers a function's trace, and a method's weights may have changed since, so each call gets a new function.
    results = jax.lax.map(jax.checkpoint(functools.partial(fn)), pieces.swapaxes(0, 1))
    return results.swapaxes(0, 1).reshape(rows, -1, width)[:, :length]


def _if_any(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)


class Decoder(LanguageModel):
    """Maps tokens to the logits of the next ones. It has no dropout.

    Whatever type its weights are kept in, it computes in float32, or in the `precision` of a trainer.
    """

    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs) -> None:
        self.config, self.origin, self.dtype = config, Origin(config.text), None
        per_block = 2 * (config.heads + config.key_heads) * config.head_width + 3 * config.feed_forward
        require_room(jnp.dtype(config.dtype).itemsize * config.width * (config.vocabulary + config.layers * per_block))
        self.words = Table(config.vocabulary, config.width, rngs, config.dtype)
        self.blocks = nnx.List([DecoderBlock(config, rngs) for _ in range(config.layers)])
        self.norm = Norm(config.width, config, rngs)
        self.lm_head = None if config.tied else Table(config.vocabulary, config.width, rngs, config.dtype)

    def __call__(
        self, tokens: jax.Array, *, segments: jax.Array | None = None, positions: jax.Array | None = None
    ) -> jax.Array:
        """The next token's logits at each place of `tokens`, `[rows, length]`.

        Args:
            segments: With `positions`, as `jaxpar.data.pack` gives them. A token sees only its own segment.
        """
        return self._scored(self.features(tokens, segments, positions))

    @property
    def outline(self) -> Outline:
        return self.config.outline

    @property
    def output(self) -> Table:
        return self.lm_head or self.words

    def through(self, tokens: jax.Array, positions: jax.Array, attend: Attend) -> jax.Array:
        config, x = self.config, self.words(tokens)
        places_of(tokens, config.outline.limit)
        x = x.astype(self.dtype or jnp.promote_types(x.dtype, jnp.float32))
        if config.pad_token is not None:
            x = jnp.where(tokens[..., None] == config.pad_token % config.vocabulary, jax.lax.stop_gradient(x), x)
        if config.is_gemma:
            x *= config.width**0.5
        rotations = {rotary: _rotation(rotary, positions, x.dtype) for rotary in dict.fromkeys(config.rotaries)}
        for layer, block in enumerate(self.blocks):
            x = block(x, rotations[config.rotaries[layer]], functools.partial(attend, layer))
        return self.norm(x)

    def torch_layers(self) -> dict[str, Any]:
        """Its layers under the names of transformers' causal language models."""
        blocks = {f"layers.{number}": block for number, block in enumerate(self.blocks)}
        head = {"lm_head": self.lm_head} if self.lm_head else {}
        return {"model": {"embed_tokens": self.words, **blocks, "norm": self.norm}, **head}

    def config_json(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Its config.json for transformers, which is the one that it was made from."""
        if DecoderConfig.read(json.loads(self.config.text)) != self.config or len(self.blocks) != self.config.layers:
            raise InputError("The model differs from its config.json. Change that, and give it to DecoderConfig.read.")
        name = self.config.family.removesuffix("_text").capitalize()
        return stored | {"architectures": [f"{name}ForCausalLM"]}


def load_decoder(source: Source, stored: Config, classes: Classes | None, _: nnx.Rngs) -> tuple[Decoder, Tensors]:
    if classes is not None:
        raise InputError(f"{source} is a language model, which predicts tokens. Leave classes out.")
    config = DecoderConfig.read(stored)
    tensors = bare_names(weights_of(source, mapped=True), "model.")
    if stored.values["model_type"] == WITH_IMAGES:
        _log.warning("%s also sees images. Only its text model is loaded, and only that is exported.", source)
        of_text = (name for name in tensors if not name.startswith(("vision_tower.", "multi_modal_projector.")))
        tensors = {re.sub(r"^language_model\.(model\.)?", "", name): tensors[name] for name in of_text}
    head = tensors.pop("lm_head.weight", None) if config.tied else None  # Either or both may have been kept.
    if head is not None and not np.array_equal(tensors.setdefault("embed_tokens.weight", head), head):
        raise InputError(
            f"The lm_head of {source} differs from its embed_tokens, though its config.json ties them. Set "
            "tie_word_embeddings to false there."
        )
    model = nnx.eval_shape(lambda: Decoder(config, nnx.Rngs(0)))
    layers = model.torch_layers()
    attach(layers.pop("model") | layers, tensors, source, "*rotary_emb.inv_freq")
    return model, tensors
