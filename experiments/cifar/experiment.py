"""The CIFAR recipe, put together."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxpar
from experiments.cifar import batch_augment, image_augment
from experiments.cifar.convmixer import ConvMixer
from experiments.cifar.data import Examples
from experiments.cifar.losses import soft_cross_entropy, tree_cross_entropy
from experiments.cifar.readers import Split, Splits, find_splits
from experiments.cifar.resnet import ResNet
from experiments.cifar.settings import BUILT_IN_TREES, CifarSettings
from experiments.cifar.tree_files import read_tree
from experiments.cifar.trees import Tree, tree_nodes
from experiments.shared.classification import write_class_predictions
from experiments.shared.config import holds_results
from experiments.shared.experiment import Experiment, RunLength
from experiments.shared.layers import normalise
from experiments.shared.splits import fingerprint, hold_out

log = logging.getLogger("jaxpar.experiments")

# The recipe moves its schedule once per epoch. A shorter run would get no warm-up, or only the final rate.
FEWEST_EPOCHS_FOR_STAIRS = 10


class Cifar(Experiment[CifarSettings]):
    @cached_property
    def splits(self) -> Splits:
        return find_splits(str(self.settings.data))

    @cached_property
    def train_split(self) -> Split:
        if "train" not in self.splits:
            raise jaxpar.InputError(f"{self.settings.data} has no training split, only {' and '.join(self.splits)}.")
        return self.splits["train"]()

    @cached_property
    def train_and_val_rows(self) -> tuple[list[int], list[int]]:
        train, val = hold_out(len(self.train_split.names), 0 if "val" in self.splits else self.settings.val_fraction)
        if val:
            log.info("val: %d images of the training split, which are held out", len(val))
        return train, val

    def find_facts(self) -> dict[str, Any]:
        split = self.train_split
        if len(split.classes) < 2:
            raise jaxpar.InputError(f"{split.origin} has only the class {split.classes[0]!r}. Training needs two.")
        facts: dict[str, Any] = {"classes": list(split.classes)}
        if self.settings.tree == "superclasses":
            facts["superclasses"] = split.superclasses()
        elif self.settings.tree not in (None, *BUILT_IN_TREES):
            facts["tree nodes"] = read_tree(str(self.settings.tree), split.classes)
        if list(self.splits) == ["train"]:
            if not self.train_and_val_rows[1]:
                raise jaxpar.InputError(f"{split.origin} has no test or val split. Give a --val-fraction above 0.")
            facts["files"] = fingerprint(split.names)
        if "test" not in self.splits:
            log.info("The data has no test split, so the final metrics are those of the validation images.")
        return facts

    def train_data(self) -> Any:
        settings = self.settings

        def prepare(example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
            image = image_augment.training_view(example["image"], settings.image_size, settings.augment, rng)
            return example | {"image": np.asarray(image)}

        return jaxpar.data.map(Examples(self.train_split, self.facts["classes"], self.train_and_val_rows[0]), prepare)

    def val_data(self) -> Any:
        if "val" in self.splits:
            return self._for_evaluation(Examples(self.splits["val"](), self.facts["classes"]))
        rows = self.train_and_val_rows[1]
        return self._for_evaluation(Examples(self.train_split, self.facts["classes"], rows)) if rows else None

    def test_data(self) -> Any:
        split = _split_to_test(self.splits)
        # The run's own unsplit folder is scored only on the part that it didn't train on.
        own = "files" in self.facts and fingerprint(split.names) == self.facts["files"]
        rows = hold_out(len(split.names), self.settings.val_fraction)[1] if own else None
        return self._for_evaluation(Examples(split, self.facts["classes"], rows))

    def _for_evaluation(self, examples: Examples) -> Any:
        def prepare(example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
            image = image_augment.evaluation_view(example["image"], self.settings.image_size, self.settings.augment)
            return example | {"image": np.asarray(image)}

        return jaxpar.data.map(examples, prepare)

    def model(self, rngs: nnx.Rngs) -> nnx.Module:
        settings, classes = self.settings, len(self.facts["classes"])
        sizes = {name: size for name in ("width", "depth") if (size := getattr(settings, name)) is not None}

        def network(outputs: int) -> nnx.Module:
            return (ResNet if settings.arch == "resnet" else ConvMixer)(outputs, **sizes, rngs=rngs)

        if settings.tree is None:
            return network(classes)
        if "tree nodes" in self.facts:
            return Tree(self.facts["tree nodes"], network)
        if settings.tree not in BUILT_IN_TREES:
            raise jaxpar.InputError("This run wasn't trained with a tree from a file. Leave --tree out.")
        return Tree(tree_nodes(settings.tree, classes, self.facts.get("superclasses")), network)

    def loss(self, model: Any, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
        settings, labels = self.settings, batch["label"]
        images = normalise(batch["image"])
        targets = jax.nn.one_hot(labels, len(self.facts["classes"]), dtype=jnp.float32)
        if ctx.training:
            targets = optax.smooth_labels(targets, settings.label_smoothing)
            if settings.augment == "full":
                images = jax.vmap(batch_augment.erase)(ctx.keys, images)
            if settings.mix_alpha:
                images, targets = batch_augment.mix(images, targets, ctx, settings.mix_alpha)
                labels = targets.argmax(-1)
        outputs = model(images)
        cross_entropy = soft_cross_entropy if settings.tree is None else tree_cross_entropy
        return cross_entropy(outputs, targets), {"accuracy": jaxpar.metrics.top_k(outputs, labels)}

    def optimizer(self, length: RunLength) -> optax.GradientTransformation:
        settings = self.settings
        rate, momentum = one_cycle(settings.learning_rate, length)
        return jaxpar.optim.optimizer(
            settings.optimizer,
            rate,
            momentum=momentum,
            weight_decay=settings.weight_decay,
            clip_norm=settings.clip_norm,
        )

    def checkpoint_options(self) -> dict[str, Any]:
        validated = "val" in self.splits or self.train_and_val_rows[1]
        resumes = self.settings.out is not None and holds_results(self.settings.out)
        keep_best = self.settings.keep_best or (None if resumes else 10)
        return {"best_by": "accuracy", "keep_best": keep_best} if validated else {}

    def predict(self, trainer: jaxpar.Trainer, folder: Path) -> dict[str, Any]:
        examples = Examples(_split_to_test(find_splits(str(self.settings.data), labelled=False)), classes=None)
        return write_class_predictions(
            trainer,
            self._for_evaluation(examples),
            lambda model, batch: model(normalise(batch["image"])),
            self.facts["classes"],
            folder,
            names=examples.names,
        )


def one_cycle(peak: float, length: RunLength) -> tuple[optax.Schedule, optax.Schedule]:
    """The learning rate and the momentum, by step."""
    stair = length.steps_per_epoch if length.epochs >= FEWEST_EPOCHS_FOR_STAIRS else 1
    cycle = jaxpar.optim.one_cycle(peak, -(-length.steps // stair))
    return jaxpar.optim.per_epoch(cycle.rate, stair), jaxpar.optim.per_epoch(cycle.momentum, stair)


def _split_to_test(splits: Splits) -> Split:
    return next(splits[name] for name in ("test", "val", "train") if name in splits)()
