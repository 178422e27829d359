"""Split weights give one device's result, and no device ever holds the whole model."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from tests.parallel import models
from tests.parallel.models import assert_same_weights, compiled_step, rows, trainer_for, weights_of

slow = pytest.mark.slow


def trained(model, **options):
    trainer = trainer_for(model, **options)
    trainer.fit(rows(), epochs=1)
    return trainer


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (models.scanned, {"accumulate": 2, "fsdp_group": 4}),
        pytest.param(models.scanned, {"remat": "blocks"}, marks=slow),
        pytest.param(models.listed, {"remat": "layers/*", "trainable": "layers/1"}, marks=slow),
        pytest.param(models.linen_scanned, {"remat": "blocks"}, marks=slow),
        (models.plain, {}),
    ],
)
def test_eight_devices_agree_with_one(build, options):
    one, split = (
        trained(build(), devices=1, trainable=options.get("trainable")),
        trained(build, strategy="fsdp", **options),
    )

    assert_same_weights(weights_of(one), weights_of(split))
    assert one.evaluate(rows()) == pytest.approx(split.evaluate(rows()), rel=1e-5)
    largest = max(split.state.weights.values(), key=np.size)
    assert largest.addressable_data(0).size * options.get("fsdp_group", 8) == largest.size


class Unusual(nnx.Module):
    """Weights that are tied, looped over, indexed, branched on, convolved with, joined and differentiated by."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.words = nnx.Embed(24, 16, rngs=rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(16, 16, rngs=rngs))
        self.conv = nnx.Conv(16, 16, 3, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.stack = nnx.Param(rngs.normal((8, 16, 16)) / 8)
        self.only_first_divides = nnx.Param(rngs.normal((8, 5, 7)))

    def __call__(self, x):
        stack, table = self.stack[...], self.words.embedding[...]
        y = self.attention(self.conv(self.rnn(self.words((x[:, :3] > 0) + 5 * jnp.arange(3))))).mean(1)
        y = jax.lax.fori_loop(0, 2, lambda i, y: jnp.tanh(y @ stack[i]), y)
        y = jax.lax.cond(stack.sum() > 0, lambda: y @ stack[2], lambda: y @ stack[3].T)
        y += (x @ jnp.concatenate([stack[4], stack[5] + stack[6] @ stack[7]], 1))[:, ::2]
        y += jax.grad(lambda x: jnp.tanh(x @ stack.reshape(128, 16)[:16]).sum())(x)
        y = jax.lax.scan(lambda y, each: (y * (1 + each.mean() / 8), None), y, self.only_first_divides[...])[0]
        return self.words.attend(y)[:, :16] + jnp.square(table).mean()


@slow
def test_any_use_of_a_weight_agrees_with_one_device():
    def with_teacher(model, batch, ctx):
        return models.loss(model, batch) + jnp.square(
            model.conv(batch["x"][:, None]) - ctx.ema.conv(batch["y"][:, None])
        ).mean((1, 2))

    options = {"loss": with_teacher, "ema": jaxpar.Ema(0.5)}
    one, split = trained(Unusual(), devices=1, **options), trained(lambda: Unusual(), strategy="fsdp", **options)

    assert_same_weights(weights_of(one), weights_of(split))


@slow
@pytest.mark.parametrize(
    ("build", "accumulate"),
    [(models.scanned, 1), (models.scanned, 2), (models.linen_scanned, 1), (models.plain, 1), (models.listed, 1)],
)
def test_32_blocks_under_adam_take_less_than_one_copy_of_their_weights(build, accumulate):
    trainer = trainer_for(build(128, 32), optax.adam(1e-3), strategy="fsdp", accumulate=accumulate)
    memory, collectives = compiled_step(trainer, rows(width=128))

    copies = memory / sum(weight.nbytes for weight in trainer.state.params.values())
    assert copies < (1.1 if build is models.listed or accumulate > 1 else 0.9)
    gathered = {shape[-2:] for each in collectives if each.kind == "all-gather" for _, shape in each.arrays}
    assert gathered <= {(128, 512), (512, 128)} and {each.kind for each in collectives} <= {"all-gather", "all-reduce"}


@slow
def test_a_frozen_base_takes_less_split_than_replicated():
    model = nnx.Sequential(nnx.Linear(128, 128, rngs=nnx.Rngs(0)), models.scanned(128, 32))
    split, whole = (
        compiled_step(trainer_for(model, optax.adam(1e-3), strategy=strategy, trainable="layers/0"), rows(width=128))[0]
        for strategy in ("fsdp", "sharded")
    )

    assert split < 0.4 * whole


def test_weights_stay_split_inside_a_branch():
    def loss(model, batch):
        x = jax.lax.cond(model["gate"] > 0, lambda x: models.run(model["stack"], x), lambda x: x, batch["x"])
        return jnp.square(x).mean(-1)

    model = {"gate": jnp.ones(()), "stack": models.plain(32, 8)}
    _, collectives = compiled_step(trainer_for(model, loss=loss, strategy="fsdp"), rows(width=32))
    gathered = {math.prod(shape) for each in collectives if each.kind == "all-gather" for _, shape in each.arrays}
    assert gathered == {32 * 128}


def test_small_arrays_stay_whole_and_a_scans_axis_is_not_split():
    model = {"stack": np.ones((64, 16, 16), "f"), "kernel": np.ones((8, 512), "f"), "bias": np.ones(512, "f")}
    state = trainer_for(model, optax.adam(1), strategy="fsdp").state

    for arrays in (state.params, state.opt_state[0].mu):
        held = {name: array.addressable_data(0).shape for name, array in arrays.items()}
        assert held == {"stack": (64, 2, 16), "kernel": (8, 64), "bias": (512,)}


def test_weights_that_cannot_be_split_are_named(capsys):
    trainer_for({"table": np.ones((1028, 257), "f")}, strategy="fsdp")

    assert "all of table (1028, 257)" in (said := capsys.readouterr().err) and "fsdp_group=4" in said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "fsdp", "fsdp_group": 3}, "groups of 3"),
        ({"strategy": "fsdp", "fsdp_group": 0}, "at least 1"),
        ({"strategy": "sharded", "fsdp_group": 2}, 'is for strategy="fsdp"'),
    ],
)
def test_a_bad_group_is_refused(options, message):
    with pytest.raises(jaxpar.InputError, match=message):
        trainer_for(models.plain(), **options)


def test_a_step_with_compiler_options_can_run_inside_the_users_own_jit():
    trainer = trainer_for(
        {"w": np.ones((16, 16), "f")}, loss=lambda w, batch: (batch["x"] @ w["w"]).sum(1), strategy="fsdp"
    )
    state, _ = jax.jit(trainer.train_step)(trainer.state, next(trainer.batches(rows(), shuffle=False)))

    np.testing.assert_allclose(state.params["w"][:, 0], 1 - 0.05 * rows()["x"][:16].mean(0), atol=1e-6)


def test_gathering_a_layers_input_leaves_the_layer_split_by_row():
    def with_mixup(model, batch, ctx):
        x = jnp.tanh(batch["x"])
        return ((x + ctx.gather(x)[15 - ctx.index]) @ model["w"]).sum(1) ** 2

    _, collectives = compiled_step(trainer_for({"w": np.ones((16, 5), "f")}, loss=with_mixup), rows())
    assert any(
        math.prod(shape) == 16 * 5 for each in collectives if each.kind == "all-reduce" for _, shape in each.arrays
    )
