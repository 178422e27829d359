"""The TSM recipe, put together."""

from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

import jaxpar
from experiments.shared.classification import write_class_predictions
from experiments.shared.experiment import RunLength
from experiments.shared.splits import Splits
from experiments.shared.vision import VisionExperiment, classification_loss
from experiments.video import labels, views
from experiments.video.files import Clips, Layout
from experiments.video.model import Tsm
from experiments.video.settings import VideoSettings


class Video(VisionExperiment[VideoSettings]):
    @cached_property
    def layout(self) -> Layout:
        return Layout(self.root, self.settings)

    @cached_property
    def splits(self) -> Splits[Clips]:
        return Splits(self.settings.data, self.layout.readers(), lambda clips: labels.Examples(clips, self.classes))

    @property
    def classes(self) -> dict[str, str]:
        return dict(zip(self.facts["labels"], self.facts["classes"], strict=True))

    def find_facts(self) -> dict[str, Any]:
        classes = labels.find_classes(self.splits["train"], self.layout.class_list(), self.settings.encoding)
        if len(classes) < 2:
            raise jaxpar.InputError(
                f"{self.settings.data} has only the class {next(iter(classes.values()))!r}, and training needs two. "
                "Give each clip a label in a list, or put it in a folder named after its class."
            )
        found = {"labels": list(classes), "classes": list(classes.values())}
        return found | self.splits.facts() | self.backbone_facts()

    def train_data(self) -> Any:
        settings = self.settings
        return views.for_training(self.splits.train(), settings.frames, settings.image_size, flip=settings.flip)

    def val_data(self) -> Any:
        return self._for_evaluation(self.splits.val()) if self.splits.validates else None

    def test_data(self) -> Any:
        return self._for_evaluation(self.splits.test(self.facts))

    def _for_evaluation(self, examples: Any) -> Any:
        return views.for_evaluation(examples, self.settings.frames, self.settings.image_size)

    def model(self, rngs: nnx.Rngs) -> Tsm:
        settings = self.settings
        return Tsm(self.backbone(rngs), len(self.classes), shift=settings.shift, dropout=settings.dropout, rngs=rngs)

    def loss(self, model: Tsm, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
        return classification_loss(model(batch["frames"]), batch["label"])

    def optimizer(self, length: RunLength) -> optax.GradientTransformation:
        bias = self.optimizer_with(self.schedule(length, scale=2), weight_decay=0)
        return jaxpar.optim.groups({"head/bias": bias}, default=super().optimizer(length))

    def fit_options(self) -> dict[str, Any]:
        return {"drop_last": len(self.splits.train()) >= self.settings.batch_size}

    def checkpoint_options(self) -> dict[str, Any]:
        return {"best_by": "top1", "higher_is_better": True} if self.splits.validates else {}

    def predict(self, trainer: jaxpar.Trainer, folder: Path) -> dict[str, Any]:
        clips, names = self.splits.last, self.facts["classes"]
        numbers = labels.class_numbers(clips, self.classes)
        return write_class_predictions(
            trainer,
            self._for_evaluation(labels.Examples(clips, classes=None)),
            lambda model, batch: model(batch["frames"]),
            names,
            folder,
            names=clips.names,
            truths=[names[number] if isinstance(number, int) else "" for number in numbers],
        )
