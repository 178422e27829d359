"""FixMatch on handwritten digits: 40 have a label, and the model's own confident guesses label the rest.

python examples/fixmatch.py [SEED]
"""

import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.scipy.ndimage import map_coordinates
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxpar

STEPS, LABELLED, UNLABELLED_PER_ROW, THRESHOLD = 300, 40, 4, 0.9
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Net(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first, self.second = nnx.Conv(1, 32, (3, 3), rngs=rngs), nnx.Conv(32, 64, (3, 3), 2, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 64, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        features = nnx.relu(self.second(nnx.relu(self.first(images[..., None]))))
        return self.head(features.reshape(*images.shape[:-2], -1))


def distorted(key: jax.Array, image: jax.Array) -> jax.Array:
    """The strong view: the image is sheared, scaled and shifted, and a tenth of its pixels are erased."""
    warp, shift, erasing = jax.random.split(key, 3)
    matrix = jnp.eye(2) + jax.random.uniform(warp, (2, 2), minval=-0.2, maxval=0.2)
    centre = jax.random.uniform(shift, (2, 1, 1), minval=3, maxval=4)
    places = jnp.tensordot(matrix, jnp.mgrid[:8, :8] - 3.5, 1) + centre
    return map_coordinates(image, list(places), order=1) * jax.random.bernoulli(erasing, 0.9, (8, 8))


def supervised(model: Net, labelled: dict[str, jax.Array], ctx: jaxpar.Context) -> jax.Array:
    return cross_entropy(model(jax.vmap(distorted)(ctx.keys, labelled["image"])), labelled["label"])


def fixmatch(model: Net, batch: jaxpar.data.Batch, ctx: jaxpar.Context) -> jax.Array:
    """Where the model is sure of an image, it should say the same of its strong view."""
    images = batch["unlabelled"]  # [rows, UNLABELLED_PER_ROW, 8, 8]
    keys = jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, 7), UNLABELLED_PER_ROW))(ctx.keys)
    guesses = jax.nn.softmax(jax.lax.stop_gradient(model(images)))
    disagreement = cross_entropy(model(jax.vmap(jax.vmap(distorted))(keys, images)), guesses.argmax(-1))
    return supervised(model, batch["labelled"], ctx) + jnp.where(guesses.max(-1) >= THRESHOLD, disagreement, 0).mean(1)


if __name__ == "__main__":
    jaxpar.init(cpu_devices=2)
    seed, digits = int(sys.argv[1]) if sys.argv[1:] else 0, load_digits()
    images = (digits.images / 16).astype(np.float32)
    images, test_images, labels, test_labels = train_test_split(images, digits.target, test_size=500, random_state=0)
    few, _, their_labels, _ = train_test_split(images, labels, train_size=LABELLED, stratify=labels, random_state=seed)

    labelled = {"image": few, "label": their_labels}
    both = jaxpar.data.zip({"labelled": labelled, "unlabelled": images}, counts={"unlabelled": UNLABELLED_PER_ROW})

    def accuracy(loss: Callable[..., jax.Array], data: object) -> float:
        optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, STEPS))
        trainer = jaxpar.Trainer(Net(nnx.Rngs(seed)), optimizer, loss, batch_size=LABELLED, seed=seed, quiet=True)
        trainer.fit(data, steps=STEPS)
        guesses = trainer.predict(test_images, lambda model, images: model(images).argmax(-1))
        return float(np.mean(guesses == test_labels))

    print({"labelled alone": accuracy(supervised, labelled), "fixmatch": accuracy(fixmatch, both)})
