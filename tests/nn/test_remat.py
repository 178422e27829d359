"""`remat` changes what the backward pass keeps, and nothing else."""

import jax
import numpy as np
import pytest
from flax import linen, nnx

import jaxpar
from tests import toy
from tests.parallel import models
from tests.parallel.models import assert_same_weights, compiled_step, rows, trainer_for, weights_of


class Part(nnx.Module):
    """It has state, dropout with no stream of its own, an argument that is no array, and no `__call__`."""

    def __init__(self, rngs):
        self.dense, self.norm = nnx.Linear(6, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs)
        self.dropout = jaxpar.nn.Dropout(0.3)

    def mix(self, x, activation):
        return self.dropout(getattr(nnx, activation)(self.norm(self.dense(x))))


class Whole(nnx.Module):
    def __init__(self):
        self.parts = nnx.List([Part(nnx.Rngs(seed)) for seed in range(2)])

    def __call__(self, x):
        for part in self.parts:
            x = x + part.mix(x, "tanh")
        return x[:, :3]


class LinenPart(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.tanh(linen.BatchNorm(use_running_average=False)(linen.Dense(6)(x)))
        return linen.Dropout(0.3, deterministic=False)(x)


def linen_whole():
    module = linen.Sequential([LinenPart(), LinenPart(), lambda x: x[:, :3]])
    return module.bind(module.init(jax.random.key(0), np.zeros((1, 6), "f")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "remat", "strategy"),
    [(Whole, "parts/*", "pmap"), pytest.param(linen_whole, ["layers_*"], "fsdp", marks=pytest.mark.slow)],
)
def test_masks_statistics_and_weights_are_the_same(build, remat, strategy):
    plain, recomputed = toy.make_trainer(build()), toy.make_trainer(build(), remat=remat, devices=2, strategy=strategy)
    data = toy.make_data(21)

    def tanhs(trainer):
        return trainer.train_step.lower(trainer.state, next(trainer.batches(data))).as_text().count("stablehlo.tanh")

    assert (tanhs(plain), tanhs(recomputed)) == (2, 4)
    for trainer in (plain, recomputed):
        trainer.fit(data, epochs=1)
    assert_same_weights(weights_of(plain), weights_of(recomputed))


@pytest.mark.slow
@pytest.mark.parametrize("build", [models.scanned, models.linen_scanned])
def test_blocks_in_a_scan_take_a_fraction_of_the_memory(build):
    kept, recomputed = (
        compiled_step(trainer_for(build(16, 32), remat=remat, batch_size=2048, devices=1), rows(2048))[0]
        for remat in (None, "blocks")
    )
    assert recomputed < kept / 5


@pytest.mark.parametrize(
    ("build", "remat", "message"),
    [
        (Whole, "blocks/*", "matches no module. Their names are parts, parts/0"),
        (Whole, "parts/0/dense/kernel", "matches no module"),
        (Whole, 1, "must be True, False or globs"),
        (models.plain, "up", "Give remat=True"),
    ],
)
def test_what_names_no_module_is_refused(build, remat, message):
    with pytest.raises(jaxpar.InputError, match=message):
        trainer_for(build(), remat=remat)
