"""Training and scoring a language model."""

import dataclasses
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jaxpar
from experiments.lm import data
from experiments.lm.settings import LmSettings
from experiments.shared.experiment import Experiment, RunLength
from experiments.shared.text_files import write_csv
from experiments.shared.transformer.gpt2 import Gpt2, Gpt2Config
from experiments.shared.transformer.tokenizer import load_tokenizer

USUAL_LENGTH = 256
BYTES = 256  # With no tokenizer, each is a token, and the next number ends a document.


class Lm(Experiment[LmSettings]):
    @cached_property
    def tokenizer(self) -> Any:
        name = self.settings.tokenizer or self.settings.weights
        return name and load_tokenizer(name)

    @cached_property
    def config(self) -> Gpt2Config:
        return Gpt2Config(**self.facts["decoder"])

    @cached_property
    def corpus(self) -> data.Corpus:
        settings = self.settings
        return data.Corpus(str(settings.data), settings.text_column, settings.val_data, settings.encoding)

    def pretrained_facts(self) -> dict[str, Any]:
        return {"decoder": dataclasses.asdict(Gpt2Config.read(str(self.settings.weights)))}

    def find_facts(self) -> dict[str, Any]:
        model = (
            self.pretrained_facts() if self.settings.weights else {"decoder": dataclasses.asdict(self._new_config())}
        )
        return model | {"documents": self.corpus.digest}

    def _new_config(self) -> Gpt2Config:
        layers, width, heads = self.settings.decoder
        vocabulary, end = BYTES + 1, BYTES
        if self.tokenizer:
            ends = (self.tokenizer.token_to_id(name) for name in ("<|endoftext|>", "</s>", "[SEP]"))
            vocabulary, end = self.tokenizer.get_vocab_size(), next((end for end in ends if end is not None), -1)
            if end < 0:
                raise jaxpar.InputError(f"The tokenizer of {self.settings.tokenizer} has no token that ends a text.")
        return Gpt2Config(vocabulary, end, self.settings.length or USUAL_LENGTH, layers, width, heads, 4 * width)

    def _shifted(self, documents: Any) -> Any:
        tokenizer = self.tokenizer

        def encode(text: str) -> Any:
            return tokenizer.encode(text, add_special_tokens=False).ids if tokenizer else text.encode()

        return data.shifted(documents, encode, self.config.end_token, self.config.vocabulary)

    def _rows(self, documents: Any, *more_fields: str) -> Any:
        length = self.settings.length or min(USUAL_LENGTH, self.config.positions)
        if length > self.config.positions:
            raise jaxpar.InputError(f"--length is {length}, but the model reads at most {self.config.positions}.")
        if self.settings.pack:
            return jaxpar.data.pack(documents, length, ("inputs", "targets", *more_fields))
        return jaxpar.data.map(documents, partial(data.one_to_a_row, length))

    def train_data(self) -> Any:
        settings = self.settings
        further = [
            data.Corpus(location, settings.text_column, None, settings.encoding).all_training
            for location in settings.mix
        ]
        sources = [self._rows(self._shifted(documents)) for documents in (self.corpus.train(), *further)]
        return jaxpar.data.mix(sources, settings.shares or [1] * len(sources)) if further else sources[0]

    def val_data(self) -> Any:
        documents = self.corpus.val()
        return None if documents is None else partial(self.evaluate, data=self._rows(self._shifted(documents)))

    def _test_documents(self) -> Any:
        return self._shifted(self.corpus.test(self.facts.get("documents")))

    def test_data(self) -> Any:
        return self._rows(self._test_documents())

    def model(self, rngs: nnx.Rngs) -> Gpt2:
        return self._adapted(Gpt2(self.config, rngs), rngs)

    def initial_model(self, rngs: nnx.Rngs) -> Gpt2:
        weights = self.settings.weights
        return self._adapted(Gpt2.pretrained(weights), rngs) if weights else self.model(rngs)

    def _adapted(self, model: Gpt2, rngs: nnx.Rngs) -> Gpt2:
        width, rank = self.config.width, self.settings.lora
        for block in model.blocks if rank else ():
            for name in ("query", "value"):
                setattr(block, name, nnx.LoRA(width, rank or 0, width, base_module=getattr(block, name), rngs=rngs))
        return model

    def trainer_options(self) -> dict[str, Any]:
        return {"trainable": ["*/lora_a", "*/lora_b"]} if self.settings.lora else {}

    def loss(self, model: Gpt2, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
        counted = batch["segments"] > 0
        return jaxpar.Mean(_surprise(model, batch), counted), {"tokens": jaxpar.metrics.Sum(counted.sum(-1))}

    def optimizer(self, length: RunLength) -> optax.GradientTransformation:
        settings = self.settings
        peak = settings.learning_rate or (5e-5 if settings.weights and not settings.lora else 6e-4)
        rising = round(settings.warmup * length.steps)
        rate = jaxpar.optim.warmup(optax.cosine_decay_schedule(peak, length.steps, alpha=0.1), rising)
        matrices = partial(jax.tree.map, lambda weight: weight.ndim > 1)
        return jaxpar.optim.optimizer(
            "adamw", rate, weight_decay=settings.weight_decay, clip_norm=1.0, b2=0.95, mask=matrices
        )

    def evaluate(self, trainer: jaxpar.Trainer, data: Any) -> dict[str, float]:
        scores = trainer.evaluate(data)
        return scores | {"perplexity": float(np.exp(scores["loss"]))}

    def predict(self, trainer: jaxpar.Trainer, folder: Path) -> dict[str, Any]:
        documents = data.Numbered(self._test_documents())
        surprises, numbers, counted = trainer.predict(
            self._rows(documents, "number"),
            lambda model, batch: (_surprise(model, batch), batch["number"], batch["segments"] > 0),
        )
        tokens = np.bincount(numbers[counted], minlength=len(documents))
        totals = np.bincount(numbers[counted], surprises[counted], len(documents))
        if jaxpar.cluster.rank() == 0:
            rows = (
                (number, count, *((round(total / count, 6), round(np.exp(total / count), 3)) if count else ("", "")))
                for number, (count, total) in enumerate(zip(tokens, totals, strict=True))
            )
            write_csv(folder / "predictions.csv", ("document", "tokens", "loss", "perplexity"), rows)
        return {"documents": len(documents)}


def _surprise(model: Gpt2, batch: dict[str, jax.Array]) -> jax.Array:
    """The cross-entropy of each target, `[rows, length]`."""
    logits = model(batch["inputs"], segments=batch["segments"], positions=batch["positions"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
