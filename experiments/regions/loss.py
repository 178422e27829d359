"""The detector's four terms + 5 selection + 5 abnormality + 2 language."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxpar
from experiments.regions import region_metrics
from experiments.regions.detector.targets import Truth
from experiments.regions.model import POSITIVE_WEIGHTS, ReportModel, findings, standardised
from experiments.regions.stages import Stages

CLASSIFIER_WEIGHT, LANGUAGE_WEIGHT = 5.0, 2.0
_LABELS = {"selection": "has_sentence", "abnormality": "abnormal"}  # Each classifier's, in the batch.
_WATCHED = ("mean_iou", "selection/f1", "abnormality/f1")


def report_loss(model: ReportModel, batch: dict[str, jax.Array], ctx: jaxpar.Context, stages: Stages) -> Any:
    """A training step has the terms of its stage. Validation has all, so that checkpoints of any stage compare."""
    truth = Truth(batch["boxes"], batch["present"])
    found, terms = model.detector.learn(standardised(batch["image"]), truth, ctx.keys, ctx.training)

    def counted_from(start: int) -> jax.Array:
        return found.detected & (ctx.step >= start) if ctx.training else found.detected

    logits = model.classify(found)
    for name, label in _LABELS.items():
        wrongness = optax.sigmoid_binary_cross_entropy(logits[name], batch[label])
        weighted = CLASSIFIER_WEIGHT * jnp.where(batch[label], POSITIVE_WEIGHTS[name], 1) * wrongness
        terms[name] = jaxpar.Mean(weighted, counted_from(stages.classifiers))

    lengths = jnp.where(counted_from(stages.language) & ctx.valid[:, None], batch["lengths"], 0)
    surprise, tokens = model.writer.surprise(found.features, batch["tokens"], lengths), lengths.sum(1)
    terms["language"] = jaxpar.Mean(LANGUAGE_WEIGHT * surprise / jnp.maximum(tokens, 1), tokens)
    if ctx.training:
        return terms
    counts = region_metrics.counts(findings(found, logits), batch)

    def watched(name: str) -> jaxpar.metrics.Sum:
        return jaxpar.metrics.Sum(counts, lambda sums: region_metrics.scores(sums)[name])

    return terms, {name: watched(name) for name in _WATCHED}
