"""The recipe: models, loss, optimizer and schedules."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxpar
from experiments.partseg import data, original, predict
from experiments.partseg.cache import Shape, load_shapes
from experiments.partseg.layers import Segmentation
from experiments.partseg.layout import Layout, find_root
from experiments.partseg.metrics import choose_parts, part_metrics
from experiments.partseg.parts import Category, Parts, find_categories
from experiments.partseg.pointnet import PointNet, orthogonality_gap
from experiments.partseg.pointnet2 import MSG, SSG, PointNet2
from experiments.partseg.settings import PartsegSettings
from experiments.shared.experiment import Experiment, RunLength
from experiments.shared.export import Export
from experiments.shared.weights import Weights

log = logging.getLogger("jaxpar.experiments")

Model = original.Model


def vote(model: Model, batch: dict[str, jax.Array], keys: jax.Array, votes: int) -> Segmentation:
    """The mean output of an eval-mode model over `votes` samplings of centres."""
    if votes == 1 or isinstance(model, PointNet):
        return model(batch["points"], batch["category"], keys)

    def one_pass(number: jax.Array) -> Segmentation:
        return model(batch["points"], batch["category"], jax.vmap(jax.random.fold_in, (0, None))(keys, number))

    return Segmentation(jax.lax.map(one_pass, jnp.arange(votes)).log_probabilities.mean(0))


class MomentumDecay(jaxpar.Callback):
    """Sets each epoch's batch-norm momentum. It is a scalar of the state, so nothing is compiled again."""

    def __init__(self, settings: PartsegSettings) -> None:
        self.settings = settings

    def on_start(self, trainer: jaxpar.Trainer, logs: Any) -> None:
        settings = self.settings
        decayed = settings.bn_momentum * settings.bn_momentum_decay ** (trainer.epoch // settings.decay_every_epochs)
        new_batch_weight = max(decayed, min(settings.min_bn_momentum, settings.bn_momentum))
        trainer.set_scalar("batch_norm_momentum", 1 - new_batch_weight)

    on_epoch = on_start


class Partseg(Experiment[PartsegSettings]):
    @classmethod
    def settings_in(cls, weights: Weights, *, training: bool) -> dict[str, Any]:
        return {} if weights.has_our_names else original.settings_in(weights)

    @cached_property
    def layout(self) -> Layout:
        return Layout(jaxpar.cluster.fetch(str(self.settings.data)), self.settings.encoding)

    @cached_property
    def parts(self) -> Parts:
        return Parts(self.facts["categories"])

    @cached_property
    def train_shapes(self) -> list[Shape]:
        shapes = self._load("train") + (self.val_shapes if self.settings.train_on_val else [])
        return list({shape.file: shape for shape in shapes}.values())

    @cached_property
    def val_shapes(self) -> list[Shape]:
        return self._load("val")

    @cached_property
    def test_shapes(self) -> list[Shape]:
        return self._load("test")

    def _load(self, split: str) -> list[Shape]:
        return load_shapes(self.layout.shapes(split), self.settings)

    def find_facts(self) -> dict[str, Any]:
        every_shape = self.train_shapes + self.val_shapes + self.test_shapes
        self.layout.report_unused(shape.file for shape in every_shape)
        # Most shapes lack some part, so in a small data set a real part can be missing from all training shapes.
        trained = Parts(find_categories(self.layout.folders, self.train_shapes))
        if unseen := next(filter(None, map(trained.unknown_in, every_shape)), None):
            log.warning(f"{unseen} No part that training lacks can be learnt.")
        return {"categories": find_categories(self.layout.folders, every_shape)}

    def pretrained_facts(self) -> dict[str, Any]:
        assert self.weights is not None
        original.settings_in(self.weights)  # It refuses any other kind of model.
        count = original.outputs(self.weights.tensors)
        if find_root(jaxpar.cluster.fetch(str(self.settings.data))):
            categories = self._categories_to_score(count)
        else:
            lone = Category(name="shape", folder="shape", labels=list(range(count)))
            categories = original.shapenet() if count == 50 else [lone]
        inputs, parts = original.places(categories, None, count)
        if None in parts or None in inputs:
            listed = "; ".join(f"{category['name']} {category['labels']}" for category in categories)
            raise jaxpar.InputError(
                f"The {count} outputs of {self.weights} don't match the data's parts: {listed}. Give the data that it "
                "was trained for, or train with it first."
            )
        return {"categories": categories}

    def _categories_to_score(self, count: int) -> list[Category]:
        """With all their parts, even those that no test shape has."""
        found, shapenet = find_categories(self.layout.folders, self.test_shapes), original.shapenet()
        known = [
            shapenet[place]["labels"] if (place := original.known_as(shapenet, c)) is not None else [] for c in found
        ]
        if count == 50 and all(own and set(c["labels"]) <= set(own) for c, own in zip(found, known, strict=True)):
            return [category | {"labels": own} for category, own in zip(found, known, strict=True)]
        others = self.train_shapes + self.val_shapes if self.layout.list_path("train").exists() else []
        return find_categories(self.layout.folders, others + self.test_shapes)

    def train_data(self) -> Any:
        settings = self.settings
        if seen := {shape.file for shape in self.train_shapes} & {shape.file for shape in self.test_shapes}:
            raise jaxpar.InputError(
                f"{len(seen)} test shapes are training shapes too, such as {min(str(file.points) for file in seen)}, "
                "so the test score would be too high. Remove them from one of the lists."
            )
        if (
            settings.model == "pointnet"
            and min(settings.batch_size // (settings.accumulate or 1), len(self.train_shapes)) < 2
        ):
            raise jaxpar.InputError(
                "PointNet's transform nets normalise across shapes, which fails on one shape at a time. "
                "Raise --batch-size, lower --accumulate, or use PointNet++."
            )
        return data.examples(self.train_shapes, self.parts, settings.points, scale=settings.scale, shift=settings.shift)

    def val_data(self) -> Any:
        shapes = self.test_shapes if self.settings.best_on == "test" else self.val_shapes
        if not shapes:
            log.info("There are no val shapes, so the training shapes pick the best checkpoint.")
        return data.examples(shapes or self.train_shapes, self.parts, self.settings.points)

    def test_data(self) -> Any:
        return data.examples(self.test_shapes, self.parts, self.settings.points)

    def model(self, rngs: nnx.Rngs) -> Model:
        counts = 6 if self.settings.normals else 3, len(self.parts.names), len(self.parts)
        if self.settings.model == "pointnet":
            return PointNet(*counts, rngs)
        return PointNet2(SSG if self.settings.model == "pointnet2-ssg" else MSG, *counts, rngs)

    def pretrained_model(self, weights: Weights, rngs: nnx.Rngs) -> Model:
        return self._with(weights.tensors, weights, rngs)

    def warm_started(self, weights: Weights, rngs: nnx.Rngs) -> nnx.Module:
        """Each category and part that the earlier run had too keeps its weights."""
        if weights.facts.get("categories", self.facts["categories"]) == self.facts["categories"]:
            return weights.fill(self.model(rngs))
        earlier = nnx.eval_shape(lambda: Partseg(self.settings, weights.facts).model(nnx.Rngs(0)))
        return self._with(original.tensors_of(weights.fill(earlier)), weights, rngs)

    def _with(self, tensors: original.Tensors, weights: Weights, rngs: nnx.Rngs) -> Model:
        model, trained = self.model(rngs), weights.facts.get("categories")
        places = original.places(self.facts["categories"], trained, original.outputs(tensors))
        original.load(model, tensors, *places, weights)
        return model

    def export(self, model: Model, to: Export) -> None:
        if model.categories > original.CATEGORY_INPUTS:
            log.warning("The original has 16 categories built in. To load this, change that to %d.", model.categories)
        to.write(original.tensors_of(model), "yanx27/Pointnet_Pointnet2_pytorch")

    def loss(self, model: Model, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
        labels, category = batch["labels"], batch["category"]
        scores, transform = vote(model, batch, ctx.keys, 1 if ctx.training else self.settings.votes)
        terms = {"nll": -scores.sum(-1, where=labels[..., None] == jnp.arange(len(self.parts)))}
        if transform is not None:
            terms["transform_penalty"] = self.settings.transform_penalty * orthogonality_gap(transform)

        allowed = jnp.asarray(self.parts.of_category)[category]
        predictions = choose_parts(scores, allowed)
        if ctx.training:
            return terms, {"accuracy": predictions == labels}
        return terms, part_metrics(predictions, labels, category, allowed, self.parts.names)

    def optimizer(self, length: RunLength) -> optax.GradientTransformation:
        settings = self.settings
        rate = jaxpar.optim.step_decay(
            settings.learning_rate,
            every=settings.decay_every_epochs * length.steps_per_epoch,
            factor=settings.learning_rate_decay,
            floor=min(settings.min_learning_rate, settings.learning_rate),
        )
        usual_decay = 1e-4 if settings.optimizer == "adam" else 0.0
        weight_decay = usual_decay if settings.weight_decay is None else settings.weight_decay
        return jaxpar.optim.optimizer(settings.optimizer, rate, momentum=0.9, weight_decay=weight_decay)

    def checkpoint_options(self) -> dict[str, Any]:
        return {"best_by": "instance_miou", "higher_is_better": True}

    def trainer_options(self) -> dict[str, Any]:
        return {"callbacks": [MomentumDecay(self.settings)]}

    def fit_options(self) -> dict[str, Any]:
        return {"drop_last": len(self.train_shapes) >= self.settings.batch_size}

    def predict(self, trainer: jaxpar.Trainer, folder: Path) -> dict[str, Any]:
        settings, parts = self.settings, self.parts

        def choose(model: Model, batch: dict[str, jax.Array]) -> jax.Array:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(settings.seed), batch["sample"])
            scores = vote(model, batch, keys, settings.votes).log_probabilities
            return choose_parts(scores, jnp.asarray(parts.of_category)[batch["category"]])

        source = jaxpar.cluster.fetch(str(settings.data))
        predict.require_apart(source, folder)
        clouds = predict.read_clouds(source, parts, settings)
        labelled = predict.label_clouds(trainer, choose, clouds, settings.points, settings.seed)
        if jaxpar.cluster.rank() == 0:
            for cloud, numbers in zip(clouds, labelled, strict=True):
                predict.write_cloud(cloud, numbers, parts, folder)
        return {"shapes": len(clouds), "points": sum(map(len, labelled))}
