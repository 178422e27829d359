"""Fine-tuning and running a text classifier."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxpar
from experiments.shared.experiment import Experiment, RunLength
from experiments.shared.export import Export
from experiments.shared.splits import Splits
from experiments.shared.text_files import write_csv
from experiments.shared.weights import Weights
from experiments.text import columns, labels
from experiments.text.cache import Tokenised
from experiments.text.data import Examples, batching, find_tables, require_same_batches
from experiments.text.settings import TextSettings
from experiments.text.sharded import TableFile
from jaxpar.models import Bert, BertConfig, load_tokenizer

log = logging.getLogger("jaxpar.experiments")

USUAL_MAX_LENGTH = 128


class Text(Experiment[TextSettings]):
    @cached_property
    def known_classes(self) -> list[str]:
        """What the head of `--weights` tells apart; nothing if it has none that classifies whole texts."""
        assert self.weights is not None
        if self.weights.has_our_names:
            return list(self.weights.facts["classes"])
        classes = nnx.eval_shape(partial(jaxpar.models.load, self.weights.location)).classes
        return list(classes) if len(classes) > 1 else []

    @cached_property
    def config(self) -> BertConfig:
        assert self.weights is not None
        if saved := self.facts.get("encoder") or self.weights.facts.get("encoder"):
            return BertConfig(**saved)
        if self.weights.has_our_names:
            raise jaxpar.InputError(
                f"--weights {self.weights} names no BERT's sizes and tokenizer. Give a text run, or export it again."
            )
        return BertConfig.read(self.weights.location)

    @cached_property
    def tokenizer(self) -> Any:
        config, weights = self.config, self.origin
        saved = self.facts.get("vocabulary")
        if saved and Path(str(weights)).is_absolute() and not Path(str(weights)).exists():
            raise jaxpar.InputError(f"The run needs its tokenizer, but {weights} is gone. Give its place as --weights.")
        tokenizer = load_tokenizer(str(weights))
        if saved not in (None, _vocabulary_digest(tokenizer)):
            raise jaxpar.InputError(f"The run was trained with another tokenizer than that of {weights}.")
        if tokenizer.get_vocab_size() > config.vocabulary or not tokenizer.num_special_tokens_to_add(False):
            raise jaxpar.InputError(
                f"The tokenizer of {weights} isn't its model's: that must add [CLS] and have at most "
                f"{config.vocabulary} tokens. This one has {tokenizer.get_vocab_size()}."
            )
        return tokenizer

    @cached_property
    def max_length(self) -> int:
        most = self.config.positions
        max_length = self.settings.max_length or min(USUAL_MAX_LENGTH, most)
        if max_length > most:
            raise jaxpar.InputError(f"--max-length is {max_length}, but {self.origin} reads at most {most}.")
        return max_length

    @cached_property
    def files(self) -> Mapping[str, TableFile]:
        return find_tables(str(self.settings.data), self.settings.val_data)

    @property
    def chosen(self) -> columns.Chosen:
        settings = self.settings
        return columns.Chosen(settings.text_column, settings.pair_column, settings.label_column, settings.encoding)

    @cached_property
    def splits(self) -> Splits[Tokenised]:
        files = dict(self.files)
        first = next(iter(files.values()))
        if files.get("test", first) != first and columns.lacks_labels(files["test"], self.chosen, first):
            log.info("%s has no labels, so only predict reads it.", files.pop("test"))
        readers = {split: partial(self._labelled, file) for split, file in files.items()}
        return Splits(self.settings.data, readers, self._examples)

    def _labelled(self, file: TableFile) -> Tokenised:
        labelled = partial(columns.labelled_columns, file, self.chosen)
        return Tokenised(file, self.tokenizer, self.max_length, labelled, self.chosen)

    def _examples(self, tokenised: Tokenised) -> Examples:
        self._require_same_kind(tokenised)
        return Examples(tokenised, self.facts["classes"], numbered=self.facts.get("numbered", False))

    def _require_same_kind(self, tokenised: Tokenised) -> None:
        if self.facts.get("pairs", tokenised.pairs) != tokenised.pairs:
            kinds = ("single texts", "pairs of texts")
            raise jaxpar.InputError(
                f"{tokenised.file} has {kinds[tokenised.pairs]}, but the training data has "
                f"{kinds[not tokenised.pairs]}. Check its columns, or give --text-column and --pair-column."
            )

    def find_facts(self) -> dict[str, Any]:
        train = self.splits["train"]
        labels.check_training_labels(train.labels, np.bincount(train.rows["label"]).tolist(), train.file, train.is_text)
        known = self.known_classes
        by_output = {labels.class_of(label, known, numbered=True): label for label in train.labels}
        keeps_head = len(train.labels) == len(known) and set(by_output) == set(range(len(known)))
        return {
            "classes": [by_output[n] for n in range(len(known))] if keeps_head else labels.in_order(train.labels),
            "pretrained_head": keeps_head,
            "pairs": train.pairs,
            "encoder": dataclasses.asdict(self.config),
            "vocabulary": _vocabulary_digest(self.tokenizer),
            **self.splits.facts(),
            **self.origin_facts(),
        }

    def pretrained_facts(self) -> dict[str, Any]:
        if not (self.config and self.known_classes):
            raise jaxpar.InputError(
                f"{self.settings.weights} has no head that classifies texts. Train one, and give that run as --out."
            )
        return {"classes": self.known_classes, "pretrained_head": True, "numbered": True}

    def train_data(self) -> Any:
        return self.splits.train()

    def val_data(self) -> Any:
        # A function, because `fit` would pad data to the training set's buckets.
        return partial(self.evaluate, data=self.splits.val()) if self.splits.validates else None

    def test_data(self) -> Any:
        return self.splits.test(self.facts)

    def model(self, rngs: nnx.Rngs) -> Bert:
        """A new head on zeros that take no memory, for a checkpoint to replace: drawing the rest takes seconds."""
        shapes = nnx.eval_shape(lambda: Bert(self.config, self.facts["classes"], nnx.Rngs(0)))
        model = jax.tree.map(lambda weight: np.broadcast_to(np.float32(0), weight.shape), shapes)
        model.head = nnx.Linear(
            *shapes.head.kernel.shape, kernel_init=nnx.initializers.truncated_normal(0.02), rngs=rngs
        )
        return model

    def pretrained_model(self, weights: Weights, rngs: nnx.Rngs) -> Bert:
        classes = None if self.facts["pretrained_head"] else self.facts["classes"]
        log.info("Loading %s, with %s head.", weights, "its" if classes is None else "a new")
        return jaxpar.models.load(weights.location, classes=classes, rngs=rngs)

    def has_classes_of(self, weights: Weights, model: nnx.Module) -> bool:
        return bool(self.facts["pretrained_head"])

    def export(self, model: Bert, to: Export) -> None:
        self.tokenizer  # noqa: B018 (It must still be the one that the run was trained with.)
        jaxpar.models.save(model, to.folder, tokenizer=self.origin, overwrite=True)

    def loss(self, model: Bert, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
        logits, label = _logits(model, batch), batch["label"]
        metrics = {"accuracy": jaxpar.metrics.top_k(logits, label)}
        if not ctx.training:
            classes = logits.shape[-1]
            metrics["macro_f1"] = jaxpar.metrics.confusion_matrix(logits.argmax(-1), label, classes, finish=_macro_f1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, label), metrics

    def optimizer(self, length: RunLength) -> optax.GradientTransformation:
        peak, rising = self.settings.learning_rate, round(self.settings.warmup * length.steps)

        def rate(step: Any) -> jax.Array:
            falling = (length.steps - step) / max(length.steps - rising, 1)
            return peak * jnp.clip(jnp.minimum((step + 1) / max(rising, 1), falling), 0, 1)

        matrices = partial(jax.tree.map, lambda weight: weight.ndim > 1)
        decay = self.settings.weight_decay
        return jaxpar.optim.optimizer("adamw", rate, weight_decay=decay, clip_norm=1.0, eps=1e-6, mask=matrices)

    def checkpoint_options(self) -> dict[str, Any]:
        return {"best_by": "accuracy", "higher_is_better": True} if self.splits.validates else {}

    def fit_options(self) -> dict[str, Any]:
        require_same_batches(self.settings)
        options = batching(self.train_data(), self.settings, training=True)
        sampler = options["sampler"]
        shapes = ", ".join(f"{rows} x {length}" for rows, length in sampler.shapes)
        log.info("Batches are %s tokens; %.1f%% are padding.", shapes, 100 * sampler.padding(self.settings.seed))
        return options

    def evaluate(self, trainer: jaxpar.Trainer, data: Any) -> dict[str, float]:
        return trainer.evaluate(data, **batching(data, self.settings, training=False))

    def predict(self, trainer: jaxpar.Trainer, folder: Path) -> dict[str, Any]:
        file = next(self.files[split] for split in ("test", "val", "train") if split in self.files)
        table = columns.unlabelled_columns(file, self.chosen, pairs=self.facts.get("pairs", False))
        choices = {"unlabelled": table.texts, "chosen": self.chosen}
        tokenised = Tokenised(file, self.tokenizer, self.max_length, lambda: table, choices)
        self._require_same_kind(tokenised)
        data = Examples(tokenised)
        found = trainer.predict(data, _likeliest, **batching(data, self.settings, training=False))
        if jaxpar.cluster.rank() == 0:
            rows = (
                (row.line, *texts, self.facts["classes"][label], round(float(probability), 6))
                for (row, texts, _), label, probability in zip(table.examples(), *found, strict=True)
            )
            texts = ("text", "text_pair")[: len(table.texts)]
            write_csv(folder / "predictions.csv", ("line", *texts, "class", "probability"), rows)
        return {"examples": len(data)}


def _logits(model: Bert, batch: dict[str, jax.Array]) -> jax.Array:
    places = jnp.arange(batch["ids"].shape[1])
    return model(batch["ids"], places < batch["length"][:, None], places >= batch["first_length"][:, None])


def _likeliest(model: Bert, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    logits = _logits(model, batch)
    return logits.argmax(-1), jax.nn.softmax(logits).max(-1)


def _macro_f1(confusion: np.ndarray) -> float:
    """The mean F1 of the classes that occur or are predicted."""
    true_and_predicted = confusion.sum(0) + confusion.sum(1)
    present = true_and_predicted > 0
    return float(np.mean(2 * confusion.diagonal()[present] / true_and_predicted[present]))


def _vocabulary_digest(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()[:16]
