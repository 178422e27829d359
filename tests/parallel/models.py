"""Small models in each of the ways that people stack layers, and what to read from their compiled steps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import jaxpar
from benchmarks.large_models import MlpBlock, Stack
from jaxpar.backend._compiled import collectives_in, memory_of


def scanned(width=16, depth=3, remat=False):
    return Stack(lambda rngs: MlpBlock(width, 4 * width, rngs), depth, nnx.Rngs(0), remat=remat)


def listed(width=16, depth=3):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(*(MlpBlock(width, 4 * width, rngs) for _ in range(depth)))


class _LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return x + linen.Dense(x.shape[-1])(linen.gelu(linen.Dense(4 * x.shape[-1])(x))), None


class LinenScan(linen.Module):
    """Its layers are stacked along the second axis, as MaxText's are."""

    depth: int

    @linen.compact
    def __call__(self, x):
        scan = linen.scan(_LinenBlock, variable_axes={"params": 1}, split_rngs={"params": True}, length=self.depth)
        return scan(name="blocks")(x, None)[0]


def linen_scanned(width=16, depth=3):
    module = LinenScan(depth)
    return module.bind(module.init(jax.random.key(0), jnp.zeros((1, width))))


def plain(width=16, depth=3):
    up, down = jax.random.normal(jax.random.key(0), (2, depth, 4 * width, width)) / width
    return {"up": up, "down": down}


def run(model, x):
    if not isinstance(model, dict):
        return model(x)

    def block(x, weights):
        return x + jnp.tanh(x @ weights["up"].T) @ weights["down"], None

    return jax.lax.scan(block, x.astype(model["up"].dtype), model)[0]


def loss(model, batch):
    return jnp.square(run(model, batch["x"]) - batch["y"]).mean(-1)


def rows(count=21, width=16):
    x, y = np.random.default_rng(0).normal(size=(2, count, width)).astype(np.float32)
    return {"x": x, "y": y}


def trainer_for(model, optimizer=None, loss=loss, **options):
    return jaxpar.Trainer(model, optimizer or optax.sgd(0.05), loss, **{"batch_size": 16, "quiet": True} | options)


def weights_of(trainer):
    return {name: np.asarray(weight) for name, weight in trainer.state.weights.items()}


def assert_same_weights(one, other, atol=1e-5):
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_allclose(one[name].astype(float), other[name].astype(float), atol=atol, rtol=0, err_msg=name)


def compiled_step(trainer, data):
    """The bytes on each device, and the collectives."""
    compiled = trainer.train_step.lower(trainer.state, next(trainer.batches(data))).compile()
    return memory_of(compiled), collectives_in(compiled.as_text(), len(trainer.state.step.devices()))
