"""BERTScore's F1 between two sentences, with no idf weights and no rescaling."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar.models import Bert, BertConfig, load, load_tokenizer

# The layers that BERTScore's authors chose for the uncased base models.
_DISTILBERT_LAYERS, _BERT_LAYERS = 5, 9
_REMEMBERED_SENTENCES = 8192
_PADDED_TO = 32


class BertScore:
    def __init__(self, location: str) -> None:
        BertConfig.read(location)  # It refuses any other kind of model.
        self._model = load(location, classes=1)
        self._tokenizer = load_tokenizer(location)
        self._tokenizer.enable_truncation(self._model.config.positions)
        self._directions = functools.lru_cache(_REMEMBERED_SENTENCES)(self._embed)

    def __call__(self, first: str, second: str) -> float:
        cosines = self._directions(first) @ self._directions(second).T
        if min(cosines.shape) <= 2:
            return 0.0
        # [CLS] and [SEP] may be matched, but aren't scored themselves.
        precision, recall = cosines[1:-1].max(1).mean(), cosines[:, 1:-1].max(0).mean()
        return float(2 * precision * recall / (precision + recall))

    def _embed(self, sentence: str) -> np.ndarray:
        ids = self._tokenizer.encode(sentence).ids
        padded = np.pad(ids, (0, -len(ids) % _PADDED_TO))[: self._model.config.positions]
        states = np.asarray(_states(self._model, padded, len(ids)))[: len(ids)]
        return states / np.linalg.norm(states, axis=-1, keepdims=True)


@jax.jit
def _states(model: Bert, ids: jax.Array, length: jax.Array) -> jax.Array:
    layers = _DISTILBERT_LAYERS if model.config.distilled else _BERT_LAYERS
    return model.states(ids, jnp.arange(len(ids)) < length, layers=layers)
