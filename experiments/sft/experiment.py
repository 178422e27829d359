"""Supervised fine-tuning: the mean cross-entropy of the answers' tokens, over packed rows."""

from functools import partial
from typing import Any

import jax

import jaxpar
from experiments.sft.settings import SftSettings
from experiments.shared.texts import Record, Texts, Tokens, has, wrong_fields
from experiments.shared.tuning import Tuning
from jaxpar.models import Decoder


class Sft(Tuning[SftSettings]):
    RATE = 2e-5

    def examples(self, records: Any) -> Any:
        return jaxpar.data.map(records, partial(_example, self.texts))

    def rows(self, records: Any) -> Any:
        measure = True if self.settings.epochs else None  # A schedule over epochs needs the number of rows.
        return jaxpar.data.pack(self.examples(records), self.settings.length, measure=measure)

    def loss(self, model: Decoder, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
        counted = batch["trained"] & (batch["positions"] > 0)
        losses = jaxpar.lm.token_losses(model, batch["tokens"], batch["segments"], batch["positions"], where=counted)
        return jaxpar.Mean(losses, counted), {"tokens": jaxpar.metrics.Sum(counted.sum(-1))}


def _example(texts: Texts, record: Record, _: Any) -> Tokens:
    if has(record, "prompt", "completion"):
        return texts.completed(record["prompt"], record["completion"], record)
    if has(record, "messages"):
        return texts.completed([], record["messages"], record)
    if isinstance(record.get("text"), str):
        return texts.completed("", record["text"], record)
    raise wrong_fields(record, "messages, or prompt and completion, or text")
