"""Fine-tuning DistilBERT on batches of 16 sentences of 32 tokens, with its dropout."""

from typing import Any

import jax
import numpy as np

from benchmarks import training
from benchmarks.timing import Comparison
from benchmarks.workload import DISTILBERT, Workload
from jaxpar.models import load, load_tokenizer

STEPS, BATCH_SIZE, LENGTH = 2, 16, 32
_WORDS = (("dull", "bad", "slow", "empty"), ("fine", "good", "warm", "clever"))


def _logits(model: Any, ids: jax.Array) -> jax.Array:
    return model(ids)


def workload() -> Workload:
    rng, tokenizer = np.random.default_rng(0), load_tokenizer(DISTILBERT)
    # Half of the labels are wrong, so the loss is large and depends on the weights.
    moods, labels = (np.arange(STEPS * BATCH_SIZE, dtype=np.int32) // period % 2 for period in (1, 2))
    ids = [tokenizer.encode(" ".join(rng.choice(_WORDS[mood], LENGTH - 2))).ids for mood in moods]
    model = load(DISTILBERT)
    data = {"x": np.array(ids, np.int32), "label": labels}
    return Workload("distilbert", model, data, BATCH_SIZE, loss_tolerance=0.1, learning_rate=2e-5, apply=_logits)


def run(rounds: int) -> list[Comparison]:
    counts = training.device_counts()
    # Emulated devices would each repeat Adam's update of 67 million weights.
    counts = counts[:1] if jax.default_backend() == "cpu" else counts
    return training.compare(workload(), counts, rounds, over_hand=0.98, over_peers=1.2)
