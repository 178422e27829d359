"""The types in which products are taken and gradients are summed, FP8's scales, and the count of FLOPs."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxpar
from jaxpar.backend import flops_of
from jaxpar.backend._hardware import CHIPS, Chip
from jaxpar.steps._options import Precision
from tests.parallel import models
from tests.parallel.models import rows, trainer_for, weights_of


def lowered(trainer):
    return trainer.train_step.lower(trainer.state, next(trainer.batches(rows()))).as_text()


def test_matmul_precision_reaches_every_product_and_nothing_outside_the_step():
    for precision in (None, "highest"):
        products = re.findall(r"dot_general.*", lowered(trainer_for(models.plain(), matmul_precision=precision)))
        assert products and all(("HIGHEST" in product) == bool(precision) for product in products)
    assert jax.config.values["jax_default_matmul_precision"] is None
    with pytest.raises(jaxpar.InputError, match="Did you mean 'highest'"):
        trainer_for(models.plain(), matmul_precision="higest")


def test_the_log_says_what_float32_means_on_each_platform():
    assert Precision("float32").describe("cpu") == Precision("float32", "highest").describe("tpu") == "float32"
    assert Precision("float32").describe("tpu") == "float32 with products in bfloat16"
    assert "TF32" in Precision("float32").describe("gpu")
    with jax.default_matmul_precision("highest"):
        assert Precision("float32").describe("gpu") == "float32"


def test_pmap_sums_each_gradient_in_its_layers_type():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        models.scanned(remat=True), nnx.Linear(16, 7, dtype=jnp.float32, rngs=rngs), nnx.Linear(7, 16, rngs=rngs)
    )
    text = lowered(trainer_for(model, strategy="pmap", precision="bfloat16", accumulate=2))

    summed = set(re.findall(r"\}\) : \(tensor<(\S+)>\) -> tensor<\1>", text))
    assert {"3x16x64xbf16", "7x16xbf16", "16x7xf32"} <= summed and "3x16x64xf32" not in summed


class Fp8(linen.Module):
    @linen.compact
    def __call__(self, x):
        if self.is_initializing():
            linen.Dense(16, dot_general_cls=linen.Fp8DirectDotGeneralOp, name="unused")(x)
        return linen.Dense(16, dot_general_cls=linen.Fp8DirectDotGeneralOp, name="used")(x)


@pytest.mark.parametrize("strategy", ["pmap", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_fp8_scales_follow_flaxs_own_train_state(strategy):
    from flax.training.train_state import TrainState

    data, variables = rows(13), Fp8().init(jax.random.key(0), jnp.zeros((1, 16)))
    trainer = trainer_for(Fp8().bind(variables), strategy=strategy, devices=4)
    trainer.fit(data, epochs=3)

    @jax.jit
    def step(state):
        mean_loss = lambda variables: models.loss(Fp8().bind(variables), data).mean()  # noqa: E731
        return state.apply_gradients(grads=jax.grad(mean_loss)(state.params))

    state = step(step(step(TrainState.create(apply_fn=None, params=variables, tx=optax.sgd(0.05)))))
    found = weights_of(trainer)
    (expected,) = state.params["_overwrite_with_gradient"]["used"].values()
    assert expected["input_scale"] != 1
    for name, value in expected.items():
        np.testing.assert_allclose(found[f"_overwrite_with_gradient/used/Fp8DirectDotGeneralOp_0/{name}"], value, 1e-4)
    np.testing.assert_allclose(found["used/kernel"], state.params["params"]["used"]["kernel"], atol=1e-5)
    assert found["_overwrite_with_gradient/unused/Fp8DirectDotGeneralOp_0/input_scale"] == 1


@pytest.mark.parametrize("options", [{"strategy": "pmap"}, {"strategy": "fsdp", "accumulate": 2}])
def test_flops_equal_a_count_by_hand(options):
    trainer = trainer_for(models.plain(), **options)
    program = trainer.train_step.trace(trainer.state, next(trainer.batches(rows()))).jaxpr

    assert flops_of(program) == 3 * 2 * 16 * (3 * 2 * 16 * 64)


def test_a_strided_convolutions_gradients_count_like_itself():
    def total(x, kernel):
        return jnp.square(jax.lax.conv(x, kernel, (2, 2), "SAME")).sum()

    program = jax.make_jaxpr(jax.grad(total, (0, 1)))(jnp.ones((2, 3, 8, 8)), jnp.ones((5, 3, 3, 3)))
    assert flops_of(program) == 3 * 2 * (2 * 5 * 4 * 4) * (3 * 3 * 3)


@pytest.mark.parametrize("is_known", [True, False])
def test_the_log_shows_the_share_of_a_known_chips_peak(is_known, capsys, monkeypatch):
    if is_known:
        monkeypatch.setitem(CHIPS, "stand-in", Chip("cpu", 1, peak=1e4, bandwidth=1, link=1, network=1))
    monkeypatch.setenv("JAXPAR_TUNING", "off")
    trainer_for(models.plain(), devices=2, quiet=False).fit(rows(1600), epochs=1, log_every=90)

    found = re.search(r"([\d,]+) examples/s  [\d.]+ TFLOP/s \((\d+)% of the bfloat16 peak", capsys.readouterr().err)
    assert bool(found) == is_known
    if found:
        per_example = 3 * 2 * (3 * 2 * 16 * 64)
        assert int(found[2]) / 100 == pytest.approx(int(found[1].replace(",", "")) * per_example / 2e4, rel=0.1)
