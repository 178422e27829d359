"""Hugging Face's checkpoints of BERT and DistilBERT."""

import logging
from functools import cached_property

from flax import nnx

import jaxpar
from experiments.shared.transformer.bert import BertClassifier, BertConfig
from experiments.shared.transformer.blocks import BlockConfig, dense
from experiments.shared.transformer.pretrained import Config, Tensors

log = logging.getLogger("jaxpar.experiments")

# Each layer of a block, with its name in BERT and in DistilBERT.
_DENSE = {
    "query": ("attention.self.query", "attention.q_lin"),
    "key": ("attention.self.key", "attention.k_lin"),
    "value": ("attention.self.value", "attention.v_lin"),
    "output": ("attention.output.dense", "attention.out_lin"),
    "expand": ("intermediate.dense", "ffn.lin1"),
    "contract": ("output.dense", "ffn.lin2"),
}
_NORMS = {
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "feed_forward_norm": ("output.LayerNorm", "output_layer_norm"),
}


class BertWeights:
    """A model folder or hub name. Its tensors are read only when they are needed."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._stored = Config(location, ("bert", "distilbert"))
        self.config = (_distilbert if self._stored.model_type == "distilbert" else _bert)(self._stored)
        if self.config.layers < 1:
            raise jaxpar.InputError(f"The config.json of {location} gives it {self.config.layers} layers.")

    @cached_property
    def classes(self) -> list[str]:
        """What its head tells apart; nothing if it has none that classifies whole texts."""
        architectures = self._stored.get("architectures", [])
        if architectures and not any(str(name).endswith("ForSequenceClassification") for name in architectures):
            return []
        count = self._tensors.rows("classifier.weight")
        names = self._stored.get("id2label", {})
        return [str(names.get(str(number), number)) for number in range(count)] if count > 1 else []

    def classifier(self, new_classes: int | None, rngs: nnx.Rngs) -> BertClassifier:
        """The pretrained model. It gets a new head for `new_classes`, or with None keeps its own."""
        classes, keeps_head = new_classes or len(self.classes), new_classes is None
        config, tensors = self.config, self._tensors
        del self._tensors  # The model holds its own copy.
        model = nnx.eval_shape(lambda: BertClassifier(config, classes, nnx.Rngs(0)))
        tensors.fill_table(model.words, "embeddings.word_embeddings")
        tensors.fill_table(model.positions, "embeddings.position_embeddings")
        if model.segments is not None:
            tensors.fill_table(model.segments, "embeddings.token_type_embeddings")
        tensors.fill_norm(model.norm, "embeddings.LayerNorm")

        prefix = "transformer.layer" if config.distilled else "encoder.layer"
        for number, block in enumerate(model.blocks):
            for layers, fill in ((_DENSE, tensors.fill_dense), (_NORMS, tensors.fill_norm)):
                for ours, theirs in layers.items():
                    fill(getattr(block, ours), f"{prefix}.{number}.{theirs[config.distilled]}")
        if f"{prefix}.{config.layers}.{_DENSE['query'][config.distilled]}.weight" in tensors:
            log.warning("%s has more layers than the %d in its config.json, which are used.", self.location, number + 1)

        pooler, width = "pre_classifier" if config.distilled else "pooler.dense", config.block.width
        if keeps_head or f"{pooler}.weight" in tensors:
            tensors.fill_dense(model.pooler, pooler)
        else:
            model.pooler = dense(width, width, rngs)
        if keeps_head:
            tensors.fill_dense(model.head, "classifier")
        else:
            model.head = dense(width, classes, rngs)
        log.info("Loaded %s, with %s head for %d classes.", self.location, "its" if keeps_head else "a new", classes)
        return model

    @cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self.location)


def _bert(stored: Config) -> BertConfig:
    if stored.get("position_embedding_type", "absolute") != "absolute" or stored.get("is_decoder", False):
        raise jaxpar.InputError(f"{stored.location} is a decoder or has relative positions. Give a plain BERT encoder.")
    rate = stored.get("hidden_dropout_prob", 0.1)
    return BertConfig(
        distilled=False,
        vocabulary=stored.get("vocab_size", 30522),
        positions=stored.get("max_position_embeddings", 512),
        segments=stored.get("type_vocab_size", 2),
        layers=stored.get("num_hidden_layers", 12),
        block=BlockConfig(
            width=stored.get("hidden_size", 768),
            heads=stored.get("num_attention_heads", 12),
            feed_forward=stored.get("intermediate_size", 3072),
            activation=stored.get("hidden_act", "gelu"),
            epsilon=stored.get("layer_norm_eps", 1e-12),
            dropout=rate,
            attention_dropout=stored.get("attention_probs_dropout_prob", 0.1),
        ),
        head_dropout=stored.get("classifier_dropout", float(rate)),
    )


def _distilbert(stored: Config) -> BertConfig:
    return BertConfig(
        distilled=True,
        vocabulary=stored.get("vocab_size", 30522),
        positions=stored.get("max_position_embeddings", 512),
        segments=0,
        layers=stored.get("n_layers", 6),
        block=BlockConfig(
            width=stored.get("dim", 768),
            heads=stored.get("n_heads", 12),
            feed_forward=stored.get("hidden_dim", 3072),
            activation=stored.get("activation", "gelu"),
            dropout=stored.get("dropout", 0.1),
            attention_dropout=stored.get("attention_dropout", 0.1),
            drop_attention_output=False,
        ),
        head_dropout=stored.get("seq_classif_dropout", 0.2),
    )
