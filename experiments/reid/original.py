"""The checkpoints of michuanhaohao/reid-strong-baseline."""

from typing import Any

import numpy as np

import jaxpar
from experiments.reid.model import StrongBaseline
from experiments.shared.weights import Weights

_SHIFT = "bottleneck.bias"  # The original keeps one, frozen at zero.


def is_original(weights: Weights) -> bool:
    return not weights.has_our_names and "base.conv1.weight" in weights.tensors


def load_neck_and_head(model: StrongBaseline, weights: Weights, identities: list[int]) -> None:
    """The head is taken if it fits. The original saves its centres apart, so they start anew."""
    tensors, layers = weights.tensors, dict[str, Any]()
    if _SHIFT in tensors:  # Its plain baseline has no neck.
        if tensors[_SHIFT].any():
            raise jaxpar.InputError(f"{weights} has a neck with a learned shift, unlike the strong baseline's.")
        layers["bottleneck"] = model.neck
        same_count = len(tensors.get("classifier.weight", ())) == len(identities)
        if same_count and weights.facts.get("identities", identities) == identities:
            layers["classifier"] = model.head
    jaxpar.models.from_torch(layers, tensors, ignore=["base.*", "classifier.*", _SHIFT], origin=weights)


def tensors_of(model: StrongBaseline) -> dict[str, np.ndarray]:
    tensors = jaxpar.models.to_torch({"base": model.backbone, "bottleneck": model.neck, "classifier": model.head})
    return tensors | {_SHIFT: np.zeros(model.neck.num_features, np.float32)}
