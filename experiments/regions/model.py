"""The whole report generator."""

import jax
import jax.numpy as jnp
from flax import nnx

from experiments.regions.detector.model import Detections, Detector, DetectorConfig
from experiments.regions.language.writer import Writer
from experiments.regions.layers import Mlp
from experiments.shared.layers import at_least_float32, conv_norm, normalise
from jaxpar.models import Gpt2, ResNet

GREY_MEAN, GREY_STD = 0.471, 0.302
POSITIVE_ABOVE = -1.0  # Of both classifiers' logits: a probability of 0.269.
POSITIVE_WEIGHTS = {"selection": 2.2, "abnormality": 6.0}  # How much more than a negative, in each one's loss.


class ReportModel(nnx.Module):
    """Takes over `backbone`: it drops the stages past the detector's stride, and gives grey images a new stem."""

    def __init__(self, backbone: ResNet, gpt2: Gpt2, config: DetectorConfig, channels: int, rngs: nnx.Rngs) -> None:
        backbone.stages = nnx.List(list(backbone.stages)[: config.stride.bit_length() - 2])
        if channels == 1:
            backbone.stem = conv_norm(1, backbone.stem.conv.out_features, 7, 2, rngs)
        self.detector = Detector(backbone, config, rngs)
        self.classifiers = nnx.Dict(
            {name: Mlp((config.width, 512, 128, 1), rngs) for name in ("selection", "abnormality")}
        )
        self.writer = Writer(gpt2, config.width, rngs)

    def classify(self, found: Detections) -> dict[str, jax.Array]:
        """The logits that each region is worth a sentence ("selection"), and that it is abnormal ("abnormality")."""
        return {name: at_least_float32(mlp(found.features))[..., 0] for name, mlp in self.classifiers.items()}


def findings(found: Detections, logits: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """What is said of each region, short of its sentences."""
    return {
        "boxes": found.boxes,
        "detected": found.detected,
        "selected": found.detected & (logits["selection"] > POSITIVE_ABOVE),
        "abnormal": found.detected & (logits["abnormality"] > POSITIVE_ABOVE),
    }


def standardised(images: jax.Array) -> jax.Array:
    """From uint8, with one channel or three."""
    return (images.astype(jnp.float32) / 255 - GREY_MEAN) / GREY_STD if images.shape[-1] == 1 else normalise(images)
