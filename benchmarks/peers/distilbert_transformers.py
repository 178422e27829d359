"""Sequence classification as the transformers package documents it: its tokenizer, its model, batches of 32."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

BATCH_SIZE = 32


class Peer:
    def __init__(self, weights: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(weights)
        self._model = AutoModelForSequenceClassification.from_pretrained(weights, dtype=torch.float32).eval()

    def probabilities(self, texts: Sequence[str], *, length: int | None = None, by_length: bool = False) -> np.ndarray:
        """`[texts, classes]`, in input order.

        Args:
            length: What every batch is padded to; None pads each to its own longest text.
            by_length: Whether texts of like length share a batch.
        """
        order = np.arange(len(texts))
        if by_length:
            order = np.argsort([len(ids) for ids in self._tokenizer(list(texts))["input_ids"]], kind="stable")
        padding = {"padding": "max_length", "max_length": length} if length else {"padding": "longest"}
        found = []
        with torch.inference_mode():
            for start in range(0, len(texts), BATCH_SIZE):
                batch = [texts[index] for index in order[start : start + BATCH_SIZE]]
                inputs = self._tokenizer(batch, truncation=True, return_tensors="pt", **padding)
                found.append(self._model(**inputs).logits.softmax(-1).numpy())
        return np.concatenate(found)[np.argsort(order)]
