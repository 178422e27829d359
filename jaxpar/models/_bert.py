"""BERT and DistilBERT, with or without a classifier on the first token."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpar._errors import InputError
from jaxpar.models._blocks import Block, BlockConfig, Table, check_room, dense, dropout, layer_norm, places_of
from jaxpar.models._config import HARMLESS, Classes, Config, Origin, class_names, keeps_head, labels_for_config
from jaxpar.models._files import Source, weights_of
from jaxpar.models._state_dicts import Tensors, bare_names, fill
from jaxpar.storage import PathLike

# Each layer of a block, with its name in BERT and in DistilBERT.
_TORCH_NAMES = {
    "query": ("attention.self.query", "attention.q_lin"),
    "key": ("attention.self.key", "attention.k_lin"),
    "value": ("attention.self.value", "attention.v_lin"),
    "output": ("attention.output.dense", "attention.out_lin"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "expand": ("intermediate.dense", "ffn.lin1"),
    "contract": ("output.dense", "ffn.lin2"),
    "feed_forward_norm": ("output.LayerNorm", "output_layer_norm"),
}
# Each size, with its key in the config.json of BERT and of DistilBERT, and their default. DistilBERT's also
# takes three of BERT's keys, which then count.
_KEYS = {
    "vocabulary": ("vocab_size", "vocab_size", 30522),
    "positions": ("max_position_embeddings", "max_position_embeddings", 512),
    "width": ("hidden_size", "hidden_size dim", 768),
    "heads": ("num_attention_heads", "num_attention_heads n_heads", 12),
    "feed_forward": ("intermediate_size", "hidden_dim", 3072),
    "activation": ("hidden_act", "activation", "gelu"),
    "dropout": ("hidden_dropout_prob", "dropout", 0.1),
    "attention_dropout": ("attention_probs_dropout_prob", "attention_dropout", 0.1),
}
# Settings of other heads, notes from Google's checkpoints, and BERT's keys, which DistilBERT ignores. Sinusoidal
# positions are stored like learnt ones.
_HARMLESS = """
    qa_dropout tie_weights_ tie_word_embeddings directionality pooler_* sinusoidal_pos_embds
    intermediate_size hidden_act *_dropout_prob classifier_dropout layer_norm_eps type_vocab_size
"""
_OTHER_HEADS = "cls.* vocab_* qa_outputs.* classifier.* pre_classifier.*"


@dataclass(frozen=True)
class BertConfig:
    """The sizes of an encoder.

    Attributes:
        segments: How many kinds of token it tells apart, for the two texts of a pair. DistilBERT has none.
        block: It may be given as a dict, such as `{"width": 768, "heads": 12, "feed_forward": 3072}`.
    """

    distilled: bool
    vocabulary: int
    positions: int
    segments: int
    layers: int
    block: BlockConfig
    head_dropout: float

    def __post_init__(self) -> None:
        if isinstance(self.block, dict):
            object.__setattr__(self, "block", BlockConfig(**self.block))

    @classmethod
    def read(cls, source: PathLike) -> "BertConfig":
        """Reads the sizes from a model's folder or hub name."""
        return cls._from_json(Source(source).config_of("bert", "distilbert"))

    @classmethod
    def _from_json(cls, stored: Config) -> "BertConfig":
        plain = {"is_decoder": False, "is_causal": False, "add_cross_attention": False, "is_encoder_decoder": False}
        stored.require("Give a plain BERT encoder.", position_embedding_type="absolute", **plain)
        distilled = stored.values["model_type"] == "distilbert"
        sizes = {name: stored.get(str(keys[distilled]), keys[2]) for name, keys in _KEYS.items()}
        vocabulary, positions = sizes.pop("vocabulary"), sizes.pop("positions")
        if distilled:
            block, segments = BlockConfig(**sizes, drop_attention_output=False), 0
            layers, head_dropout = stored.get("num_hidden_layers n_layers", 6), stored.get("seq_classif_dropout", 0.2)
        else:
            block = BlockConfig(**sizes, epsilon=stored.get("layer_norm_eps", 1e-12))
            segments, layers = stored.get("type_vocab_size", 2), stored.get("num_hidden_layers", 12)
            head_dropout = stored.get("classifier_dropout", float(block.dropout))
        if layers < 1:
            raise InputError(f"By {stored.place}, it has {layers} layers.")
        stored.refuse_rest(HARMLESS, _HARMLESS)
        return cls(distilled, vocabulary, positions, segments, layers, block, head_dropout)


