"""`strategy="auto"` for real, on emulated devices whose memory is what `memory=` says."""

import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax._src import compiler

import jaxpar
from jaxpar.auto import Choice, Estimate
from jaxpar.backend import CHIPS
from jaxpar.trainer import _room, engine_of
from tests import toy
from tests.parallel import models
from tests.parallel.models import assert_same_weights, compiled_step, rows, trainer_for, weights_of

MOMENTUM = optax.sgd(0.01, 0.9)
AS_IT_IS = {"strategy": "sharded", "fsdp_group": None, "remat": None, "remat_level": None, "accumulate": 1}


def deep(width=32):
    return models.listed(width, 4)


def trainer_with(memory, model=deep, **options):
    return trainer_for(model, MOMENTUM, **{"batch_size": 256, "devices": 4, "memory": memory} | options)


@pytest.fixture
def compilations(monkeypatch):
    """Gets an entry for each train step that is handed to XLA."""
    seen, compile_ = [], compiler.compile_or_get_cached

    def noting(backend, module, *args, **kwargs):
        seen.extend(re.findall("train_step", str(module.operation.attributes["sym_name"])))
        return compile_(backend, module, *args, **kwargs)

    monkeypatch.setattr(compiler, "compile_or_get_cached", noting)
    return seen


def ladder(compilations, data, most, model=deep, **options):
    """Trains with less and less memory. Returns the choices and the weights."""
    memory, settings, weights = 1e9, [], []
    for _ in range(most):
        compilations.clear()
        try:
            (trainer := trainer_with(memory, model, **options)).fit(data, epochs=1)
        except jaxpar.InputError as error:
            assert "doesn't fit" in str(error)
            break
        assert len(compilations) <= (5 if settings else 1)
        size = compiled_step(trainer, data)[0]
        assert size <= memory
        memory = 0.9 * size
        settings.append(trainer.settings)
        weights.append(weights_of(trainer))
    assert settings[0] == AS_IT_IS
    assert len({repr(each) for each in settings}) == len(settings)
    return settings, weights


@pytest.mark.slow
@pytest.mark.promise
def test_less_memory_changes_the_choice_and_not_the_weights(compilations):
    settings, weights = ladder(compilations, rows(600, 32), 4)
    assert len(settings) == 4
    for each in weights[1:]:
        assert_same_weights(weights[0], each)


@pytest.mark.slow
def test_an_exact_run_keeps_its_bits(compilations):
    options = {"exact": jaxpar.Exact(4), "batch_size": 16}
    settings, weights = ladder(compilations, rows(21, 64), 3, lambda: deep(64), **options)
    assert [(each["strategy"], each["remat"], each["accumulate"]) for each in settings[1:]] == [("fsdp", None, 1)] * 2
    for each in weights[1:]:
        assert_same_weights(weights[0], each, atol=0)


def choices_of(trainer, data):
    engine = engine_of(trainer)
    batch = next(trainer.batches(data))
    return Estimate(engine.steps.forward, trainer.state.shapes(), batch, engine.steps.calls).choices()


