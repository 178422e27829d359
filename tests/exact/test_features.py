"""Each feature of a step keeps its bits under `exact=`, and stays the same training as without it."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx

import jaxpar
from tests import toy
from tests.exact.bits import differing, trainer_on

DATA = toy.make_data(47)


def contrastive(model, batch, ctx):
    """Gathers, sums and means, with gradients through all of them."""
    logits = model(batch["x"])
    centred = logits - ctx.mean(logits)
    scores = jnp.where(ctx.gather(ctx.valid), centred @ ctx.gather(centred).T, -1e9)
    terms = {
        "match": optax.softmax_cross_entropy_with_integer_labels(scores, ctx.index),
        "spread": jaxpar.Penalty(1e-3 * jnp.square(ctx.sum(jnp.tanh(logits))).sum()),
    }
    return terms, {"first": batch["label"] == ctx.sum(batch["label"]) % 3}


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.norm = nnx.Linear(6, 6, rngs=rngs), nnx.BatchNorm(6, use_fast_variance=False, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(nnx.gelu(self.norm(self.linear(x))))


class Scanned(nnx.Module):
    """Batch norms inside a remat inside a scan."""

    def __init__(self):
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))

    def __call__(self, x):
        run = nnx.remat(lambda x, block: block(x))
        x = x.astype(self.blocks.linear.dtype or x.dtype)
        return nnx.scan(run, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)[:, :3]


class Convolutional(linen.Module):
    """A plain convolution, a depthwise one, a transposed one and one along a single axis."""

    @linen.compact
    def __call__(self, x):
        x = linen.Conv(4, (3, 3))(x[:, :, None, None] * x[:, None, :, None])
        x = linen.BatchNorm(use_running_average=False)(x)
        x = linen.Conv(4, (3, 3), feature_group_count=4)(linen.max_pool(jnp.tanh(x), (2, 2), (2, 2)))
        x = linen.ConvTranspose(2, (2, 2), strides=2)(x)
        return linen.Conv(3, (3,), strides=2)(x.reshape(len(x), -1, 2)).mean(1)


def convolutional():
    return Convolutional().bind(Convolutional().init(jax.random.key(0), DATA["x"][:2]))


def normalise_head(model):
    model.head.kernel[...] /= jnp.linalg.norm(model.head.kernel[...], axis=0)


def distilled(model, batch, ctx):
    return jnp.square(model(batch["x"]) - ctx.ema(batch["x"]) - 1).mean(-1)


def in_a_branch(model, batch, ctx):
    logits = model(batch["x"])
    logits = jax.lax.cond(ctx.step % 2 == 0, lambda: logits - ctx.mean(logits).astype(logits.dtype), lambda: logits)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])


PHASES = {
    "optimizer": {"body": optax.sgd(0.1), "head": optax.sgd(0.05)},
    "loss": {"body": distilled, "head": toy.loss},
    "trainable": {"body": "hidden/*", "head": ["head/*", "norm/*"]},
    "ema": jaxpar.Ema(0.5),
    "after_step": normalise_head,
}
CASES = {
    # It is wide enough for its gradients to be added lane after lane.
    "gather, sum and mean": lambda: {"loss": contrastive, "model": toy.Net(width=4099), "lanes": 7},
    "scan, remat and accumulate": lambda: {"model": Scanned(), "accumulate": 3, "batch_size": 20},
    "phases and after_step": lambda: PHASES,
    "convolutions, a branch and few rows": lambda: {
        "model": convolutional(),
        "loss": in_a_branch,
        "batch_size": 5,
    },
}


def trained(devices, strategy="sharded", steps=6, **options):
    trainer = trainer_on(devices, strategy, **options)
    return trainer.fit(DATA, steps=steps), trainer.state


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_has_the_same_bits_everywhere_and_is_the_usual_training(name):
    """Plain SGD, since Adam would hide a wrong factor."""
    options = {"optimizer": optax.sgd(0.01), "precision": "float64"} | CASES[name]()
    exact = trained(1, **options)
    assert differing(exact, trained(3, "fsdp", **options)) == []
    usual = trained(1, **options | {"lanes": None})
    with jax.enable_x64(True):
        toy.assert_close(jax.device_get(exact), jax.device_get(usual), atol=1e-9)


@pytest.mark.slow
def test_an_optimizer_that_takes_norms_and_branches_has_the_same_bits_on_slices_in_bfloat16():
    def results(devices, **options):
        model, optimizer = toy.Net(width=64), optax.MultiSteps(optax.lamb(1e-2), 2)
        return trained(devices, "fsdp", model=model, optimizer=optimizer, precision="bfloat16", **options)

    assert differing(results(1), results(4, fsdp_group=2)) == []
