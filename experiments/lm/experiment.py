"""Training and scoring a language model."""

import dataclasses
import tempfile
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jaxpar
from experiments.lm import data
from experiments.lm.memory import require_room
from experiments.lm.settings import LmSettings
from experiments.lm.tokenizers import BYTES, write_tokenizer
from experiments.shared.corpus import Corpus
from experiments.shared.experiment import Experiment, RunLength
from experiments.shared.export import Export
from experiments.shared.text_files import write_csv
from experiments.shared.weights import Weights
from jaxpar.models import Gpt2, Gpt2Config, load_tokenizer

USUAL_LENGTH = 256


class Lm(Experiment[LmSettings]):
    SCHEDULE_NEEDS_EPOCHS = False

    @cached_property
    def tokenizer(self) -> Any:
        name = self.settings.tokenizer or self.origin
        return name and load_tokenizer(name)

    @cached_property
    def config(self) -> Gpt2Config:
        return Gpt2Config(**self.facts["decoder"])

    @cached_property
    def corpus(self) -> Corpus:
        settings = self.settings
        return data.corpus(str(settings.data), settings.text_column, settings.val_data, settings.encoding)

    def pretrained_facts(self) -> dict[str, Any]:
        weights = self.weights
        if weights and weights.experiment == "lm":
            return {"decoder": weights.facts["decoder"]}
        is_pretrained = weights and not weights.has_our_names
        return {"decoder": dataclasses.asdict(Gpt2Config.read(str(weights)) if is_pretrained else self._new_config())}

    def find_facts(self) -> dict[str, Any]:
        facts = self.pretrained_facts()
        if not self.settings.hardware:  # A plan makes no weight.
            require_room(Gpt2Config(**facts["decoder"]), self.settings)
        return facts | {"documents": self.corpus.digest} | self.origin_facts()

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
            measure = True if self.settings.epochs else None  # A schedule over epochs needs the number of rows.
            return jaxpar.data.pack(documents, length, ("inputs", "targets", *more_fields), measure=measure)
        return jaxpar.data.map(documents, partial(data.one_to_a_row, length))

    def train_data(self) -> Any:
        settings = self.settings
        further = [
            data.corpus(location, settings.text_column, None, settings.encoding, ["train"]).all_training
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
        return _adapted(Gpt2(self.config, rngs), self.settings.lora, rngs)

    def pretrained_model(self, weights: Weights, rngs: nnx.Rngs) -> Gpt2:
        return _adapted(jaxpar.models.load(weights.location), self.settings.lora, rngs)

    def warm_started(self, weights: Weights, rngs: nnx.Rngs) -> Gpt2:
        """The earlier run's LoRA, if it had one, is merged into its weights."""
        rank = len(weights.tensors.get("blocks/0/query/lora_b", ()))
        earlier = weights.fill(nnx.eval_shape(lambda: _adapted(Gpt2(self.config, nnx.Rngs(0)), rank, nnx.Rngs(0))))
        model = nnx.eval_shape(lambda: Gpt2(self.config, nnx.Rngs(0)))
        jaxpar.models.from_torch(model, jaxpar.models.to_torch(earlier))
        return _adapted(model, self.settings.lora, rngs)

    def export(self, model: Gpt2, to: Export) -> None:
        if self.origin and not self.settings.tokenizer:
            return jaxpar.models.save(model, to.folder, tokenizer=self.origin, overwrite=True)
        with tempfile.TemporaryDirectory() as folder:
            write_tokenizer(self.tokenizer, self.config, Path(folder))
            jaxpar.models.save(model, to.folder, tokenizer=folder, overwrite=True)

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


def _adapted(model: Gpt2, rank: int | None, rngs: nnx.Rngs) -> Gpt2:
    width = model.config.width
    for block in model.blocks if rank else ():
        for name in ("query", "value"):
            setattr(block, name, nnx.LoRA(width, rank or 0, width, base_module=getattr(block, name), rngs=rngs))
    return model


def _surprise(model: Gpt2, batch: dict[str, jax.Array]) -> jax.Array:
    """The cross-entropy of each target, `[rows, length]`."""
    logits = model(batch["inputs"], segments=batch["segments"], positions=batch["positions"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