class Counting(nnx.Module):
    def __init__(self):
        self.head, self.calls = nnx.Linear(6, 3, rngs=nnx.Rngs(0)), nnx.BatchStat(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return self.head(x)


def linear():
    return nnx.Linear(6, 3, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("build", "loss", "is_cut"),
    [
        (linear, toy.loss, True),
        (toy.Net, toy.loss, False),
        (Counting, toy.loss, False),
        (linear, lambda model, batch: toy.loss(model, batch)[0].mean(), False),
        (linear, lambda model, batch, ctx: toy.loss(model, batch)[0] * ctx.mean(batch["x"]).sum(), False),
        (linear, lambda model, batch, ctx: toy.loss(model, batch)[0] * ctx.index, False),
    ],
    ids=["by row", "batch norm", "a variable", "one number", "ctx.mean", "ctx.index"],
)
def test_only_a_loss_that_takes_each_row_alone_is_given_microbatches(build, loss, is_cut):
    choices = choices_of(toy.make_trainer(build(), loss=loss), toy.make_data())
    assert {choice.cuts for choice in choices} == ({1, 2, 4, 8, 16} if is_cut else {1})


@pytest.mark.parametrize(
    ("given", "field", "values"),
    [
        ({}, "group", {1, 2, 4}),
        ({}, "level", {None, "light", "full"}),
        ({"fsdp_group": 2}, "group", {2}),
        ({"accumulate": 1}, "cuts", {1}),
        ({"remat": False}, "level", {None}),
        ({"remat": "layers/*"}, "level", {"full"}),
        ({"remat_level": "light"}, "level", {None, "light"}),
        ({"strategy": "fsdp"}, "level", {None}),
    ],
)
def test_a_setting_that_was_given_is_kept(given, field, values):
    choices = choices_of(trainer_for(models.listed(depth=1), devices=4, **given), rows())
    assert {getattr(choice, field) for choice in choices} == values


@pytest.mark.parametrize("chip", CHIPS)
def test_the_step_as_it_is_costs_least_on_any_hardware(chip):
    trainer = trainer_for(models.listed(depth=1), devices=1)
    steps = engine_of(trainer).steps
    estimate = Estimate(steps.forward, trainer.state.shapes(), next(trainer.batches(rows())), steps.calls)
    estimate.chip = CHIPS[chip]
    assert {estimate.changed(devices=x, batch_size=4 * x).choices()[0] for x in (2, 8, 24, 1024)} == {Choice()}


def with_dropout():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(6, 512, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.tanh, nnx.Linear(512, 3, rngs=rngs)
    )


def test_microbatches_keep_the_masks_the_scores_and_the_order_of_predictions(caplog):
    data = toy.make_data(250)
    plain = toy.make_trainer(with_dropout(), batch_size=190)
    cut = toy.make_trainer(with_dropout(), batch_size=190, devices=2, memory=3e5, remat=False, quiet=False)
    logging.getLogger("jaxpar").addHandler(caplog.handler)
    try:
        histories = [trainer.fit(data, epochs=1, val=data)[0] for trainer in (plain, cut)]
    finally:
        logging.getLogger("jaxpar").removeHandler(caplog.handler)

    assert cut.settings["accumulate"] > 1
    assert re.search(
        r"chose .* microbatches, the cheapest that leaves 5% free: it needs \S+ kB of a device's 300", caplog.text
    )
    assert histories[1] == pytest.approx(histories[0], abs=1e-5)
    toy.assert_close(cut.model, plain.model)
    toy.assert_close(*(trainer.predict(data, toy.logits_of) for trainer in (cut, plain)))


@pytest.mark.slow
def test_a_longer_batch_and_other_devices_choose_again_and_the_run_goes_on(tmp_path):
    examples = [{"x": np.full((4 if at < 16 else 48, 64), at / 50, "f"), "y": np.zeros(64, "f")} for at in range(32)]

    def loss(model, batch):
        return jnp.square(model(batch["x"]).mean(1) - batch["y"]).mean(-1)

    def fit(steps, **options):
        trainer = trainer_for(deep(64), MOMENTUM, loss, batch_size=8, trainable="layers/[0-2]", **options)
        collate = lambda some: jax.tree.map(lambda *x: np.stack(x), *some)  # noqa: E731
        trainer.fit(examples, steps=steps, shuffle=False, collate=collate)
        return trainer

    run = {"out": tmp_path, "checkpoints": jaxpar.Checkpoints(every_steps=1), "accumulate": 1, "remat": False}
    assert fit(1, devices=4, memory=2e6, **run).settings["strategy"] == "sharded"
    assert fit(3, devices=4, memory=2e6, **run).settings["strategy"] == "fsdp"
    resumed = fit(4, devices=2, memory=1e9, **run)
    assert resumed.settings["strategy"] == "sharded"
    assert_same_weights(weights_of(resumed), weights_of(fit(4, devices=1)))


def test_a_function_is_called_once_and_its_model_is_split_from_the_start():
    rng, expected = np.random.default_rng(0), np.random.default_rng(0).normal(size=(256, 256)).astype("f")

    def build():
        return {
            "drawn": rng.normal(size=(256, 256)).astype("f"),
            "made": jax.random.normal(jax.random.key(0), (256, 8)),
        }

    for memory, shard in ((1e9, (256, 256)), (4e5, (64, 256))):
        rng = np.random.default_rng(0)
        params = trainer_with(memory, build).state.params
        assert params["drawn"].addressable_shards[0].data.shape == shard
        toy.assert_close(params, {"drawn": expected, "made": jax.random.normal(jax.random.key(0), (256, 8))}, atol=1e-6)


@pytest.mark.slow
def test_a_device_has_its_own_limit_less_what_else_lies_on_it(monkeypatch):
    def fit(in_use):
        figures = {"bytes_limit": 2 * 10**6, "bytes_in_use": in_use}
        monkeypatch.setattr(_room, "memory_stat", lambda devices, name: [figures[name]] * len(devices))
        (trainer := toy.make_trainer(with_dropout(), batch_size=96, remat=False)).fit(toy.make_data(96), steps=1)
        return trainer.settings["accumulate"]

    assert fit(0) == 1 < fit(1_200_000)


@pytest.mark.slow
def test_a_loop_of_ones_own_gets_a_step_that_fits_the_state_that_it_holds():
    trainer = toy.make_trainer(with_dropout(), batch_size=192, devices=2, memory=3e5)
    state = trainer.state
    for batch in trainer.batches(toy.make_data(192)):
        assert trainer.state.params["layers/0/kernel"].is_fully_replicated
        state, _ = trainer.train_step(state, batch)
    trainer.state = state
    assert trainer.step == 1 and compiled_step(trainer, toy.make_data(192))[0] <= 3e5


def test_a_state_that_cannot_fit_is_refused_at_once_with_a_count_of_devices():
    def build():
        return {"huge": jnp.zeros((2**20, 2**16))}

    with pytest.raises(jaxpar.InputError, match=r"weights 68.72 GB, optimizer 68.72 GB.* fit with 32 devices"):
        trainer_with(40e9, build)


def test_a_step_that_cannot_fit_names_a_batch_size_that_does():
    def fit(size):
        toy.make_trainer(toy.Net(width=256), batch_size=size, memory=2e6, remat=False).fit(toy.make_data(2048), steps=1)

    with pytest.raises(jaxpar.InputError, match=r"2.00 MB: activations .* batch_size=(\d+).* \d+ devices") as raised:
        fit(2048)
    size = int(re.search(r"batch_size=(\d+)", str(raised.value))[1])
    fit(size)
    with pytest.raises(jaxpar.InputError, match="doesn't fit"):
        fit(2 * size)


@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_a_step_that_runs_out_of_memory_says_what_takes_it(method):
    def loss(model, batch):
        column = jnp.sin(model["w"] * batch["x"][:, :1] + jnp.arange(2**20))
        wide = jnp.tanh(column[:, :, None] * column[:, None, :])
        return jnp.tanh(jnp.einsum("rab,rb->ra", wide @ wide[..., :8], column[:, :8])).mean(1)

    trainer = toy.make_trainer({"w": jnp.ones(())}, loss=loss, batch_size=512)
    with pytest.raises(jaxpar.InputError, match=r"ran out of memory \(.*\)\. .*: activations [\d,.]+ GB"):
        getattr(trainer, method)(toy.make_data(512), **({"steps": 1} if method == "fit" else {}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "40GB"}, "number of bytes"),
        ({"memory": 0.9}, "number of bytes"),
        ({"remat": True, "remat_level": "ful"}, "Did you mean 'full'"),
        ({"strategy": "fsdp", "remat_level": "host"}, "Give remat=True too"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(jaxpar.InputError, match=message):
        toy.make_trainer(**options)
