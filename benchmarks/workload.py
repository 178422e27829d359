"""One training job, in the terms that every contender is built from."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PRECISION_VARIABLE = "BENCHMARKS_PRECISION"
HARDWARE_VARIABLE = "BENCHMARKS_HARDWARE"

Epoch = Callable[[bool], float]
"""Trains for one epoch, shuffled or not, and waits for it. Returns the epoch's mean loss."""


@dataclass(frozen=True)
class Workload:
    """Classification under Adam, with float32 weights.

    Attributes:
        name: Also that of the function which builds the model in each peer's module.
        data: "x" and "label", in whole batches.
        loss_tolerance: How far the first epoch's losses may be apart, as a share. Dropout masks differ by framework.
        precision: The type that layers compute in.
    """

    name: str
    model: nnx.Module
    data: dict[str, np.ndarray]
    batch_size: int
    loss_tolerance: float
    learning_rate: float = 1e-3
    apply: Callable[[Any, jax.Array], jax.Array] = lambda model, x: model(x)
    precision: str = field(default_factory=lambda: os.environ.get(PRECISION_VARIABLE, "float32"))

    def loss(self, model: Any, batch: dict[str, jax.Array]) -> jax.Array:
        logits = self.apply(model, batch["x"]).astype(np.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])

    def weights(self) -> dict[str, np.ndarray]:
        """The starting parameters, by names like `blocks/0/first/conv/kernel`."""
        flat = nnx.to_flat_state(nnx.state(self.model, nnx.Param))
        return {"/".join(map(str, path)): np.array(param[...]) for path, param in flat}


def noisy_classes(examples: int, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Ten classes that a network can learn, so that a contender which learns nothing stands out."""
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=examples, dtype=np.int32)
    centres = rng.random((10, *shape), np.float32)
    return {"x": rng.random((examples, *shape), np.float32) + 0.1 * centres[labels], "label": labels}
