"""The ImageNet recipe, put together."""

import logging
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
from flax import nnx

import jaxpar
from experiments.imagenet import files, pretrained, records, views
from experiments.imagenet.settings import ImagenetSettings
from experiments.shared.classification import write_class_predictions
from experiments.shared.export import Export
from experiments.shared.layers import IMAGENET_MEAN, IMAGENET_STD, normal, normalise
from experiments.shared.resnet_weights import ResNetWeights
from experiments.shared.splits import Splits
from experiments.shared.vision import VisionExperiment, classification_loss
from experiments.shared.weights import Weights

log = logging.getLogger("jaxpar.experiments")

CROP_FRACTION = 0.875


class Classifier(nnx.Module):
    """Maps uint8 images, `[batch, height, width, 3]`, to logits."""

    def __init__(self, backbone: jaxpar.models.ResNet, classes: int, rngs: nnx.Rngs, view: dict[str, Any]) -> None:
        self.backbone = backbone
        self.moments = tuple(view.get("mean", IMAGENET_MEAN)), tuple(view.get("std", IMAGENET_STD))
        self.head = nnx.Linear(backbone.channels[-1], classes, kernel_init=normal(0.01), rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(self.backbone.pooled(normalise(images, *self.moments)))


class Imagenet(VisionExperiment[ImagenetSettings]):
    APPLIES_VIEW = True

    @classmethod
    def settings_in(cls, weights: Weights, *, training: bool) -> dict[str, Any]:
        if training or weights.has_our_names:
            return {}
        return {"image_size": ResNetWeights(weights).model.preprocessing.size}

    @cached_property
    def shards(self) -> records.Records | None:
        found = records.find(str(self.settings.data), self.settings.val_data)
        if not found and (self.settings.val_data or self.settings.classes):
            raise jaxpar.InputError(f"--val-data and --classes are for shards, but {self.settings.data} holds none.")
        return records.Records(found) if found else None

    @property
    def validates(self) -> bool:
        return (self.shards or self.splits).validates

    @cached_property
    def splits(self) -> Splits[files.ImageFiles]:
        folders = files.labelled_folders(self.root)
        readers = {split: partial(files.labelled, folder) for split, folder in folders.items()}
        return Splits(self.settings.data, readers, lambda split: files.Examples(split, self._folder_names(split)))

    def find_facts(self) -> dict[str, Any]:
        if self.shards:
            if not self.shards.has_held_out:
                raise jaxpar.InputError(
                    f"{self.settings.data} has only training shards, so the final metrics would be of training data. "
                    "Give --val-data."
                )
            count = self.settings.classes or self.shards.count_classes()
            return {"classes": [str(number) for number in range(count)], **self.backbone_facts()}
        train = self.splits["train"]
        if len(train.classes) < 2:
            raise jaxpar.InputError(f"{train.folder} has only the class {train.classes[0]!r}. Training needs two.")
        return {"classes": train.classes, **self.splits.facts(), **self.backbone_facts()}

    def pretrained_facts(self) -> dict[str, Any]:
        weights = self.weights
        outputs = 0 if weights is None or weights.has_our_names else self.pretrained.classes
        if not outputs:
            raise jaxpar.InputError(f"{weights} has no classifier head. Train one, and give that run as --out.")
        given = self.settings.class_index
        index = Path(given).expanduser() if given else None if self.shards else pretrained.find_index(self.root)
        if index:
            folders, names = pretrained.read_index(index, outputs, self.settings.encoding)
        else:
            folders, names = None, list(self.pretrained.model.classes)
        crop_fraction = self.pretrained.model.preprocessing.crop_fraction
        return {"classes": names, "folders": folders, "crop_fraction": crop_fraction, **self.backbone_facts()}

    def backbone_facts(self) -> dict[str, Any]:
        """With the layout that the weights came in, which an export gets too."""
        weights = self.weights
        layout = weights and (weights.facts.get("layout") if weights.has_our_names else self.pretrained.layout)
        return super().backbone_facts() | {"layout": layout}

    def _folder_names(self, split: files.ImageFiles) -> list[str]:
        """The folder that belongs to each output."""
        classes = self.facts["classes"]
        if folders := self.facts.get("folders", classes):
            return list(folders)
        for names in (classes, [str(output) for output in range(len(classes))]):
            if set(split.classes) <= set(names):
                return list(names)
        if len(split.classes) != len(classes):
            raise jaxpar.InputError(
                f"{split.folder} has {len(split.classes)} classes and the weights have {len(classes)} outputs, so the "
                "folders' order can't give the labels. Give --class-index, a file with each output's folder name."
            )
        return split.classes

    def _examples(self, split: str) -> Any:
        if self.shards:
            return self.shards.labelled(split, len(self.facts["classes"]))
        return self.splits.test(self.facts) if split == "test" else getattr(self.splits, split)()

    def train_data(self) -> Any:
        return views.for_training(self._examples("train"), self.settings.image_size, self.settings.smallest_crop)

    def val_data(self) -> Any:
        return self._for_evaluation(self._examples("val")) if self.validates else None

    def test_data(self) -> Any:
        return self._for_evaluation(self._examples("test"))

    def _for_evaluation(self, examples: Any) -> Any:
        return views.for_evaluation(examples, self.settings.image_size, self._crop_fraction, self._view)

    @property
    def _view(self) -> dict[str, Any]:
        """Where the pretrained weights' mean, deviation, filter or squashing differ from ImageNet's usual ones."""
        return self.facts.get("view", {})

    @property
    def _crop_fraction(self) -> float:
        return self.settings.crop_fraction or self.facts.get("crop_fraction") or CROP_FRACTION

    def model(self, rngs: nnx.Rngs) -> Classifier:
        return Classifier(self.backbone(rngs), len(self.facts["classes"]), rngs, self._view)

    def pretrained_head(self, model: Classifier) -> nnx.Linear | None:
        return model.head if self.pretrained.classes == len(self.facts["classes"]) else None

    def export(self, model: Classifier, to: Export) -> None:
        whole = jaxpar.models.ResNetClassifier(model.backbone, self.facts["classes"], nnx.Rngs(0))
        whole.head = model.head
        if to.is_file:
            return to.write(jaxpar.models.to_torch(whole), "torchvision")
        whole.preprocessing = whole.preprocessing._replace(crop_fraction=self._crop_fraction, **self._view)
        came_from_transformers = self.facts["layout"] == "transformers"
        layout = self.settings.layout or ("transformers" if came_from_transformers else None)
        jaxpar.models.save(whole, to.folder, layout=layout, image_size=self.settings.image_size, overwrite=True)

    def loss(self, model: Classifier, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
        return classification_loss(model(batch["image"]), batch["label"])

    def checkpoint_options(self) -> dict[str, Any]:
        return {"best_by": "top1", "higher_is_better": True} if self.validates else {}

    def predict(self, trainer: jaxpar.Trainer, folder: Path) -> dict[str, Any]:
        if self.shards:
            examples, names = self.shards.unlabelled(), None
        else:
            images = files.unlabelled(self.root)
            examples, names = files.Examples(images, classes=None), list(images.names)
        return write_class_predictions(
            trainer,
            self._for_evaluation(examples),
            lambda model, batch: model(batch["image"]),
            self.facts["classes"],
            folder,
            names=names,
        )
