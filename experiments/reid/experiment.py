"""The strong baseline, put together."""

import logging
import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxpar
from experiments.reid import losses, original, views
from experiments.reid.market import People, read_people
from experiments.reid.matches import write_embeddings, write_matches
from experiments.reid.model import StrongBaseline
from experiments.reid.ranking import Embedded, require_a_match, retrieval_metrics
from experiments.reid.settings import ReidSettings
from experiments.shared.experiment import RunLength
from experiments.shared.export import Export
from experiments.shared.vision import VisionExperiment
from experiments.shared.weights import Weights

log = logging.getLogger("jaxpar.experiments")

WARMUP_FROM = 0.01


class Reid(VisionExperiment[ReidSettings]):
    @cached_property
    def people(self) -> People:
        return read_people(self.root, "train")

    @cached_property
    def sampler(self) -> jaxpar.data.IdentitySampler:
        return jaxpar.data.IdentitySampler(
            self.people.identities,
            identities=self.settings.identities_per_batch(),
            per_identity=self.settings.per_identity,
        )

    def find_facts(self) -> dict[str, Any]:
        if not self.settings.weights:
            log.info("The recipe starts from ImageNet weights: give --weights microsoft/resnet-50, for instance.")
        weights = self.weights
        is_earlier = weights and (weights.experiment == "reid" or (weights.has_our_names and not weights.experiment))
        stem_relu = bool(weights and is_earlier and weights.facts.get("stem_relu", True))
        identities = np.unique(self.people.identities).tolist()
        return {"identities": identities, "stem_relu": self._stem_relu(stem_relu), **self.backbone_facts()}

    def pretrained_facts(self) -> dict[str, Any]:
        """Any other ResNet keeps its ReLU. A new neck only scales its features, so this ranks by those."""
        assert self.weights is not None
        is_original = original.is_original(self.weights)
        identities = len(self.weights.tensors.get("classifier.weight", [0])) if is_original else 1
        return {"identities": list(range(identities)), "stem_relu": not is_original, **self.backbone_facts()}

    def _stem_relu(self, usual: bool) -> bool:
        return usual if self.settings.stem_relu is None else self.settings.stem_relu

    def train_data(self) -> Any:
        labels = np.searchsorted(self.facts["identities"], self.people.identities)
        images = views.Images(self.people.paths, self.settings.image_size, labels)
        return views.augmented(images, self.settings.erasing)

    def val_data(self) -> Callable[[jaxpar.Trainer], dict[str, float]]:
        """The test split, as published: it is watched, and no checkpoint is chosen by it."""
        return lambda trainer: self.evaluate(trainer, self.test_data())

    def test_data(self) -> tuple[People, People]:
        return self._queries_and_gallery

    @cached_property
    def _queries_and_gallery(self) -> tuple[People, People]:
        queries, gallery = read_people(self.root, "query"), read_people(self.root, "gallery")
        require_a_match(queries, gallery)
        return queries, gallery

    def model(self, rngs: nnx.Rngs) -> StrongBaseline:
        backbone = self.backbone(
            rngs, last_stride=self.settings.last_stride, stem_relu=self._stem_relu(self.facts["stem_relu"])
        )
        return StrongBaseline(backbone, len(self.facts["identities"]), rngs)

    def pretrained_model(self, weights: Weights, rngs: nnx.Rngs) -> nnx.Module:
        model: Any = super().pretrained_model(weights, rngs)
        if original.is_original(weights):
            original.load_neck_and_head(model, weights, self.facts["identities"])
        return model

    def export(self, model: StrongBaseline, to: Export) -> None:
        if model.backbone.stem_relu:
            log.warning("This model has a ReLU in its stem. Uncomment that in the original's backbones/resnet.py.")
        to.write(original.tensors_of(model), "michuanhaohao/reid-strong-baseline")

    def loss(self, model: StrongBaseline, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
        settings, labels = self.settings, batch["label"]
        features, logits = model(batch["image"])
        terms = {
            "identity": settings.identity_weight * losses.identity_loss(logits, labels, settings.label_smoothing),
            "triplet": losses.triplet_loss(features, labels, ctx, settings.margin),
            "center": settings.center_weight * losses.center_loss(features, labels, model.centers[...]),
        }
        return terms, {"accuracy": jaxpar.metrics.top_k(logits, labels)}

    def optimizer(self, length: RunLength) -> optax.GradientTransformation:
        settings = self.settings
        # Dividing the rate by the weight takes the weight out of the centres' gradient again.
        centers = optax.sgd(settings.center_rate / settings.center_weight) if settings.center_weight else None
        network = self.optimizer_with(self.stairs(length), settings.weight_decay)
        return jaxpar.optim.groups({"centers": centers}, default=network)

    def stairs(self, length: RunLength) -> optax.Schedule:
        """The rate by step. It is constant within each epoch, but a run shorter than the recipe has several stairs in
        each, so that it follows the same curve."""
        lengths, epochs = self._epoch_lengths(length.steps)
        starts = np.cumsum([0, *lengths[:-1]])
        per_epoch = math.ceil(self.settings.RECIPE.epochs / epochs)
        by_stair = self.schedule(RunLength(math.ceil(epochs * per_epoch), per_epoch), warmup_from=WARMUP_FROM)

        def by_step(step: Any) -> Any:
            epoch = jnp.sum(step >= starts[1:])
            within = (step - jnp.asarray(starts)[epoch]) * per_epoch // jnp.asarray(lengths)[epoch]
            return by_stair(epoch * per_epoch + within)

        return by_step

    def _epoch_lengths(self, steps: int) -> tuple[list[int], float]:
        """The steps of each of the sampler's uneven epochs, and how many epochs the run lasts."""
        settings = self.settings
        if settings.epochs:
            return [len(self.sampler(settings.seed, epoch)) for epoch in range(settings.epochs)], settings.epochs
        lengths: list[int] = []
        while sum(lengths) < steps:
            lengths.append(len(self.sampler(settings.seed, len(lengths))))
        return lengths, len(lengths) - (sum(lengths) - steps) / lengths[-1]

    def fit_options(self) -> dict[str, Any]:
        return {"sampler": self.sampler}

    def evaluate(self, trainer: jaxpar.Trainer, data: tuple[People, People]) -> dict[str, float]:
        queries, gallery, skipped = self._embedded(trainer, *data)
        counted = {"unreadable": float(skipped)} if self.settings.skip_unreadable else {}
        return retrieval_metrics(queries, gallery) | counted

    def predict(self, trainer: jaxpar.Trainer, folder: Path) -> dict[str, Any]:
        splits = (read_people(self.root, split, labelled=False) for split in ("query", "gallery"))
        queries, gallery, skipped = self._embedded(trainer, *splits)
        if jaxpar.cluster.rank() == 0:
            write_embeddings(queries, gallery, folder)
            write_matches(queries, gallery, self.settings.matches, folder)
        return {"examples": len(queries.features), "gallery": len(gallery.features), "skipped": skipped}

    def _embedded(self, trainer: jaxpar.Trainer, queries: People, gallery: People) -> tuple[Embedded, Embedded, int]:
        """Both splits without their unreadable images, and the number of those."""
        features = trainer.predict(views.Images(queries.paths + gallery.paths, self.settings.image_size), _embed)
        readable = np.isin(np.arange(len(features)), list(trainer.unreadable), invert=True)

        def part(people: People, rows: slice) -> Embedded:
            if readable[rows].all():
                return Embedded(people, features[rows])
            if not readable[rows].any():
                raise jaxpar.InputError(f"No image in {people.folder} can be read.")
            return Embedded(people.only(np.flatnonzero(readable[rows])), features[rows][readable[rows]])

        count = len(queries.paths)
        return part(queries, slice(count)), part(gallery, slice(count, None)), len(trainer.unreadable)


def _embed(model: StrongBaseline, batch: dict[str, jax.Array]) -> jax.Array:
    return model.embed(batch["image"])
