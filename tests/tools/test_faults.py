"""Planted faults. Each must be caught by the right comparison, at the right place, with the right cause."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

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


class Largest(nnx.Module):
    """It breaks its word to `per_device`, which no trace can tell."""

    def __call__(self, x):
        return jaxpar.parallel.per_device(lambda x: x - x.max(0))(x)


def test_rows_that_meet_inside_per_device():
    found = faults(With(Largest()))
    assert "output of the layer 'odd' (Largest)" in found[DEVICES] and "per_device" in found[DEVICES]


@pytest.mark.slow
def test_a_custom_gradient_that_combines_rows():
    @jax.custom_vjp
    def centred_backwards(x):
        return x

    centred_backwards.defvjp(lambda x: (x, None), lambda _, gradient: (gradient - gradient.mean(0),))
    assert all("the gradient of" in text for text in faults(With(centred_backwards)).values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "odd",
    [
        lambda x: x / x.std(),
        pytest.param(lambda x: x * jax.random.normal(jax.random.key(0), x.shape), marks=pytest.mark.slow),
    ],
)
def test_code_that_crosses_rows_is_no_fault(odd):
    assert jaxpar.check(With(odd), lambda *args: toy.loss(*args)[0].mean(), DATA, batch_size=12, devices=4).ok


def test_a_draw_from_numpy_while_tracing():
    (text,) = faults(With(lambda x: x * np.random.uniform(1, 2))).values()
    assert "np.random.uniform(1, 2)" in text and "ctx.keys" in text


@pytest.mark.slow
@pytest.mark.parametrize("draw", [np.random.random, random.random, np.random.default_rng(0).random])
def test_a_transform_that_uses_a_global_generator(draw):
    found = faults(data=jaxpar.data.map(DATA, lambda example, rng: {**example, "x": example["x"] + draw()}))
    assert set(found) == {LOADS} and "field 'x'" in found[LOADS] and "global generator" in found[LOADS]


def test_a_transform_that_changes_its_source():
    def doubled(example, rng):
        example["x"] *= 2
        return example

    assert "in place" in faults(data=jaxpar.data.map(toy.as_list(toy.make_data(40)), doubled))[LOADS]


@pytest.mark.slow
def test_a_mask_that_lets_the_padding_through():
    def loss(model, batch, ctx):
        own = model(batch["x"])
        others, labels, real = ctx.gather((own, batch["label"], ctx.valid))
        distances = jnp.square(own[:, None] - others).sum(-1)
        return {"triplet": jnp.where(real | (labels != batch["label"][:, None]), jnp.exp(-distances), 0).sum(1)}

    found = faults(loss=loss)
    assert set(found) == {FILLINGS} and "loss term 'triplet'" in found[FILLINGS] and "ctx.valid" in found[FILLINGS]


def test_a_batch_size_written_into_the_model():
    (text,) = faults(With(lambda x: x.reshape(12, 8))).values()
    assert "x.reshape(12, 8)" in text and "Take sizes from the arrays" in text


def test_a_loss_that_is_not_finite():
    (text,) = faults(loss=lambda model, batch: jnp.log(-toy.loss(model, batch)[0])).values()
    assert "NaN or an infinity in the loss term 'loss'" in text


@pytest.mark.parametrize("options", [{"devices": 1}, {"devices": 1000}, {"strategy": "ddp"}, {"batch_size": 0}])
def test_bad_arguments_are_errors_not_findings(options):
    with pytest.raises(jaxpar.InputError, match=str(*options.values())):
        jaxpar.check(toy.Net(), toy.loss, DATA, **{"batch_size": 8, "optimizer": optax.sgd(1), **options})
