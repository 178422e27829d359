"""A model that is given as a function, and weights that travel slice by slice."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.flax import load_file

import jaxpar
from jaxpar.__main__ import main
from jaxpar.runs._arrays import Reader
from tests import toy
from tests.parallel import models
from tests.parallel.models import assert_same_weights, rows, trainer_for, weights_of

TABLE = np.random.default_rng(0).normal(size=(16, 2**14)).astype(np.float32)


class Pretrained(nnx.Module):
    """A base in bfloat16, as it comes from a file, under a new head."""

    def __init__(self):
        self.base = nnx.Linear(16, 2**14, use_bias=False, rngs=nnx.Rngs(0))
        self.base.kernel = nnx.Param(jnp.asarray(TABLE, jnp.bfloat16))
        self.head = nnx.Linear(8, 16, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.head(self.base(x.astype(jnp.bfloat16))[:, :8])


@pytest.mark.parametrize("options", [{"devices": 3}, {"strategy": "fsdp"}, {"strategy": "fsdp", "fsdp_group": 2}])
def test_a_function_gives_the_weights_and_the_streams_of_its_model(options):
    model, built = toy.Net(), trainer_for(lambda: toy.Net(), **options).model

    for expected, found in zip(*map(jax.tree.leaves, (model, built)), strict=True):
        is_key = jnp.issubdtype(expected.dtype, jax.dtypes.prng_key)
        np.testing.assert_array_equal(*(jax.random.key_data(x) if is_key else x for x in (expected, found)))


def test_fsdp_runs_the_function_only_as_a_trace():
    made = []

    def build():
        made.append(models.plain())
        return made[-1]

    trainer_for(build, strategy="fsdp")
    assert [isinstance(model["up"], jax.core.Tracer) for model in made] == [True]


def test_a_function_that_cannot_be_traced_is_run_as_it_is(capsys):

    def build():
        return {"w": np.full((8, 8), float(jnp.ones(3).sum()), np.float32)}

    assert (weights_of(trainer_for(build, strategy="fsdp"))["w"] == 3).all()
    assert "built whole on one device" in capsys.readouterr().err


@pytest.mark.parametrize("strategy", ["sharded", "fsdp"])
def test_a_function_with_arguments_or_no_model_is_refused(strategy):
    with pytest.raises(jaxpar.InputError, match="must take no arguments"):
        trainer_for(lambda rngs: toy.Net(), strategy=strategy)
    with pytest.raises(jaxpar.InputError, match="not a NoneType"):
        trainer_for(lambda: None, strategy=strategy)


@pytest.mark.slow
def test_a_frozen_base_keeps_its_type_and_stays_split_wherever_it_goes(tmp_path, monkeypatch):
    run, options = tmp_path / "run", {"trainable": "head", "strategy": "fsdp"}
    trainer = trainer_for(lambda: Pretrained(), optax.sgd(0.01, 0.9), out=run, **options)
    trainer.fit(rows(), epochs=1)
    expected = weights_of(trainer)

    widened = Pretrained()
    widened.base.kernel = nnx.Param(widened.base.kernel[...].astype(jnp.float32))
    reference = trainer_for(widened, optax.sgd(0.01, 0.9), trainable="head", devices=1)
    reference.fit(rows(), epochs=1)
    assert_same_weights(expected, weights_of(reference))

    again = trainer_for(lambda: jaxpar.load_weights(lambda: Pretrained(), run), **options)
    for model in (
        trainer.model,
        jaxpar.load_weights(lambda: Pretrained(), run),
        again.model,
        trainer_for(again.model, **options).model,
    ):
        kernel = model.base.kernel[...]
        assert kernel.dtype == jnp.bfloat16 and kernel.addressable_data(0).size == TABLE.size // 8
        np.testing.assert_allclose(model(rows()["x"]), trainer.model(rows()["x"]), atol=1e-5)

    assert main(["export", str(run), str(tmp_path / "model.safetensors")]) == 0
    exported = load_file(tmp_path / "model.safetensors")
    assert exported["base/kernel"].dtype == jnp.bfloat16
    assert_same_weights(exported, expected, atol=0)

    read, held = Reader.placed, []

    def watched(*args):
        gc.collect()
        held.append(sum(array.shape == TABLE.shape for array in jax.live_arrays()))
        return read(*args)

    del again, model, kernel, widened, reference, exported, trainer, expected
    gc.collect()
    before = sum(array.shape == TABLE.shape for array in jax.live_arrays())
    monkeypatch.setattr(Reader, "placed", watched)
    resumed = trainer_for(lambda: Pretrained(), optax.sgd(0.01, 0.9), out=run, **options)
    resumed.restore()
    assert resumed.step == 2 and held == [before, before]


def test_a_teacher_in_16_bits_is_refused():
    def decay(model):
        model.base.kernel[...] *= 0.999

    trainer = trainer_for(lambda: Pretrained(), trainable="head", after_step=decay, devices=1)
    with pytest.raises(jaxpar.InputError, match="base/kernel, which has 16 bits"):
        trainer.train_step.trace(trainer.state, next(trainer.batches(rows())))
