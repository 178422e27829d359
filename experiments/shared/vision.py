"""What the experiments on the shared ResNet have in common: the backbone, its first weights, and the schedule."""

import logging
import os
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import jax
import optax
from flax import nnx

import jaxpar
from experiments.shared.experiment import Experiment, RunLength
from experiments.shared.resnet import ResNet, at_least_float32
from experiments.shared.resnet_weights import ResNetWeights
from experiments.shared.vision_settings import VisionSettings

log = logging.getLogger("jaxpar.experiments")

V = TypeVar("V", bound=VisionSettings)

MOST_WORKERS = 16


class VisionExperiment(Experiment[V]):
    """Its model keeps the ResNet as `backbone`, and its facts include `backbone_facts()`."""

    @cached_property
    def root(self) -> Path:
        """`--data` as a local path, downloaded and unpacked if need be."""
        return jaxpar.cluster.fetch(str(self.settings.data))

    @cached_property
    def pretrained(self) -> ResNetWeights:
        if self._earlier_run:
            raise jaxpar.InputError(
                f"{self._earlier_run} is a run. To evaluate it or predict with it, give it as --out."
            )
        return ResNetWeights(str(self.settings.weights))

    @property
    def _earlier_run(self) -> Path | None:
        path = Path(self.settings.weights).expanduser() if self.settings.weights else None
        return path if path and (path / "checkpoints").is_dir() else None

    @cached_property
    def _earlier_metadata(self) -> dict[str, Any]:
        metadata: Any = jaxpar.read_config(str(self._earlier_run)).get("metadata")
        name = type(self).__module__.split(".")[-2]
        if not isinstance(metadata, dict) or metadata.get("experiment") != name:
            raise jaxpar.InputError(
                f"--weights {self._earlier_run} is no {name} run. Give one, or a pretrained ResNet."
            )
        return metadata

    def backbone_facts(self) -> dict[str, Any]:
        settings = self.settings
        if self._earlier_run:
            found = self._earlier_metadata["facts"]
        elif settings.weights:
            found = {"arch": self.pretrained.arch, "width": self.pretrained.width}
        elif settings.freeze:
            raise jaxpar.InputError("--freeze would keep random weights. Give --weights too.")
        else:
            found = {}
        return {
            "arch": settings.arch or found.get("arch", "resnet50"),
            "width": settings.width or found.get("width", 64),
        }

    def backbone(self, rngs: nnx.Rngs, *, last_stride: int = 2) -> ResNet:
        resnet = ResNet(self.facts["arch"], width=self.facts["width"], last_stride=last_stride, rngs=rngs)
        if self.settings.freeze:
            for part in (resnet.stem, *resnet.stages[: self.settings.freeze]):
                jaxpar.nn.pin_eval(part)
        return resnet

    def initial_model(self, rngs: nnx.Rngs) -> nnx.Module:
        model: Any = self.model(rngs)
        if self._earlier_run:
            return self._warm_started(model, self._earlier_run, rngs)
        if self.settings.weights:
            self.pretrained.fill(model.backbone, self.pretrained_head(model))
        return model

    def _warm_started(self, model: Any, run: Path, rngs: nnx.Rngs) -> nnx.Module:
        """All of a run's weights; or only its backbone, if it was trained on other classes."""
        facts = self._earlier_metadata["facts"] | self.backbone_facts()
        if all(facts.get(key) == value for key, value in self.facts.items() if key != "files"):
            return jaxpar.load_weights(model, run)
        earlier: Any = jaxpar.load_weights(type(self)(self.settings, facts).model(rngs), run)
        log.info("%s was trained on other classes, so only its backbone is taken.", run)
        model.backbone = earlier.backbone
        return model

    def pretrained_head(self, model: Any) -> nnx.Linear | None:
        """The layer that takes the pretrained classifier, if any does."""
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
        """The learning rate, times `scale`, by step."""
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
