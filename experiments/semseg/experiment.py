"""The segmentation recipe, put together."""

from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxpar
from experiments.semseg import masks, views
from experiments.semseg.files import Layout, Pairs
from experiments.semseg.models import Pyramid, UNet
from experiments.semseg.predict import write_masks
from experiments.semseg.scores import pixel_loss, pixel_metrics
from experiments.semseg.settings import SemsegSettings
from experiments.shared.splits import Splits
from experiments.shared.vision import VisionExperiment


class Semseg(VisionExperiment[SemsegSettings]):
    @cached_property
    def layout(self) -> Layout:
        return Layout(self.root, self.settings)

    @cached_property
    def splits(self) -> Splits[Pairs]:
        return self.layout.splits()

    @cached_property
    def numbering(self) -> masks.Numbering:
        return masks.Numbering(self.facts["labels"], self.settings)

    def find_facts(self) -> dict[str, Any]:
        settings, network = self.settings, self.backbone_facts()
        if not settings.weights and not settings.arch:
            network["arch"] = "unet"
        if network["arch"] == "unet" and (settings.freeze or (self.weights and not self.weights.has_our_names)):
            raise jaxpar.InputError("--freeze and pretrained --weights are for the ResNets, not for the UNet.")
        classes = masks.find_classes(self.splits["train"].masks, self.layout.class_list(), settings)
        self.layout.report_unused(self.splits)
        if not settings.skip_unreadable:  # Better now than after hours of training.
            numbering = masks.Numbering(list(classes), settings)
            for split in self.layout.scored:
                for value, path in masks.values_in(self.splits[split].masks).items():
                    numbering(np.array([value]), path)
        return {"labels": list(classes), "classes": list(classes.values()), **self.splits.facts(), **network}

    def train_data(self) -> Any:
        return views.for_training(
            self.splits.train(), self.numbering, self.settings.image_size, flip=self.settings.flip
        )

    def val_data(self) -> Any:
        return self._for_scoring(self.splits.val()) if self.splits.validates else None

    def test_data(self) -> Any:
        return self._for_scoring(self.splits.test(self.facts))

    def _for_scoring(self, pairs: Any) -> Any:
        return views.for_scoring(pairs, self.numbering, self.settings.image_size, len(self.facts["labels"]))

    def model(self, rngs: nnx.Rngs) -> nnx.Module:
        if self.facts["arch"] == "unet":
            return UNet(len(self.facts["labels"]), self.facts["width"], rngs)
        return Pyramid(self.backbone(rngs), len(self.facts["labels"]), rngs)

    def loss(self, model: Any, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
        logits = model(batch["image"])
        if "counts" in batch:
            counts = batch["counts"]
            return pixel_loss(logits, counts), pixel_metrics(logits, counts, self.facts["classes"])
        mask = batch["mask"]
        accuracy = jaxpar.Mean(logits.argmax(-1) == mask, mask != masks.IGNORED)
        return pixel_loss(logits, jax.nn.one_hot(mask, logits.shape[-1])), {"accuracy": accuracy}

    def fit_options(self) -> dict[str, Any]:
        return {"drop_last": len(self.splits.train()) >= self.settings.batch_size}

    def checkpoint_options(self) -> dict[str, Any]:
        return {"best_by": "miou", "higher_is_better": True} if self.splits.validates else {}

    def predict(self, trainer: jaxpar.Trainer, folder: Path) -> dict[str, Any]:
        classes = dict(zip(self.facts["labels"], self.facts["classes"], strict=True))
        shared = jaxpar.cluster.world_size() == 1 or not self.settings.predicts_to_bucket
        images, names = self.layout.to_predict(folder)
        return write_masks(trainer, images, names, self.settings.image_size, classes, folder, shared=shared)
