"""A VQ-VAE on handwritten digits, whose codes are moving averages of the vectors that chose them.

python examples/codebook.py
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxpar

CODES, WIDTH, PLACES, DECAY = 32, 4, 8, 0.9


class Codebook(nnx.Module):
    """The loss adds up what a step's rows choose, and `settle` moves the codes once, after the step."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.codes = nnx.Variable(0.3 * rngs.normal((CODES, WIDTH)))
        self.mean_counts = nnx.Variable(jnp.ones(CODES))
        self.counts, self.sums = nnx.Variable(jnp.zeros(CODES)), nnx.Variable(jnp.zeros((CODES, WIDTH)))

    def __call__(self, vectors: jax.Array, ctx: jaxpar.Context) -> jax.Array:
        """The code that is nearest to each of the `[rows, places, width]` vectors."""
        vectors = jax.lax.stop_gradient(vectors)
        chosen = jax.nn.one_hot(((vectors[..., None, :] - self.codes[...]) ** 2).sum(-1).argmin(-1), CODES)
        if ctx.training:
            counts, sums = ctx.sum((chosen.sum(1), jnp.einsum("rpc,rpw->rcw", chosen, vectors)))
            self.counts[...] += counts
            self.sums[...] += sums
        return chosen @ self.codes[...]

    def settle(self) -> None:
        old, new = DECAY * self.mean_counts[...] + 1e-6, (1 - DECAY) * self.counts[...]
        self.codes[...] = (old[:, None] * self.codes[...] + (1 - DECAY) * self.sums[...]) / (old + new)[:, None]
        self.mean_counts[...] = old + new
        self.counts[...], self.sums[...] = jnp.zeros(CODES), jnp.zeros((CODES, WIDTH))


class VqVae(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.encoder, self.codebook = nnx.Linear(64, PLACES * WIDTH, rngs=rngs), Codebook(rngs)
        hidden = nnx.Linear(PLACES * WIDTH, 128, rngs=rngs)
        self.decoder = nnx.Sequential(hidden, nnx.relu, nnx.Linear(128, 64, rngs=rngs))


def loss(model: VqVae, images: jax.Array, ctx: jaxpar.Context) -> dict[str, Any]:
    vectors = model.encoder(images).reshape(-1, PLACES, WIDTH)
    codes = model.codebook(vectors, ctx)
    passed_through = vectors + jax.lax.stop_gradient(codes - vectors)
    rebuilt = model.decoder(passed_through.reshape(len(images), -1))
    return {"rebuilding": (rebuilt - images) ** 2, "commitment": 0.25 * (vectors - codes) ** 2}


if __name__ == "__main__":
    jaxpar.init(cpu_devices=2)
    images = (load_digits().data / 16).astype(np.float32)
    trainer = jaxpar.Trainer(
        VqVae(nnx.Rngs(0)), optax.adam(3e-3), loss, batch_size=50, after_step=lambda model: model.codebook.settle()
    )
    trainer.fit(images, epochs=20, log_every=1000)
    print({"error": trainer.evaluate(images)["rebuilding"], "variance": float(images.var(0).mean())})
