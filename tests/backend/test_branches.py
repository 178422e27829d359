"""What only a GPU or a TPU reaches, compiled and run on a CPU, whose compiler takes the same options."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax._src import compiler

import jaxpar
from jaxpar.backend._repeatable import repeatable_options
from jaxpar.backend._tuning import drawn_once, tuning_for
from jaxpar.parallel._placement import Placement
from tests.parallel.models import assert_same_weights, rows, trainer_for, weights_of


def compiled_with(options, monkeypatch):
    """What XLA was given for a program that then ran."""
    given, make = [], compiler.get_compile_options
    monkeypatch.setattr(compiler, "get_compile_options", lambda *a, **k: given.append(make(*a, **k)) or given[-1])
    assert int(jax.jit(lambda x: x + 1, compiler_options=options)(np.int32(1))) == 2
    return given[-1]


def gpus(parts=1):
    return tuning_for("gpu", parts, parts, gathers=parts > 1, recomputes=False)


@pytest.mark.parametrize(
    ("variables", "level"),
    [
        ({"XLA_FLAGS": "--xla_dump_to=dump"}, "O1"),
        ({"XLA_FLAGS": "--xla_gpu_enable_latency_hiding_scheduler=false"}, "UNKNOWN"),
        ({"JAXPAR_TUNING": "off"}, "UNKNOWN"),
    ],
)
def test_a_gpu_gets_nvidias_level_unless_the_user_has_chosen(variables, level, monkeypatch):
    levels = getattr(jax, "CompilerEffortLevel", None) or jax._src.config.EffortLevel
    jax.devices()  # XLA reads its flags now.
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    given = compiled_with(gpus().compiler_options, monkeypatch)
    assert given.executable_build_options.optimization_level == levels[level].value


def test_the_users_own_level_stays():
    jax.config.update("jax_optimization_level", "O2")
    try:
        assert gpus().compiler_options == {}
    finally:
        jax.config.update("jax_optimization_level", "UNKNOWN")


def test_the_options_for_many_gpus_and_for_exact_runs_compile(monkeypatch):
    for options in (gpus(64).compiler_options, *map(repeatable_options, ("gpu", "tpu", "cpu"))):
        flags = dict(compiled_with(options, monkeypatch).env_option_overrides)
        assert flags and flags.keys() == options.keys() - {"optimization_level"}
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_gpu_no_such_option"):  # So a CPU does check them.
        compiled_with({"xla_gpu_no_such_option": 1}, monkeypatch)


def test_only_a_tpus_dropout_mask_passes_a_barrier():
    traced = jax.jit(drawn_once).trace(np.ones(4, bool))
    for platform in ("tpu", "cuda", "cpu"):
        assert ("optimization_barrier" in traced.lower(lowering_platforms=(platform,)).as_text()) == (platform == "tpu")


class Convolutions(nnx.Module):
    """Strided, grouped, frozen, transposed, and on an array with no rows."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.grouped = nnx.Conv(2, 4, 3, 2, rngs=rngs), nnx.Conv(4, 4, 3, feature_group_count=2, rngs=rngs)
        self.fixed, self.last = nnx.Conv(4, 4, 1, rngs=rngs), nnx.ConvTranspose(4, 2, 2, 2, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        x = jnp.tanh(self.norm(self.grouped(self.first(x.reshape(-1, 8, 2))))) + self.grouped(jnp.ones((1, 4, 4)))
        return self.last(self.fixed(self.dropout(x))).reshape(-1, 16)


def trained(**options):
    """The last batch leaves a microbatch empty."""
    trainer = trainer_for(Convolutions(), accumulate=2, trainable=["first", "grouped", "last", "norm"], **options)
    trainer.fit(rows(), epochs=1)
    return trainer, trainer.evaluate(rows())["loss"]


@pytest.fixture(scope="module")
def on_a_cpu():
    trainer, loss = trained(devices=1)
    return weights_of(trainer), loss


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "options"),
    [
        ("gpu", {"strategy": "sharded"}),
        ("gpu", {"strategy": "pmap"}),
        ("gpu", {"strategy": "fsdp"}),
        ("gpu", {"exact": jaxpar.Exact(4)}),
        ("tpu", {"strategy": "sharded"}),
    ],
    ids=str,
)
def test_an_accelerators_step_gives_a_cpus_result(platform, options, on_a_cpu, monkeypatch):
    monkeypatch.setattr(Placement, "platform", property(lambda _: platform, lambda *_: None), raising=False)
    trainer, loss = trained(devices=4, remat="grouped", **options)

    assert_same_weights(weights_of(trainer), on_a_cpu[0])
    assert loss == pytest.approx(on_a_cpu[1], abs=1e-5)
    traced = trainer.train_step.trace(trainer.state, next(trainer.batches(rows())))
    text = traced.lower(lowering_platforms=("cuda" if platform == "gpu" else platform,)).as_text()
    assert "stablehlo.convolution" in text


def test_a_gpus_kernel_gradients_come_first(monkeypatch):
    monkeypatch.setattr(Placement, "platform", property(lambda _: "gpu", lambda *_: None), raising=False)
    trainer = trainer_for(Convolutions())
    assert "optimization_barrier" in trainer.train_step.lower(trainer.state, next(trainer.batches(rows()))).as_text()
