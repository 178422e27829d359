"""BYOL on handwritten digits: a student predicts what its slowly following teacher makes of another view.

python examples/teacher.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import jaxpar

EPOCHS, BATCH_SIZE = 30, 100
IMAGES, LABELS = load_digits(return_X_y=True)
STEPS = EPOCHS * -(-len(IMAGES) // BATCH_SIZE)


def mlp(inputs: int, rngs: nnx.Rngs) -> nnx.Sequential:
    norm = nnx.BatchNorm(128, momentum=0.9, rngs=rngs)
    return nnx.Sequential(nnx.Linear(inputs, 128, rngs=rngs), norm, nnx.relu, nnx.Linear(128, 32, rngs=rngs))


class Byol(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.student, self.predictor = mlp(64, rngs), mlp(32, rngs)
        self.teacher = nnx.clone(self.student)


def view(key: jax.Array, image: jax.Array) -> jax.Array:
    erasing, noise = jax.random.split(key)
    return image * jax.random.bernoulli(erasing, 0.8, image.shape) + 0.1 * jax.random.normal(noise, image.shape)


def loss(model: Byol, images: jax.Array, ctx: jaxpar.Context) -> jax.Array:
    one, other = (jax.vmap(view)(keys, images) for keys in jax.vmap(jax.random.split, out_axes=1)(ctx.keys))
    return optax.cosine_distance(model.predictor(model.student(one)), model.teacher(other), epsilon=1e-8)


def follow(model: Byol, ctx: jaxpar.Context) -> None:
    """The teacher follows ever more slowly. With a constant rate and no teacher of its own, use `ctx.ema`."""
    share = 0.02 * jnp.cos(jnp.pi / 2 * ctx.step / STEPS) ** 2
    student, teacher = (nnx.state(part, nnx.Param) for part in (model.student, model.teacher))
    nnx.update(model.teacher, optax.incremental_update(student, teacher, share))


if __name__ == "__main__":
    jaxpar.init(cpu_devices=2)
    images = (IMAGES / 16).astype(np.float32)
    trainer = jaxpar.Trainer(
        Byol(nnx.Rngs(0)),
        optax.adam(2e-3),
        loss,
        batch_size=BATCH_SIZE,
        trainable=["student", "predictor"],
        after_step=follow,
    )
    history = trainer.fit(images, epochs=EPOCHS, log_every=STEPS)
    features = trainer.predict(images, lambda model, images: model.teacher(images))
    accuracy = KNeighborsClassifier().fit(features[::2], LABELS[::2]).score(features[1::2], LABELS[1::2])
    print({"first loss": history[0]["loss"], "last loss": history[-1]["loss"], "accuracy": accuracy})
