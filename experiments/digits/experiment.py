"""The smallest experiment, and the one to copy: data, model, loss and optimizer in one file."""

from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxpar
from experiments.digits.settings import DigitsSettings
from experiments.shared.classification import write_class_predictions
from experiments.shared.experiment import Experiment, RunLength

LAST_DIGITS = {"train": (2, 3, 4, 6, 7, 8, 9), "val": (1,), "test": (0, 5)}  # Of an image's position.


@cache
def digits(split: str) -> dict[str, np.ndarray]:
    """8 x 8 images with values from 0 to 1. A fifth of the 1,797 are for testing and a tenth for validation."""
    bundled = load_digits()
    chosen = np.isin(np.arange(len(bundled.target)) % 10, LAST_DIGITS[split])
    return {
        "image": (bundled.images[chosen, :, :, None] / 16).astype(np.float32),
        "label": bundled.target[chosen].astype(np.int32),
    }


class Net(nnx.Module):
    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(1, 16, (3, 3), use_bias=False, rngs=rngs)
        self.norm1 = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.conv2 = nnx.Conv(16, 32, (3, 3), strides=2, use_bias=False, rngs=rngs)
        self.norm2 = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 32, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.norm1(self.conv1(images)))
        x = nnx.relu(self.norm2(self.conv2(x)))
        return self.head(self.dropout(x.reshape(len(x), -1)))


class Digits(Experiment[DigitsSettings]):
    def find_facts(self) -> dict[str, Any]:
        return {"classes": [str(digit) for digit in np.unique(self.train_data()["label"])]}

    def train_data(self) -> dict[str, np.ndarray]:
        return digits("train")

    def val_data(self) -> dict[str, np.ndarray]:
        return digits("val")

    def test_data(self) -> dict[str, np.ndarray]:
        return digits("test")

    def model(self, rngs: nnx.Rngs) -> Net:
        return Net(len(self.facts["classes"]), rngs)

    def loss(self, model: Net, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
        logits = model(batch["image"])
        per_example = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return per_example, {"accuracy": jaxpar.metrics.top_k(logits, batch["label"])}

    def optimizer(self, length: RunLength) -> optax.GradientTransformation:
        rate = jaxpar.optim.step_decay(self.settings.learning_rate, every=4 * length.steps_per_epoch, factor=0.5)
        return jaxpar.optim.optimizer("sgd", rate, momentum=0.9)

    def predict(self, trainer: jaxpar.Trainer, folder: Path) -> dict[str, Any]:
        return write_class_predictions(
            trainer, self.test_data(), lambda model, batch: model(batch["image"]), self.facts["classes"], folder
        )
