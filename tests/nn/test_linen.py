import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jaxpar
from tests.toy import assert_close, in_order, make_trainer

RNG = np.random.default_rng(0)
DATA = {"x": RNG.normal(size=(37, 4, 4, 2)).astype(np.float32), "label": RNG.integers(3, size=37, dtype=np.int32)}


class Cnn(nn.Module):
    dropout: float = 0.3

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Conv(4, (3, 3))(x))
        x = nn.Dropout(self.dropout, deterministic=not train)(nn.tanh(x))
        return nn.Dense(3, name="head")(x.reshape(len(x), -1))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadAttention(2, dropout_rate=0.3, broadcast_dropout=False)(x)
        return nn.Dropout(0.2)(nn.BatchNorm()(x)), None


class Scanned(nn.Module):
    """Gives no layer a mode, so the trainer does."""

    @nn.compact
    def __call__(self, x, train):
        x = x.reshape(len(x), 8, 4)
        axes, streams = {"params": 0, "batch_stats": 0}, {"params": True, "dropout": True}
        x, _ = nn.scan(nn.remat(Block), variable_axes=axes, split_rngs=streams, length=2)()(x, None)
        return nn.Dense(3)(x.mean(1))


def bound(module):
    return module.bind(jax.jit(module.init, static_argnums=2)(jax.random.key(0), DATA["x"][:2], False))


def loss(model, batch, ctx):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"], ctx.training), batch["label"])


def trained(model, epochs=2, **options):
    trainer = make_trainer(model, loss=loss, **options)
    trainer.fit(DATA, epochs=epochs, shuffle=False)
    return trainer


@pytest.mark.parametrize("strategy", ["sharded", "pmap", "fsdp"])
def test_a_cnn_with_batch_norm_and_dropout_agrees_on_one_and_four_devices(strategy):
    one, four = trained(bound(Cnn())), trained(bound(Cnn()), devices=4, strategy=strategy)
    assert_close(four.model.variables, one.model.variables)
    assert np.abs(one.model.variables["batch_stats"]["BatchNorm_0"]["mean"]).min() > 0
    assert abs(one.evaluate(DATA)["loss"] - trained(bound(Cnn(dropout=0))).evaluate(DATA)["loss"]) > 1e-3


