"""A GAN that learns a ring of points: two networks, trained in two phases of one step.

python examples/gan.py
"""

import jax
import numpy as np
import optax
from flax import nnx

import jaxpar

NOISE = 4


def mlp(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Sequential:
    first, second = nnx.Linear(inputs, 64, rngs=rngs), nnx.Linear(64, 64, rngs=rngs)
    return nnx.Sequential(first, nnx.leaky_relu, second, nnx.leaky_relu, nnx.Linear(64, outputs, rngs=rngs))


class Gan(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.generator, self.discriminator = mlp(NOISE, 2, rngs), mlp(2, 1, rngs)


def sample(model: Gan, points: jax.Array, ctx: jaxpar.Context) -> jax.Array:
    """Each row draws its noise from its own key, so it is the same on any number of devices."""
    return model.generator(jax.vmap(lambda key: jax.random.normal(key, (NOISE,)))(ctx.keys))


def discriminator_loss(model: Gan, points: jax.Array, ctx: jaxpar.Context) -> dict[str, jax.Array]:
    real, fake = model.discriminator(points), model.discriminator(sample(model, points, ctx))
    return {"real": nnx.softplus(-real), "fake": nnx.softplus(fake)}


def generator_loss(model: Gan, points: jax.Array, ctx: jaxpar.Context) -> jax.Array:
    return nnx.softplus(-model.discriminator(sample(model, points, ctx)))


if __name__ == "__main__":
    jaxpar.init(cpu_devices=2)
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 20_000)
    ring = 2 * np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
    trainer = jaxpar.Trainer(
        Gan(nnx.Rngs(0)),
        {"d": optax.adam(2e-3, b1=0.5), "g": optax.adam(1e-3, b1=0.5)},
        {"d": discriminator_loss, "g": generator_loss},
        trainable={"d": "discriminator", "g": "generator"},
        batch_size=100,
        ema=jaxpar.Ema(0.99),
    )
    trainer.fit(ring, epochs=10, log_every=1000)
    radii = np.linalg.norm(trainer.predict(ring[:1000], sample, ema=True), axis=1)
    print({"radius": float(radii.mean()), "spread": float(radii.std())})
