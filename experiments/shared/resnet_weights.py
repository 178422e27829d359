"""A pretrained ResNet for an experiment's backbone: a classifier's, or that inside a re-ID or TSM checkpoint."""

import logging
from typing import Any

from flax import nnx

import jaxpar
from experiments.shared.weights import Weights

log = logging.getLogger("jaxpar.experiments")

_BACKBONES = ("base.", "base_model.")


class ResNetWeights:
    """The ResNet in some `--weights`. The head of its `model` is None unless they are an image classifier's."""

    def __init__(self, weights: Weights | str) -> None:
        self._weights = weights = Weights(weights) if isinstance(weights, str) else weights
        prefix = next((prefix for prefix in _BACKBONES if f"{prefix}conv1.weight" in weights.tensors), None)
        self.model: Any = self._inner(prefix) if prefix else weights.model
        if not isinstance(self.model, jaxpar.models.ResNetClassifier):
            raise jaxpar.InputError(f"{weights} is not a ResNet, but a {type(self.model).__name__}.")
        self.arch, self.width = self.model.backbone.arch, self.model.backbone.width
        self.classes, self.layout = len(self.model.classes), self.model.origin.layout

    @property
    def view(self) -> dict[str, Any]:
        """The `mean`, `std`, `interpolation` and `squash` of its images, where they aren't ImageNet's usual ones."""
        own, usual = self.model.preprocessing._asdict(), self.model.preprocessing._field_defaults
        names = (name for name in ("mean", "std", "interpolation", "squash") if own[name] != usual[name])
        return {name: list(own[name]) if name in ("mean", "std") else own[name] for name in names}

    def _inner(self, prefix: str) -> Any:
        tensors = {
            name.removeprefix(prefix).replace(".conv1.net.", ".conv1."): tensor  # TSM wraps the shifted convolutions.
            for name, tensor in self._weights.tensors.items()
            if name.startswith(prefix) and not name.startswith(f"{prefix}fc.")
        }
        try:
            return jaxpar.models.load(tensors)
        except jaxpar.InputError as error:
            raise jaxpar.InputError(f"The backbone in {self._weights} is no plain ResNet. {error}") from None

    def fill(self, backbone: jaxpar.models.ResNet, head: nnx.Linear | None = None) -> None:
        """Loads the weights in place."""
        if (backbone.arch, backbone.width) != (self.arch, self.width):
            raise jaxpar.InputError(
                f"The tensors of {self._weights} don't fit the model: they are for --arch {self.arch} --width "
                f"{self.width}. Leave those flags out."
            )
        nnx.update(backbone, nnx.state(self.model.backbone))
        if head is not None:
            nnx.update(head, nnx.state(self.model.head))
        log.info("Loaded the ResNet of %s%s.", self._weights, "" if head is None else ", with its head")
