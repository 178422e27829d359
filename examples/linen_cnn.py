"""A Flax Linen CNN with batch norm and dropout: checked, then trained on scikit-learn's digits."""

from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from sklearn.datasets import load_digits

import jaxpar


class Cnn(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Conv(16, (3, 3))(x))
        x = nn.Dropout(0.2, deterministic=not train)(nn.relu(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


def loss(model: Cnn, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
    logits = model(batch["image"], train=ctx.training)
    per_example = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return per_example, {"accuracy": jaxpar.metrics.top_k(logits, batch["label"])}


def main() -> None:
    jaxpar.init(cpu_devices=4)
    digits = load_digits()
    data = {"image": (digits.images[..., None] / 16).astype(np.float32), "label": digits.target}
    train, test = ({name: column[rows] for name, column in data.items()} for rows in (np.s_[:1500], np.s_[1500:]))
    model = Cnn().bind(Cnn().init(jax.random.key(0), train["image"][:1], train=False))

    report = jaxpar.check(model, loss, train, batch_size=64)
    print(report)
    if not report.ok:
        raise SystemExit(1)
    trainer = jaxpar.Trainer(model, optax.adam(3e-3), loss, batch_size=64)
    trainer.fit(train, epochs=5)
    print(trainer.evaluate(test))


if __name__ == "__main__":
    main()
