"""What the experiments on the shared ResNet have in common: the backbone, its first weights, and the schedule."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import jax
import optax
from flax import nnx

import jaxpar
from experiments.shared.config import holds_results
from experiments.shared.experiment import Experiment, RunLength
from experiments.shared.layers import at_least_float32, resnet
from experiments.shared.resnet_weights import ResNetWeights
from experiments.shared.settings import VisionSettings
from experiments.shared.weights import Weights

V = TypeVar("V", bound=VisionSettings)

MOST_WORKERS = 16


class VisionExperiment(Experiment[V]):
    """An experiment whose model has a ResNet named `backbone`, and whose facts include `backbone_facts()`."""

    APPLIES_VIEW = False  # Whether it prepares images as the config of `--weights` says, which the fact "view" holds.

    @cached_property
    def root(self) -> Path:
        """`--data` as a local path, downloaded and unpacked if need be."""
        return jaxpar.cluster.fetch(str(self.settings.data))

    @cached_property
    def pretrained(self) -> ResNetWeights:
        assert self.weights is not None
        return ResNetWeights(self.weights)

    def backbone_facts(self) -> dict[str, Any]:
        settings, found = self.settings, self.weights.facts if self.weights else {}
        if self.weights and not self.weights.has_our_names:
            found = {"arch": self.pretrained.arch, "width": self.pretrained.width, "view": self.pretrained.view}
        if settings.freeze and not self.weights:
            raise jaxpar.InputError("--freeze would keep random weights. Give --weights too.")
        is_new = not (settings.out and holds_results(settings.out))  # A stored run goes on as it began.
        if is_new and not self.APPLIES_VIEW and {"mean", "std"} & set(found.get("view", {})):
            raise jaxpar.InputError(f"{self.weights} needs another normalisation than ImageNet's. Use other weights.")
        arch, width = settings.arch or found.get("arch", "resnet50"), settings.width or found.get("width", 64)
        return {"arch": arch, "width": width} | ({"view": found.get("view", {})} if self.APPLIES_VIEW else {})

    def backbone(self, rngs: nnx.Rngs, **options: Any) -> jaxpar.models.ResNet:
        backbone = resnet(self.facts["arch"], width=self.facts["width"], rngs=rngs, **options)
        if self.settings.freeze:
            for part in (backbone.stem, *backbone.stages[: self.settings.freeze]):
                jaxpar.nn.pin_eval(part)
        return backbone

    def pretrained_model(self, weights: Weights, rngs: nnx.Rngs) -> nnx.Module:
        model: Any = self.model(rngs)
        self.pretrained.fill(model.backbone, self.pretrained_head(model))
        return model

    def is_for_any_classes(self, name: str) -> bool:
        return name.startswith("backbone/")

    def pretrained_head(self, model: Any) -> nnx.Linear | None:
        """Returns the layer that the pretrained classifier is loaded into, if there is one."""
        return None

    def trainer_options(self) -> dict[str, Any]:
        if not self.settings.freeze:
            return {}
        frozen = [("backbone", "stem"), *(("backbone", "stages", stage) for stage in range(self.settings.freeze))]
        return {"trainable": lambda path, _: not any(path[: len(part)] == part for part in frozen)}

    def default_workers(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(cores, MOST_WORKERS)

    def optimizer(self, length: RunLength) -> optax.GradientTransformation:
        return self.optimizer_with(self.schedule(length), self.settings.weight_decay)

    def optimizer_with(self, rate: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
        return jaxpar.optim.optimizer(self.settings.optimizer, rate, momentum=0.9, weight_decay=weight_decay)

    def schedule(self, length: RunLength, *, scale: float = 1.0, warmup_from: float = 0.0) -> optax.Schedule:
        """Returns the learning rate by step, multiplied by `scale`."""
        settings, recipe = self.settings, self.settings.RECIPE
        rate = scale * settings.peak_rate()

        def in_steps(given: Any, published: Any) -> list[int]:
            if given is None:
                return [round(epochs * length.steps / recipe.epochs) for epochs in published]
            return [round(epochs * length.steps_per_epoch) for epochs in given]

        if settings.schedule == "step":
            milestones = in_steps(settings.milestones, recipe.milestones)
            decay = jaxpar.optim.step_decay(rate, [max(step, 1) for step in milestones])
        elif settings.schedule == "cosine":
            decay = jaxpar.optim.cosine(rate, length.steps)
        else:
            decay = optax.polynomial_schedule(rate, 0.0, 0.9, length.steps)
        given_warmup = None if settings.warmup_epochs is None else [settings.warmup_epochs]
        (warmup,) = in_steps(given_warmup, [recipe.warmup_epochs])
        return jaxpar.optim.warmup(decay, warmup, start=warmup_from)


def classification_loss(logits: jax.Array, labels: jax.Array) -> Any:
    """Plain cross-entropy, with top-1 and top-5 accuracy."""
    logits = at_least_float32(logits)
    metrics = {f"top{k}": jaxpar.metrics.top_k(logits, labels, k) for k in (1, 5)}
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels), metrics
