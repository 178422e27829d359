"""Reads the config.json of a Llama, a Mistral, a Qwen or a Gemma. All that tells these families apart is here."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxpar._errors import InputError
from jaxpar.models._attention import Look
from jaxpar.models._blocks import ACTIVATIONS
from jaxpar.models._config import HARMLESS, Config, token_ids
from jaxpar.models._files import Source
from jaxpar.models._language import Outline
from jaxpar.storage import PathLike

ATTENTION, FEED_FORWARD = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
_FULL, _SLIDING = "full_attention", "sliding_attention"

# What transformers takes for a setting that a family's file leaves out.
_LLAMA: dict[str, Any] = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "eos_token_id": 2}
_LLAMA |= {"num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048, "hidden_act": "silu"}
_MISTRAL = _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = _LLAMA | {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "eos_token_id": None}
_QWEN |= {"max_position_embeddings": 32768}
_GEMMA = {"vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
_GEMMA |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192}
_GEMMA |= {"eos_token_id": 1, "pad_token_id": 0, "tie_word_embeddings": True}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3_text": _GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072},
}
WITH_IMAGES = "gemma3"  # Its config.json and its files hold a gemma3_text beside an encoder of images.
# Notes of other programs, and settings that transformers no longer applies.
_HARMLESS = "pretraining_tp is_llama_config transformers.js_config unsloth_* cache_implementation"
_HARMLESS_IN_GEMMA = "hidden_act sliding_window_size _sliding_window_pattern"


class Rotary(NamedTuple):
    """A layer's rotary positions: the angle that each pair of channels turns by per token, and a factor on both."""

    frequencies: bytes  # Of float32.
    gain: float = 1.0


