"""No false alarm, on models and losses of many kinds."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

import jaxpar
from tests import toy
from tests.experiments.shared.commands import python
from tests.nn import test_linen

RNG = np.random.default_rng(0)
DATA = toy.make_data(40) | {
    "image": RNG.normal(size=(40, 4, 4, 2)).astype(np.float32),
    "tokens": RNG.integers(7, size=(40, 12), dtype=np.int32),
}
CASES = {}


def case(make):
    CASES[make.__name__] = make


def classify(field, prepare=lambda x: x):
    return lambda model, batch: cross_entropy(model(prepare(batch[field])), batch["label"])


def flat(x):
    return x.reshape(len(x), -1)


def linear(inputs, outputs=3):
    return nnx.Linear(inputs, outputs, rngs=nnx.Rngs(inputs))


@case
def batch_norm_and_dropout_on_augmented_data(rngs):
    return toy.Net(), toy.loss, {"data": jaxpar.data.map(DATA, toy.jitter)}


@case
def plain_pytree_with_a_penalty(rngs):
    def loss(params, batch):
        return {"fit": (batch["x"] @ params["w"] - 1) ** 2, "l2": jaxpar.Penalty(params["w"] @ params["w"])}

    return {"w": np.arange(6.0)}, loss, {}


@case
def cnn_with_pooling(rngs):
    layers = nnx.Conv(2, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.relu
    return nnx.Sequential(*layers, lambda x: flat(nnx.max_pool(x, (2, 2), (2, 2))), linear(16)), classify("image"), {}


@case
def group_and_layer_norm(rngs):
    return (
        nnx.Sequential(nnx.GroupNorm(2, 1, rngs=rngs), flat, nnx.LayerNorm(32, rngs=rngs), linear(32)),
        classify("image"),
        {},
    )


@case
def language_model_with_attention_dropout(rngs):
    attention = nnx.MultiHeadAttention(2, 8, dropout_rate=0.2, broadcast_dropout=False, decode=False, rngs=rngs)

    def loss(model, batch):
        tokens = batch["tokens"]
        return jaxpar.Mean(cross_entropy(model(tokens), jnp.roll(tokens, 1, 1)), tokens > 0)

    return nnx.Sequential(nnx.Embed(7, 8, rngs=rngs), attention, linear(8, 7)), loss, {}


@case
def position_embeddings_as_long_as_the_batch(rngs):
    def loss(model, batch):
        x = model["words"](batch["tokens"]) * model["places"](jnp.arange(12))
        return cross_entropy(x.mean(1), batch["label"])

    return nnx.Dict(words=nnx.Embed(7, 3, rngs=rngs), places=nnx.Embed(12, 3, rngs=rngs)), loss, {}


@case
def lstm(rngs):
    def loss(model, batch):
        zeros = jnp.zeros((len(batch["x"]), 3))
        outputs = model(batch["image"].reshape(-1, 8, 4), initial_carry=(zeros, zeros))
        return cross_entropy(outputs[:, -1], batch["label"])

    return nnx.RNN(nnx.LSTMCell(4, 3, rngs=rngs)), loss, {}


@case
def time_major_layers(rngs):
    model = nnx.Sequential(nnx.Embed(7, 4, rngs=rngs), linear(4), lambda x: x.mean(0))
    return model, classify("tokens", jnp.transpose), {}


@case
def frames_folded_into_the_batch(rngs):
    layers = linear(8), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), lambda x: x.reshape(-1, 4, 3).mean(1)
    return nnx.Sequential(*layers), classify("image", lambda x: x.reshape(-1, 8)), {}


@case
def variational_autoencoder(rngs):
    def loss(model, batch, ctx):
        mean, log_std = jnp.split(model["encoder"](batch["x"]), 2, -1)
        code = mean + jnp.exp(log_std) * jax.vmap(lambda key: jax.random.normal(key, (2,)))(ctx.keys)
        return {"error": (model["decoder"](code) - batch["x"]) ** 2, "kl": mean**2 + jnp.exp(2 * log_std) - 2 * log_std}

    return nnx.Dict(encoder=linear(6, 4), decoder=linear(2, 6)), loss, {}


@case
def mixup_by_a_shared_permutation(rngs):
    def loss(model, batch, ctx):
        others, real = ctx.gather((batch["x"], ctx.valid))
        partner = jax.random.permutation(ctx.key, len(others))[ctx.index]
        mixed = (batch["x"] + others[jnp.where(real[partner], partner, ctx.index)]) / 2
        return toy.loss(model, {**batch, "x": mixed})

    return toy.Net(), loss, {}


@case
def contrastive_with_a_layer_on_gathered_rows(rngs):
    def loss(model, batch, ctx):
        others, real = ctx.gather((flat(batch["image"]), ctx.valid))
        return cross_entropy(jnp.where(real, model["a"](batch["x"]) @ model["b"](others).T, -1e9), ctx.index)

    return nnx.Dict(a=linear(6), b=linear(32)), loss, {}


@case
def segmentation_with_an_ignored_label(rngs):
    def loss(model, batch):
        logits, mask = model(batch["image"]), jnp.abs(batch["image"][..., 0] * 2).astype(int)
        confusion = jaxpar.metrics.confusion_matrix(logits.argmax(-1), mask.clip(0, 3), 3, ignore=3)
        return jaxpar.Mean(cross_entropy(logits, mask.clip(0, 2)), mask < 3), {"confusion": confusion}

    return nnx.ConvTranspose(2, 3, (3, 3), rngs=rngs), loss, {}


@case
def points_with_a_maximum_and_absent_rows(rngs):
    def loss(model, batch):
        with jaxpar.nn.mask_rows(present := batch["image"].reshape(-1, 16, 2)[..., 0] > -1):
            x = model(batch["image"].reshape(-1, 2)).reshape(-1, 16, 3)
        x = jnp.where(present[..., None], x, -jnp.inf)
        return cross_entropy(jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1)[:, 0], batch["label"])

    return nnx.Sequential(linear(2), nnx.BatchNorm(3, rngs=rngs)), loss, {}


@case
def mixture_of_experts(rngs):
    def loss(model, batch):
        weights, chosen = jax.lax.top_k(jax.nn.softmax(model["gate"](batch["x"])), 2)
        outputs = jnp.take_along_axis(model["experts"](batch["x"]).reshape(-1, 4, 3), chosen[..., None], 1)
        return cross_entropy((weights[..., None] * outputs).sum(1), batch["label"])

    return nnx.Dict(gate=linear(6, 4), experts=linear(6, 12)), loss, {}


@case
def gradient_penalty_under_remat(rngs):
    def loss(model, batch):
        slope = jax.vmap(jax.grad(jax.checkpoint(lambda x: jnp.tanh(model(x)).sum())))(batch["x"])
        return jnp.square(slope).sum(-1)

    return linear(6), loss, {}


@case
def layers_in_bfloat16(rngs):
    layers = (nnx.Linear(*sizes, dtype=jnp.bfloat16, rngs=rngs) for sizes in ((6, 64), (64, 3)))
    return nnx.Sequential(*layers), classify("x"), {}


@case
def complex_weights(rngs):
    return {"w": np.exp(1j * np.arange(6))}, lambda params, batch: jnp.abs(batch["x"] @ params["w"]) ** 2, {}


@case
def frozen_part_with_microbatches_and_a_scalar(rngs):
    model = toy.Net()
    jaxpar.nn.pin_eval(model.norm)
    options = {"trainable": "head", "accumulate": 5, "scalars": {"heat": 2}, "strategy": "fsdp"}
    return model, lambda model, batch, ctx: toy.loss(model, batch)[0] * ctx.scalars["heat"], options


@case
def ragged_examples_in_token_budgets(rngs):
    sentences = [row[: 1 + number % 12] + 1 for number, row in enumerate(DATA["tokens"])]
    sampler = jaxpar.data.TokenBudgetSampler([len(row) for row in sentences], max_tokens=48)

    def collate(rows):
        return np.stack([np.pad(row, (0, sampler.padded_length(max(map(len, rows))) - len(row))) for row in rows])

    options = {"data": sentences, "sampler": sampler, "collate": collate, "batch_size": sampler.batch_size}
    return nnx.Embed(8, 8, rngs=rngs), lambda model, ids: jaxpar.Mean(cross_entropy(model(ids), ids), ids > 0), options


@case
def one_example(rngs):
    return toy.Net(), toy.loss, {"data": toy.make_data(1), "batch_size": 1}


@case
def linen_cnn(rngs):
    return test_linen.bound(test_linen.Cnn()), test_linen.loss, {"data": test_linen.DATA}


@case
def ill_conditioned_layers_that_name_float32(rngs):
    def block():
        return [linen.Dense(8, dtype=jnp.float32), linen.BatchNorm(use_running_average=False, dtype=jnp.float32)]

    module = linen.Sequential([*block(), *block(), *block()])
    return module.bind(module.init(jax.random.key(0), DATA["x"])), classify("x", lambda x: x + 100), {}


@case
def linen_applied_to_plain_variables(rngs):
    module = linen.Sequential([linen.Dense(8), linen.Dropout(0.5, deterministic=False), linen.Dense(3)])

    def loss(variables, batch, ctx):
        return cross_entropy(module.apply(variables, batch["x"], rngs={"dropout": ctx.key}), batch["label"])

    return module.init(jax.random.key(0), DATA["x"]), loss, {}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_no_false_alarm(name):
    model, loss, options = CASES[name](nnx.Rngs(0))
    report = jaxpar.check(model, loss, **{"data": DATA, "batch_size": 12, "devices": 4, **options})
    assert report.ok and str(report).count("  ok  ") == 4, report


@pytest.mark.slow
def test_it_reports_collectives_and_memory():
    model, loss = nnx.Linear(6, 100_000, use_bias=False, rngs=nnx.Rngs(0)), classify("x")
    plain, adam = (
        jaxpar.check(model, loss, DATA, batch_size=4, devices=4, optimizer=optimizer)
        for optimizer in (None, optax.adam(1))
    )
    assert set(plain.collectives) == {"all-reduce"} and f"{adam.memory_per_device / 1e6:.2f} MB" in str(adam)
    assert 2 <= (adam.memory_per_device - plain.memory_per_device) / (6 * 100_000 * 4) < 5  # Adam's two moments.


ON_A_LAPTOP = """
import jax, numpy as np, jaxpar
from flax import nnx

class Net(nnx.Module):
    def __init__(self, rngs):
        self.layer, self.dropout = nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    def __call__(self, x):
        return self.dropout(self.layer(jaxpar.parallel.per_device(lambda x: x - x.max(0))(x)))

assert jax.device_count() == 1
print(jaxpar.check(Net(nnx.Rngs(0)), lambda model, x: model(x) ** 2, np.arange(20.0).reshape(10, 2), batch_size=8))
"""


@pytest.mark.slow
def test_with_one_device_it_emulates_four_in_another_process():
    done = python("-c", ON_A_LAPTOP)
    assert "FAILED  one device against 4" in done.stdout and "input of the layer 'layer'" in done.stdout, done.stderr
