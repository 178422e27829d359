"""Equinox models, against Equinox's own way of training them."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import jaxpar
from tests.toy import assert_close, in_order, make_trainer

RNG = np.random.default_rng(0)
DATA = {"image": RNG.normal(1, size=(19, 2, 4, 4)).astype(np.float32), "label": RNG.integers(0, 3, 19)}


class Cnn(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, rate, mode="batch"):
        self.conv = eqx.nn.Conv2d(2, 3, 3, key=jax.random.key(0))
        self.norm, self.dropout = eqx.nn.BatchNorm(3, "rows", momentum=0.8, mode=mode), eqx.nn.Dropout(rate)
        self.head = eqx.nn.Linear(12, 3, key=jax.random.key(1))

    def __call__(self, image, state, key):
        x, state = self.norm(self.conv(image), state)
        return self.head(self.dropout(jax.nn.tanh(x).ravel(), key=key)), state


def errors(model, state, batch, keys):
    logits, state = jax.vmap(model, (0, None, 0), (0, None), axis_name="rows")(batch["image"], state, keys)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]), state


def loss(both, batch, ctx):
    return errors(*both, batch, ctx.keys)


def arrays(tree):
    return jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))


def make(rate, mode="batch", optimizer=None, **options):
    return make_trainer(eqx.nn.make_with_state(Cnn)(rate, mode), optimizer, loss, batch_size=14, **options)


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_a_cnn_agrees_with_a_plain_equinox_loop(mode, said):
    @eqx.filter_jit
    def step(model, state, batch):
        def mean(model):
            each, new_state = errors(model, state, batch, None)
            return each.mean(), new_state

        gradients, state = eqx.filter_grad(mean, has_aux=True)(model)
        return eqx.apply_updates(model, jax.tree.map(lambda gradient: -0.1 * gradient, gradients)), state

    model, state = eqx.nn.make_with_state(Cnn)(0.0, mode)
    for rows in in_order(19, 14, epochs=2):
        model, state = step(model, state, {name: column[rows] for name, column in DATA.items()})
    trainer = make(0.0, mode, devices=4, strategy="pmap")
    trainer.fit(DATA, epochs=2, shuffle=False)

    assert_close(arrays(trainer.model), arrays((model, state)))
    expected = errors(eqx.nn.inference_mode(model), state, DATA, None)[0].mean()
    assert trainer.evaluate(DATA)["loss"] == pytest.approx(float(expected), abs=1e-5) and not said


@pytest.mark.parametrize("strategy", ["sharded", pytest.param("pmap", marks=pytest.mark.slow), "fsdp"])
def test_with_dropout_it_has_one_result_and_resumes(strategy, tmp_path):
    one = make(0.3)
    one.fit(DATA, epochs=2)
    make(0.3, out=tmp_path).fit(DATA, steps=1)
    many = make(0.3, out=tmp_path, devices=4, strategy=strategy)
    assert many.step == 1
    many.fit(DATA, epochs=2)

    assert_close(arrays(many.model), arrays(one.model))
    assert_close(arrays(jaxpar.load_weights(eqx.nn.make_with_state(Cnn)(0.3), tmp_path)), arrays(one.model))
    assert many.evaluate(DATA) == pytest.approx(make(0.0, out=tmp_path).evaluate(DATA))


def test_only_arrays_learn():
    trainer = make(0.3, optimizer=optax.adamw(0.1, weight_decay=1.0), precision="bfloat16")
    data = {**DATA, "image": DATA["image"].astype(jax.numpy.bfloat16)}
    assert trainer.fit(data, epochs=2)[-1]["skipped"] == 0
    assert trainer.model[0].dropout.p == 0.3 and not any("dropout" in name for name in trainer.state.weights)


def test_a_state_that_is_not_returned_is_refused():
    trainer = make_trainer(eqx.nn.make_with_state(Cnn)(0.0), loss=lambda *arguments, ctx: loss(*arguments, ctx)[0])
    with pytest.raises(jaxpar.InputError, match=r"test_equinox.py:\d+ .* Return an Equinox State"):
        trainer.fit(DATA, steps=1)


def test_another_stateful_layer_under_pmap(said):
    def spectral(both, x):
        return jax.vmap(both[0], (0, None), (0, None))(x, both[1])

    keys = jax.random.split(jax.random.key(0))
    both = eqx.nn.make_with_state(eqx.nn.SpectralNorm)(eqx.nn.Linear(3, 3, key=keys[0]), "weight", key=keys[1])
    trainers = [make_trainer(both, loss=spectral, devices=count, strategy="pmap") for count in (1, 4)]
    for trainer in trainers:
        trainer.fit(DATA["image"][:, 0, 0, :3], epochs=1)
    assert_close(*(arrays(trainer.model) for trainer in trainers))
    assert not said and not np.array_equal(arrays(trainers[0].model[1]), arrays(both[1]))


def test_check_takes_it():
    assert jaxpar.check(eqx.nn.make_with_state(Cnn)(0.3), loss, DATA, batch_size=6, devices=2).ok
