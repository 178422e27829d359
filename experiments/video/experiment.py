"""The TSM recipe, put together."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

import jaxpar
from experiments.shared.classification import write_class_predictions
from experiments.shared.experiment import RunLength
from experiments.shared.export import Export
from experiments.shared.splits import Splits
from experiments.shared.vision import VisionExperiment, classification_loss
from experiments.shared.weights import Weights
from experiments.video import labels, original, views
from experiments.video.files import Clips, Layout
from experiments.video.model import Tsm
from experiments.video.settings import VideoSettings

log = logging.getLogger("jaxpar.experiments")


class Video(VisionExperiment[VideoSettings]):
    @classmethod
    def settings_in(cls, weights: Weights, *, training: bool) -> dict[str, Any]:
        if not original.is_original(weights):
            return {}
        return original.settings_in(weights) | ({} if training else {"crop_fraction": original.CROP_FRACTION})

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
        self.layout.report_unused(self.splits)
        found = {"labels": list(classes), "classes": list(classes.values())}
        return found | self.splits.facts() | self.backbone_facts()

    def pretrained_facts(self) -> dict[str, Any]:
        """The outputs are the data's classes if there are as many of those, and else the labels from 0 on."""
        assert self.weights is not None
        count = original.outputs(self.weights) if original.is_original(self.weights) else 0
        if not count:
            return super().pretrained_facts()
        classes = labels.find_classes(self.splits.last, self.layout.class_list(), self.settings.encoding, count)
        if len(classes) != count:
            classes = {str(number): str(number) for number in range(count)}
        return {"labels": list(classes), "classes": list(classes.values())} | self.backbone_facts()

    def backbone_facts(self) -> dict[str, Any]:
        facts, weights = super().backbone_facts(), self.weights
        if weights and original.is_original(weights):
            every = original.shift_every(weights)
        else:
            is_earlier = weights and (weights.experiment == "video" or (weights.has_our_names and not weights.facts))
            every = weights.facts.get("shift_every", 1) if weights and is_earlier else None
        return facts | {"shift_every": every or original.usual_shift_every(facts["arch"])}

    def train_data(self) -> Any:
        settings = self.settings
        return views.for_training(self.splits.train(), settings.frames, settings.image_size, flip=settings.flip)

    def val_data(self) -> Any:
        return self._for_evaluation(self.splits.val()) if self.splits.validates else None

    def test_data(self) -> Any:
        return self._for_evaluation(self.splits.test(self.facts))

    def _for_evaluation(self, examples: Any) -> Any:
        settings = self.settings
        return views.for_evaluation(examples, settings.frames, settings.image_size, settings.crop_fraction)

    def model(self, rngs: nnx.Rngs) -> Tsm:
        options = {"shift": self.settings.shift, "shift_every": self.facts["shift_every"]}
        return Tsm(self.backbone(rngs), len(self.classes), **options, dropout=self.settings.dropout, rngs=rngs)

    def pretrained_model(self, weights: Weights, rngs: nnx.Rngs) -> nnx.Module:
        if not original.is_original(weights):
            return super().pretrained_model(weights, rngs)
        model, classes = self.model(rngs), self.facts["classes"]
        fits = original.outputs(weights) == len(classes) and weights.facts.get("classes", classes) == classes
        original.load(model, weights, with_head=fits)
        log.info("Loaded %s, with %s head.", weights, "its" if fits else "a new")
        return model

    def export(self, model: Tsm, to: Export) -> None:
        if model.shift and model.shift_every != original.usual_shift_every(self.facts["arch"]):
            log.warning("This model shifts in every block. Set n_round to 1 in the original's ops/temporal_shift.py.")
        to.write(original.tensors_of(model), "mit-han-lab/temporal-shift-module")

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