@dataclass(frozen=True)
class DecoderConfig:
    """All that defines a `Decoder`. Make it with `read`.

    Attributes:
        family: The `model_type` of its config.json.
        key_heads: How many heads of keys and values the `heads` share.
        biased: The names of a block's linear layers that have a bias.
        tied: Whether the table of words is also the output layer.
        pad_token: As in transformers, looking this token up gives its row no gradient.
        dtype: The type of new weights.
    """

    family: str
    vocabulary: int
    layers: int
    width: int
    heads: int
    key_heads: int
    head_width: int
    feed_forward: int
    activation: str
    epsilon: float
    biased: tuple[str, ...]
    tied: bool
    pad_token: int | None
    outline: Outline
    rotaries: tuple[Rotary, ...] = field(repr=False)
    dtype: str = field(repr=False, compare=False)
    text: str = field(repr=False, compare=False)

    @property
    def is_gemma(self) -> bool:
        return self.family.startswith("gemma")

    @classmethod
    def read(cls, source: PathLike | Mapping[str, Any] | Config) -> "DecoderConfig":
        """Reads a model's folder or hub name, or a dict with the content of its config.json. No weight is needed."""
        source = Config(source, "the config") if isinstance(source, Mapping) else source
        if not isinstance(source, Config):
            source = Source(source).or_base("config.json").config_of(*FAMILIES, WITH_IMAGES)
        stored = text_part(source)
        if (family := stored.get("model_type", "")) not in FAMILIES:
            raise InputError(f"model_type is {family!r} in {stored.place}, but must be one of {', '.join(FAMILIES)}.")
        text, stored = json.dumps(dict(stored.values)), Config(FAMILIES[family] | dict(stored.values), stored.place)
        is_gemma = family.startswith("gemma")
        stored.require("jaxpar's decoder has no dropout. Set it to 0 in a copy of the folder.", attention_dropout=0.0)
        stored.require(is_causal=True, use_bidirectional_attention=False, is_encoder_decoder=False)
        stored.require(add_cross_attention=False, rope_interleaved=False, partial_rotary_factor=1.0, use_mrope=False)
        width, heads, layers = (
            _size(stored, key) for key in ("hidden_size", "num_attention_heads", "num_hidden_layers")
        )
        key_heads, head_width = _size(stored, "num_key_value_heads", heads), _size(stored, "head_dim", width // heads)
        if heads % key_heads or head_width % 2:
            raise InputError(f"num_key_value_heads must divide the heads, and head_dim be even, in {stored.place}.")
        key = "hidden_activation" if is_gemma else "hidden_act"
        if (activation := stored.get(key, "gelu_pytorch_tanh")) not in ACTIVATIONS:
            raise InputError(f"{key} is {activation!r} in {stored.place}, but jaxpar has {', '.join(ACTIVATIONS)}.")

        window, kinds = _windows(stored, family, layers)
        scale = (stored.get("query_pre_attn_scalar", 256.0) if is_gemma else head_width) ** -0.5
        caps = [(is_gemma and stored.get(f"{of}_logit_softcapping", 0.0)) or None for of in ("attn", "final")]
        if family == "gemma3_text":  # transformers reads this setting, and then doesn't apply it.
            stored.require(attn_logit_softcapping=None)
        looks = tuple(Look(scale, caps[0], window if kind == _SLIDING else None) for kind in kinds)
        positions, scalings = _size(stored, "max_position_embeddings"), _scalings(stored, family)
        rotaries = {kind: _rotary(scaling, head_width, positions) for kind, scaling in scalings.items()}
        # Beyond its length, dynamic scaling changes with the longest text of a batch.
        is_dynamic = any(scaling.get("rope_type type", "") == "dynamic" for scaling in scalings.values())
        ends = stored.values["eos_token_id"]
        config = cls(
            family=family,
            vocabulary=_size(stored, "vocab_size"),
            layers=layers,
            width=width,
            heads=heads,
            key_heads=key_heads,
            head_width=head_width,
            feed_forward=_size(stored, "intermediate_size"),
            activation=activation,
            epsilon=stored.get("rms_norm_eps", 1e-6),
            biased=_biased(stored, family),
            tied=stored.get("tie_word_embeddings", False),
            pad_token=stored.values.get("pad_token_id"),
            outline=Outline(looks, positions if is_dynamic else None, token_ids(ends), caps[1]),
            rotaries=tuple(rotaries[kind] for kind in kinds),
            dtype=stored.get("dtype torch_dtype", "float32"),
            text=text,
        )
        stored.refuse_rest(HARMLESS, _HARMLESS, _HARMLESS_IN_GEMMA * is_gemma)
        return config


def text_part(stored: Config) -> Config:
    """Of a model that also sees images, the config of its text model alone. Any other is returned as it is."""
    if stored.get("model_type", "") != WITH_IMAGES:
        return stored
    text = stored.part("text_config")
    text.require(model_type="gemma3_text", final_logit_softcapping=None)  # Beside images, transformers skips the cap.
    outer = {key: x for key in ("eos_token_id", "dtype", "torch_dtype") if (x := stored.values.get(key)) is not None}
    outer |= {"model_type": "gemma3_text", "tie_word_embeddings": stored.get("tie_word_embeddings", True)}
    stored.refuse_rest(HARMLESS, _HARMLESS, "vision_config mm_tokens_per_image *_token_index")
    return Config({**text.values, **outer}, text.place)


def _size(stored: Config, key: str, default: int = 0) -> int:
    if (size := stored.get(key, default)) < 1:
        raise InputError(f"{key} is {stored.values.get(key)!r} in {stored.place}, but must be at least 1.")
    return size


def _biased(stored: Config, family: str) -> tuple[str, ...]:
    if family in ("qwen2", "mistral"):
        stored.require(attention_bias=family == "qwen2", mlp_bias=False)
        return ATTENTION[:3] if family == "qwen2" else ()
    has_more = family == "llama" and stored.get("mlp_bias", False)
    return ATTENTION * stored.get("attention_bias", False) + FEED_FORWARD * has_more


def _windows(stored: Config, family: str, layers: int) -> tuple[int | None, list[str]]:
    """The size of the sliding window, and which kind of attention each layer has."""
    if family == "llama":
        return None, [_FULL] * layers
    window = None if stored.values.get("sliding_window", 1) is None else _size(stored, "sliding_window", 4096)
    if family == "mistral":
        return window, [_SLIDING] * layers
    if family.startswith("qwen"):
        window, first = window if stored.get("use_sliding_window", False) else None, stored.get("max_window_layers", 28)
        slides = [bool(window) and layer >= first for layer in range(layers)]
    else:
        period = 2 if family == "gemma2" else _size(stored, "sliding_window_pattern", 6)
        slides = [(layer + 1) % period > 0 for layer in range(layers)]
    kinds = stored.get("layer_types", [_SLIDING if is_so else _FULL for is_so in slides])
    if len(kinds) != layers or set(kinds) - {_FULL, *[_SLIDING] * bool(window)}:
        raise InputError(
            f"layer_types in {stored.place} must name {layers} layers, each as {_FULL} or, if a sliding_window is in "
            f"use, as {_SLIDING}."
        )
    return window, kinds


def _scalings(stored: Config, family: str) -> dict[str, Config]:
    """The rotary settings of each kind of layer. transformers 5 stores them in other keys than 4 did."""
    older, newer = stored.get("rope_scaling", {}), stored.get("rope_parameters", {})
    if family == "gemma3_text":
        stored.part("rope_scaling").require(type=older.get("rope_type"))  # transformers skips it.
        stored.part("rope_parameters").refuse_rest(_FULL, _SLIDING)
        given = {
            _FULL: {"rope_theta": stored.get("rope_theta", 1e6)} | (newer.get(_FULL) or {}) | older,
            _SLIDING: {"rope_theta": stored.get("rope_local_base_freq", 1e4)} | (newer.get(_SLIDING) or {}),
        }
    else:
        given = dict.fromkeys((_FULL, _SLIDING), {"rope_theta": stored.get("rope_theta", 1e4)} | (older or newer))
    return {kind: Config(values, f"the rotary scaling in {stored.place}") for kind, values in given.items()}


def _rotary(scaling: Config, depth: int, positions: int) -> Rotary:
    """Each scaling slows a share of each frequency down by `factor`. The types differ in that share."""
    kind, base = scaling.get("rope_type type", "default"), scaling.get("rope_theta", 1e4)
    # In float32, as the models were trained. At far positions, the last bit of a frequency shows in the angle.
    exponents = np.arange(0, depth, 2, dtype=np.float32) / np.float32(depth)
    frequencies = 1 / (np.float64(np.float32(base)) ** exponents).astype(np.float32)
    trained = scaling.get("original_max_position_embeddings", positions)
    factor, gain = scaling.get("factor", positions / trained), 1.0
    slowed: Any = float(kind == "linear")
    if kind == "llama3":
        low, high = scaling.get("low_freq_factor", 1.0), scaling.get("high_freq_factor", 4.0)
        slowed = np.clip((high - trained * frequencies / (2 * math.pi)) / (high - low), 0, 1)
    elif kind == "yarn":
        turns = scaling.get("beta_fast", 0.0) or 32, scaling.get("beta_slow", 0.0) or 1
        first, last = (depth * math.log(trained / (2 * math.pi * each)) / (2 * math.log(base)) for each in turns)
        if scaling.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, depth - 1)
        slowed = np.clip((np.arange(depth // 2, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
        weights = scaling.get("mscale", 0.0), scaling.get("mscale_all_dim", 0.0)
        above, below = (1 + 0.1 * each * math.log(max(factor, 1)) for each in (weights if all(weights) else (1, 0)))
        gain = scaling.get("attention_factor", above / below)
    elif kind not in ("default", "linear", "dynamic"):
        raise InputError(f"rope_type is {kind!r} in {scaling.place}, but jaxpar has linear, dynamic, llama3 and yarn.")
    scaling.require(partial_rotary_factor=1.0)
    scaling.refuse_rest()
    return Rotary(np.float32(frequencies * (1 - slowed) + frequencies / factor * slowed).tobytes(), gain)
