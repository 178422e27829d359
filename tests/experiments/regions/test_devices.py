"""How the work is split."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from experiments.regions import generate
from experiments.regions.experiment import Regions
from experiments.regions.settings import RegionsSettings
from experiments.shared.cli import parse
from jaxpar.parallel import per_device
from tests.experiments.regions.tiny import FLAGS


@pytest.mark.parametrize("strategy", ["sharded", "pmap", "fsdp"])
def test_each_device_works_on_its_own_rows(strategy):
    def rows_seen(model, batch):
        return per_device(lambda weight, rows: weight * jnp.full_like(rows, len(rows)), model["w"])(batch["x"] + 1)

    options = {"batch_size": 24, "accumulate": 2, "devices": 4, "strategy": strategy}
    trainer = jaxpar.Trainer({"w": np.float32(10)}, optax.identity(), rows_seen, **options)

    assert trainer.predict({"x": np.zeros(24, np.float32)}, rows_seen).tolist() == [30] * 24


@pytest.mark.slow
def test_a_padded_step_of_the_whole_model_is_the_same_on_1_and_4_devices(tmp_path):
    generate.write_scenes(tmp_path, {"train": 33, "test": 1})
    experiment = Regions(RegionsSettings(**parse(["regions", "--data", str(tmp_path), *FLAGS])[2]))
    examples = [experiment.train_data()[index] for index in (0, 8, 16, 24, 32)]  # With 3, 5, 6, 9 and 0 boxes.
    model = experiment.model(nnx.Rngs(0))

    def one_step(devices):
        trainer = jaxpar.Trainer(model, optax.sgd(0.1), experiment.loss, batch_size=8, devices=devices)
        return trainer.fit(examples, steps=1)[0], jax.tree.leaves(trainer.model)

    (terms, weights), (split_terms, split_weights) = one_step(1), one_step(4)

    assert terms["language"] > 0 and split_terms == pytest.approx(terms, rel=1e-4)
    for ours, theirs in zip(weights, split_weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
