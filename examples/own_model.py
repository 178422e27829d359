"""Your own model on any number of devices and processes. Stop it with Ctrl-C; the same command continues the run.

python examples/own_model.py [RUN_FOLDER [EPOCHS]]
python -m jaxpar launch --processes 2 --cpu-devices 2 -- examples/own_model.py
"""

import sys
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import make_moons

import jaxpar


class Net(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(2, 64, rngs=rngs)
        self.norm = nnx.BatchNorm(64, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(64, 2, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def loss(model: Net, batch: dict[str, jax.Array]) -> Any:
    logits = model(batch["x"])
    per_example = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return per_example, {"accuracy": logits.argmax(-1) == batch["label"]}


def moons(count: int, seed: int) -> dict[str, np.ndarray]:
    x, label = make_moons(count, noise=0.2, random_state=seed)
    return {"x": x.astype(np.float32), "label": label}


def main(out: str = "runs/moons", epochs: str = "30") -> None:
    jaxpar.init(cpu_devices=4)  # Before any array is made. Accelerators are used if there are any.
    model, train, val = Net(nnx.Rngs(0)), moons(10_003, seed=0), moons(501, seed=1)
    trainer = jaxpar.Trainer(model, optax.sgd(0.1), loss, batch_size=50, out=out)
    trainer.fit(train, epochs=int(epochs), val=val, log_every=100)

    scores = trainer.evaluate(val)  # Every process must call it.
    if jaxpar.cluster.rank() == 0:
        print(scores)


if __name__ == "__main__":
    main(*sys.argv[1:])