def test_without_dropout_it_equals_a_plain_linen_loop():
    module, variables = bound(Cnn(dropout=0)).unbind()

    @jax.jit
    def step(variables, batch):
        def mean_loss(params):
            logits, stats = module.apply({**variables, "params": params}, batch["x"], True, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean(), stats

        gradients, stats = jax.grad(mean_loss, has_aux=True)(variables["params"])
        return {"params": jax.tree.map(lambda w, g: w - 0.1 * g, variables["params"], gradients), **stats}

    trainer = trained(module.bind(variables), devices=4, strategy="pmap")
    for rows in in_order(37, 16, epochs=2):
        variables = step(variables, {name: column[rows] for name, column in DATA.items()})

    assert_close(trainer.model.variables, variables)
    expected = module.apply(variables, DATA["x"], False)
    assert_close(trainer.model(DATA["x"], False), expected)
    # Prediction is in eval mode, whatever the function asks for.
    assert_close(trainer.predict(DATA, lambda model, batch: model(batch["x"], True)), expected)


def test_it_resumes_exactly_and_loads_without_a_trainer(tmp_path):
    model = bound(Cnn())
    make_trainer(model, loss=loss, devices=4, out=tmp_path).fit(DATA, steps=4, shuffle=False)
    resumed, expected = trained(model, devices=4, out=tmp_path), trained(model, devices=4).model.variables

    assert_close(resumed.model.variables, expected, atol=0)
    assert_close(jaxpar.load_weights(model, tmp_path).variables, expected, atol=0)
    assert_close(model.variables, bound(Cnn()).variables, atol=0)


@pytest.mark.slow
def test_attention_dropout_inside_scan_and_remat_agrees_too():
    with nn.intercept_methods(_in_eval_mode):
        model = bound(Scanned())
    one, four = trained(model, epochs=1), trained(model, epochs=1, devices=4, strategy="pmap")
    assert_close(four.model.variables, one.model.variables)
    assert all(np.abs(np.asarray(x)).min() > 0 for x in jax.tree.leaves(one.model.variables["batch_stats"]))


def _in_eval_mode(call, args, kwargs, context):
    """`init` runs outside the trainer, and needs a mode."""
    for layer, flag in ((nn.BatchNorm, "use_running_average"), (nn.Dropout | nn.MultiHeadAttention, "deterministic")):
        if isinstance(context.module, layer) and context.method_name == "__call__":
            kwargs = {**kwargs, flag: True}
    return call(*args, **kwargs)


def test_precision_and_trainable_reach_linen_layers():
    model, seen = bound(Cnn()), []

    def noting(model, batch, ctx):
        seen.append(model(batch["x"], True).dtype)
        return loss(model, batch, ctx)

    trainer = make_trainer(model, loss=noting, precision="bfloat16", trainable="head")
    trainer.fit(DATA, steps=1)
    before, after = model.variables["params"], trainer.model.variables["params"]

    assert set(seen) == {jnp.dtype("bfloat16")} and after["head"]["kernel"].dtype == np.float32
    assert_close(after["Conv_0"], before["Conv_0"], atol=0)
    assert not np.allclose(after["head"]["kernel"], before["head"]["kernel"])


def test_other_ways_to_pass_a_linen_model_name_the_right_one():
    module, variables = bound(Cnn()).unbind()
    for model in (module, variables, (module, variables)):
        with pytest.raises(jaxpar.InputError, match=r"module\.bind\(variables\)"):
            make_trainer(model)


def test_a_plain_pytree_with_dropout_agrees_and_resumes(tmp_path):
    params = [(0.3 * RNG.normal(size=shape).astype(np.float32), np.zeros(shape[1])) for shape in ((32, 8), (8, 3))]

    def plain_loss(params, batch, ctx):
        (w1, b1), (w2, b2) = params
        hidden = jnp.tanh(batch["x"].reshape(-1, 32) @ w1 + b1)
        hidden = jaxpar.nn.Dropout(0.3)(hidden, deterministic=not ctx.training)
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ w2 + b2, batch["label"])

    one = make_trainer(params, loss=plain_loss)
    one.fit(DATA, epochs=2)
    for steps in (4, 6):
        four = make_trainer(params, loss=plain_loss, devices=4, strategy="pmap", out=tmp_path)
        four.fit(DATA, steps=steps)
    assert_close(four.model, one.model)


def test_apply_inside_the_loss_is_refused_and_sown_values_are_there():
    def applying(model, batch):
        return model.apply(model.variables, batch["x"], True, mutable=["batch_stats"])[0]

    with pytest.raises(jaxpar.InputError, match=r"call model\(x\) instead"):
        make_trainer(bound(Cnn()), loss=applying).fit(DATA, steps=1)

    class Sowing(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            self.sow("intermediates", "size", x**2)
            return nn.Dense(1)(x)

    def sown(model, batch):
        model(batch["x"], False)
        return model.variables["intermediates"]["size"][0]

    assert make_trainer(bound(Sowing()), loss=sown).evaluate(DATA)["loss"] == pytest.approx(np.mean(DATA["x"] ** 2))


@pytest.mark.parametrize("precision", ["bfloat16", "float64"])
def test_recurrent_cells_follow_the_precision(precision):
    sequences = DATA["x"].reshape(37, 8, 4)
    module = nn.Sequential([nn.RNN(nn.LSTMCell(2)), nn.RNN(nn.SimpleCell(2))])
    cells = nnx.LSTMCell(4, 2, rngs=nnx.Rngs(0)), nnx.SimpleCell(2, 2, rngs=nnx.Rngs(0))
    for model in (module.bind(module.init(jax.random.key(0), sequences)), nnx.Sequential(*map(nnx.RNN, cells))):
        found = make_trainer(model, precision=precision).predict(sequences, lambda model, x: model(x))
        assert_close(found, model(sequences), atol=0.05 if precision == "bfloat16" else 1e-5)
