"""BERT, DistilBERT and GPT-2 from transformers' tensors, and the `config.json` that transformers wants back."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxpar._errors import InputError
from jaxpar.models._bert import Bert, BertConfig
from jaxpar.models._blocks import dense
from jaxpar.models._gpt2 import Gpt2, Gpt2Config
from jaxpar.models._heads import Classes, class_names, keeps_head, labels_for_config
from jaxpar.models._source import Config
from jaxpar.models._state_dicts import from_torch, torch_shapes

_log = logging.getLogger("jaxpar")

Tensors = Mapping[str, np.ndarray]


def load_bert(stored: Config, tensors: Tensors, classes: Classes | None, rngs: nnx.Rngs, origin: object) -> Bert:
    config, tensors = BertConfig._from_json(stored), {_bare_name(name): x for name, x in tensors.items()}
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
    _fill(layers, tensors, origin)
    _warn_of_further_layers(tensors, rf"\w+\.layer\.{config.layers}\.", config.layers, origin)
    if classes is None and not own and {"classifier.weight", "qa_outputs.weight"} & set(tensors):
        _log.warning("The head of %s doesn't classify whole texts, so only its encoder is loaded.", origin)
    return model


def load_gpt2(stored: Config, tensors: Tensors, classes: Classes | None, rngs: nnx.Rngs, origin: object) -> Gpt2:
    if classes is not None:
        raise InputError(f"{origin} is a GPT-2, which predicts tokens. Leave classes out.")
    config, tensors = Gpt2Config._from_json(stored), {_bare_name(name): x for name, x in tensors.items()}
    if "wte.weight" not in tensors and "lm_head.weight" in tensors:  # Of tied weights, either may have been kept.
        tensors["wte.weight"] = tensors["lm_head.weight"]
    model = nnx.eval_shape(lambda: Gpt2(config, nnx.Rngs(0)))
    _fill(model.torch_layers()["transformer"], tensors, origin)
    _warn_of_further_layers(tensors, rf"h\.{config.layers}\.", config.layers, origin)
    if "score.weight" in tensors:
        _log.warning("The classifier of %s is left out: only its language model is loaded.", origin)
    return model


def config_json(model: Bert | Gpt2) -> dict[str, Any]:
    if isinstance(model, Gpt2):
        start = json.loads(model.origin.config).get("bos_token_id", model.config.end_token)
        return model.config._to_json() | {"architectures": ["GPT2LMHeadModel"], "bos_token_id": start}
    name = ("DistilBert" if model.config.distilled else "Bert") + (
        "ForSequenceClassification" if model.head else "Model"
    )
    return model.config._to_json() | {"architectures": [name]} | labels_for_config(model.classes)


def _fill(layers: Any, tensors: Tensors, origin: object) -> None:
    """The tensors that are left over are the heads of other tasks, and stored masks."""
    for name, shape in torch_shapes(layers).items():
        if name not in tensors:
            raise InputError(f"{origin} lacks the tensor {name}, which its config.json calls for.")
        if tensors[name].shape != shape:
            raise InputError(
                f"The tensor {name} of {origin} has shape {list(tensors[name].shape)}, but its config.json calls for "
                f"{list(shape)}."
            )
    from_torch(layers, tensors, ignore=["*"])


def _bare_name(name: str) -> str:
    """Without the base model's prefix, and with `weight` and `bias` for every norm."""
    layer, dot, last = re.sub(r"^(bert\.|distilbert\.|transformer\.(?!layer\.))", "", name).rpartition(".")
    return layer + dot + {"gamma": "weight", "beta": "bias"}.get(last, last)


def _warn_of_further_layers(tensors: Tensors, next_layer: str, layers: int, origin: object) -> None:
    if any(re.match(next_layer, name) for name in tensors):
        _log.warning("%s has more layers than the %d in its config.json, which are used.", origin, layers)
