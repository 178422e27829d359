"""Planted faults. Each must be caught by the right comparison, at the right place, with the right cause."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxpar
from tests import toy

DATA = toy.make_data(40)
PADDED, FILLINGS, DEVICES = "a padded batch against an unpadded one", "two fillings", "one device against 4"
LOADS = "two loads"


def faults(model=None, loss=toy.loss, data=DATA):
    """The text under each failed comparison."""
    report = jaxpar.check(toy.Net(dropout=0) if model is None else model, loss, data, batch_size=12, devices=4)
    assert not report.ok and not report
    found = re.findall(r"FAILED  (.*)\n((?: {10}.*\n?)+)", str(report))
    return {next((key for key in (FILLINGS, LOADS) if key in title), title): text for title, text in found}


class With(toy.Net):
    def __init__(self, odd, dropout=0):
        super().__init__(dropout)
        self.odd = odd

    def __call__(self, x):
        return self.head(self.odd(self.dropout(nnx.tanh(self.norm(self.hidden(x))))))


class Centre(nnx.Module):
    def __call__(self, x):
        return x - x.mean(0)


class Noise(nnx.Module):
    def __init__(self):
        self.rngs = nnx.Rngs(1)

    def __call__(self, x):
        return x + 0.1 * jax.random.normal(self.rngs(), x.shape)


class RunningMean(nnx.Module):
    def __init__(self):
        self.mean = nnx.BatchStat(jnp.zeros(8))

    def __call__(self, x):
        self.mean[...] = 0.9 * self.mean[...] + 0.1 * x.mean(0)
        return x


def test_a_mean_over_the_batch_axis_in_a_layer():
    found = faults(With(Centre()))
    assert set(found) == {PADDED, FILLINGS, DEVICES}
    assert all(
        "output of the layer 'odd' (Centre)" in text and "mean over the batch axis" in text for text in found.values()
    )


@pytest.mark.slow
def test_a_mean_between_two_layers():
    found = faults(With(lambda x: x / x.std()))
    assert "input of the layer 'head' (Linear), computed in the model (With)" in found[FILLINGS]


@pytest.mark.slow
def test_a_draw_that_ignores_the_rows_keys():
    found = faults(With(Noise(), dropout=0.25))
    assert set(found) == {DEVICES}
    assert "output of the layer 'odd' (Noise)" in found[DEVICES] and "draw that ignores ctx.keys" in found[DEVICES]


@pytest.mark.slow
def test_a_draw_from_numpy_while_tracing():
    found = faults(loss=lambda model, batch: toy.loss(model, {**batch, "x": batch["x"] * np.random.uniform(1, 2)}))
    assert "input of the model (Net), computed in the loss function" in found[PADDED] and "np.random" in found[PADDED]


@pytest.mark.parametrize("draw", [np.random.random, random.random, np.random.default_rng(0).random])
def test_a_transform_that_uses_a_global_generator(draw):
    found = faults(data=jaxpar.data.map(DATA, lambda example, rng: {**example, "x": example["x"] + draw()}))
    assert set(found) == {LOADS} and "field 'x'" in found[LOADS] and "global generator" in found[LOADS]


def test_a_transform_that_changes_its_source():
    def doubled(example, rng):
        example["x"] *= 2
        return example

    assert "in place" in faults(data=jaxpar.data.map(toy.as_list(toy.make_data(40)), doubled))[LOADS]


def mining(pool):
    def loss(model, batch, ctx):
        own = model(batch["x"])
        others, labels, real = pool(ctx, own, batch["label"])
        distances = jnp.square(own[:, None] - others).sum(-1)
        nearest = jnp.where(real & (labels != batch["label"][:, None]), distances, 100).min(1)
        return {"class": toy.loss(model, batch)[0], "triplet": jnp.exp(-nearest)}

    return loss


@pytest.mark.slow
def test_mining_within_one_shard():
    found = faults(loss=mining(lambda ctx, own, labels: (own, labels, ctx.valid)))
    assert set(found) == {DEVICES}
    assert "loss term 'triplet'" in found[DEVICES] and "mining within one shard" in found[DEVICES]
    assert "ctx.keys" not in found[DEVICES]


@pytest.mark.slow
def test_mining_among_the_padding():
    found = faults(loss=mining(lambda ctx, own, labels: (*ctx.gather((own, labels)), True)))
    assert set(found) == {FILLINGS} and "loss term 'triplet'" in found[FILLINGS] and "ctx.valid" in found[FILLINGS]


@pytest.mark.slow
def test_dividing_by_the_local_rows():
    found = faults(loss=lambda model, batch: toy.loss(model, batch)[0] / len(batch["x"]))
    assert "loss term 'loss'" in found[PADDED] and "number of local rows" in found[PADDED]


@pytest.mark.slow
def test_a_statistic_of_the_users_own():
    assert "statistic 'odd/mean'" in faults(With(RunningMean()))[FILLINGS]


@pytest.mark.slow
def test_a_metric_of_the_whole_batch():
    def loss(model, batch):
        per_example = toy.loss(model, batch)[0]
        return per_example, {"worst": jnp.broadcast_to(per_example.max(), per_example.shape)}

    assert "metric 'worst'" in faults(loss=loss)[DEVICES]


def test_a_scalar_loss():
    (text,) = faults(loss=lambda model, batch: toy.loss(model, batch)[0].mean()).values()
    assert "loss term 'loss' is a scalar" in text and "drop the .mean()" in text


def test_a_batch_size_written_into_the_model():
    assert "number of rows from the arrays" in faults(With(lambda x: x.reshape(12, 8)))[PADDED]


def test_a_loss_that_is_not_finite():
    (text,) = faults(loss=lambda model, batch: jnp.log(-toy.loss(model, batch)[0])).values()
    assert "NaN or an infinity in the loss term 'loss'" in text


@pytest.mark.slow
def test_a_linen_layer_that_draws_for_itself():
    class DropPath(linen.Module):
        @linen.compact
        def __call__(self, x):
            return x * jax.random.uniform(self.make_rng("drop_path"), (len(x), 1))

    module = linen.Sequential([linen.Dense(8), DropPath(), linen.Dense(3)])
    text = faults(module.bind(module.init(jax.random.key(0), DATA["x"])))[DEVICES]
    assert "output of the layer 'layers_1' (DropPath)" in text and "ctx.keys" in text


@pytest.mark.parametrize("options", [{"devices": 1}, {"devices": 1000}, {"strategy": "ddp"}, {"batch_size": 0}])
def test_bad_arguments_are_errors_not_findings(options):
    with pytest.raises(jaxpar.InputError, match=str(*options.values())):
        jaxpar.check(toy.Net(), toy.loss, DATA, **{"batch_size": 8, "optimizer": optax.sgd(1), **options})


@pytest.mark.slow
def test_a_rare_draw_shows_in_a_later_step():
    def loss(model, batch, ctx):
        return toy.loss(model, batch)[0] * jax.random.bernoulli(ctx.key, 0.97, ctx.valid.shape)

    assert "draw that ignores ctx.keys" in faults(loss=loss)[DEVICES]