class Bert(nnx.Module):
    """BERT or DistilBERT. With `classes`, a count or a list of names, it has a head that classifies whole texts."""

    def __init__(self, config: BertConfig, classes: Classes | None, rngs: nnx.Rngs) -> None:
        width = config.block.width
        check_room(config.block, config.layers, config.vocabulary + config.positions)
        self.config, self.classes, self.origin = config, class_names(classes), Origin()
        self.words = Table(config.vocabulary, width, rngs)
        self.positions = Table(config.positions, width, rngs)
        self.segments = Table(config.segments, width, rngs) if config.segments else None
        self.norm = layer_norm(config.block, rngs)
        self.dropout = dropout(config.block.dropout)
        self.blocks = nnx.List([Block(config.block, rngs) for _ in range(config.layers)])
        # BERT's pooler belongs to the encoder, and DistilBERT's to the head.
        self.pooler: Any = dense(width, width, rngs) if self.classes or not config.distilled else None
        self.head_dropout = dropout(config.head_dropout)
        self.head: Any = dense(width, len(self.classes), rngs) if self.classes else None

    def __call__(self, ids: jax.Array, mask: jax.Array | None = None, segments: jax.Array | None = None) -> jax.Array:
        """`[batch, classes]` logits in at least float32. With no head, each token's state, `[batch, length, width]`.

        Args:
            ids: `[batch, length]` tokens.
            mask: In that shape, False or 0 on padding: transformers' `attention_mask`.
            segments: In that shape, 1 in the second text of a pair: transformers' `token_type_ids`.
        """
        if self.head is None:
            return self.states(ids, mask, segments)
        x, last = self.states(ids, mask, segments, layers=len(self.blocks) - 1), self.blocks[-1]
        # Only the first token is read, so the last block needs nothing of the others but their keys and values.
        queries, _, _ = last.project(x[:, :1])
        _, keys, values = last.project(x)
        first = last.finish(x[:, :1], last.attend(queries, keys, values, _over_keys(mask)))[:, 0]

        pooled = (jax.nn.relu if self.config.distilled else jnp.tanh)(self.pooler(first))
        logits = self.head(self.head_dropout(pooled))
        return logits.astype(jnp.promote_types(logits.dtype, jnp.float32))

    def states(
        self,
        ids: jax.Array,
        mask: jax.Array | None = None,
        segments: jax.Array | None = None,
        *,
        layers: int | None = None,
    ) -> jax.Array:
        """Each token's state after the first `layers` blocks, by default after all."""
        x = self.words(ids) + self.positions(places_of(ids, self.config.positions))
        if self.segments is not None:
            x += self.segments(jnp.minimum(0 if segments is None else segments, self.config.segments - 1))
        x = self.dropout(self.norm(x))
        for block in list(self.blocks)[:layers]:
            x = block(x, _over_keys(mask))
        return x

    def torch_layers(self) -> dict[str, Any]:
        """Its layers under the names of transformers' bare model, or of its `ForSequenceClassification`."""
        distilled = self.config.distilled
        tables = {"word": self.words, "position": self.positions, "token_type": self.segments}
        encoder: dict[str, Any] = {f"embeddings.{name}_embeddings": table for name, table in tables.items() if table}
        encoder["embeddings.LayerNorm"] = self.norm
        for number, block in enumerate(self.blocks):
            layers = {theirs[distilled]: getattr(block, ours) for ours, theirs in _TORCH_NAMES.items()}
            encoder[f"{'transformer' if distilled else 'encoder'}.layer.{number}"] = layers
        if self.pooler is not None and not distilled:
            encoder["pooler.dense"] = self.pooler
        if self.head is None:
            return encoder
        base = {"distilbert": encoder, "pre_classifier": self.pooler} if distilled else {"bert": encoder}
        return base | {"classifier": self.head}

    def config_json(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Its config.json for transformers: the `stored` settings, with its own sizes and classes."""
        config, distilled = self.config, self.config.distilled
        sizes = vars(config) | vars(config.block)
        own = {str(keys[distilled]).split()[-1]: sizes[name] for name, keys in _KEYS.items()}
        if distilled:
            own |= {"model_type": "distilbert", "n_layers": config.layers, "seq_classif_dropout": config.head_dropout}
        else:
            own |= {"model_type": "bert", "num_hidden_layers": config.layers, "classifier_dropout": config.head_dropout}
            own |= {"type_vocab_size": config.segments, "layer_norm_eps": config.block.epsilon}
        name = ("DistilBert" if distilled else "Bert") + ("ForSequenceClassification" if self.head else "Model")
        return stored | own | {"architectures": [name]} | labels_for_config(self.classes)


def load_bert(source: Source, stored: Config, classes: Classes | None, rngs: nnx.Rngs) -> tuple[Bert, Tensors]:
    config = BertConfig._from_json(stored)
    check_room(config.block, config.layers, config.vocabulary + config.positions)
    tensors = bare_names(weights_of(source), f"{stored.values['model_type']}.")
    architectures = [str(name) for name in stored.get("architectures", [])]
    classifies = not architectures or any(name.endswith("ForSequenceClassification") for name in architectures)
    own = stored.class_names(len(tensors.get("classifier.weight", ()))) if classifies else []
    keeps = keeps_head(own, classes)
    names = own if keeps else class_names(classes)
    model = nnx.eval_shape(lambda: Bert(config, names or None, nnx.Rngs(0)))

    layers = model.torch_layers()
    layers |= layers.pop("bert", {}) | layers.pop("distilbert", {})
    pooler, width = "pre_classifier" if config.distilled else "pooler.dense", config.block.width
    if f"{pooler}.weight" not in tensors and not (keeps and own):
        layers.pop(pooler, None)
        model.pooler = dense(width, width, rngs) if names else None
    if not keeps:
        del layers["classifier"]
        model.head = dense(width, len(names), rngs)
    replaced = " classifier.*" if own else ""
    further = "".join(f" *.layer.{number}.*" for number in range(config.layers, len(tensors) // 16))
    fill(layers, tensors, source, "embeddings.*_ids" + replaced, _OTHER_HEADS + further)
    return model, tensors


def _over_keys(mask: jax.Array | None) -> jax.Array | None:
    return None if mask is None else jnp.asarray(mask, bool)[..., None, None, :]
