import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpar
from experiments.partseg.experiment import Partseg, vote
from experiments.partseg.layers import Segmentation
from experiments.partseg.settings import PartsegSettings
from experiments.shared.experiment import RunLength
from tests.experiments.partseg.datasets import write_dataset

FACTS = {"categories": [{"name": "100060", "folder": "100060", "labels": [0, 1]}]}


def trainer_for(experiment, **options):
    optimizer = experiment.optimizer(RunLength(steps=100, steps_per_epoch=2))
    return jaxpar.Trainer(
        experiment.model(nnx.Rngs(0)), optimizer, experiment.loss, batch_size=4, quiet=True, **options
    )


def updates(gradient, steps, **settings):
    """What the optimizer does at each step to a weight held at 1, with two steps an epoch."""
    optimizer = Partseg(PartsegSettings(**settings), FACTS).optimizer(RunLength(steps, 2))
    weight = jnp.ones((1, 1))

    def step(state, _):
        update, state = optimizer.update(gradient * weight, state, weight)
        return state, -update[0, 0]

    return np.array(jax.lax.scan(step, optimizer.init(weight), length=steps)[1])


def test_adams_rate_halves_down_to_its_floor():
    # With only the L2 term as its gradient, Adam moves by its rate. AdamW would move 10,000 times less.
    expected = np.maximum(1e-3 * 0.5 ** (np.arange(502) // 2 // 20), 1e-5)

    np.testing.assert_allclose(updates(0.0, 502), expected, rtol=1e-3)


def test_sgd_has_momentum_and_no_decay():
    np.testing.assert_allclose(updates(1.0, 3, optimizer="sgd"), [1e-3, 1.9e-3, 2.71e-3], rtol=1e-5)


def test_batch_norm_momentum_decays_in_one_compilation():
    traces, means = [], []

    def loss(norm, batch):
        traces.append(1)
        return norm(batch["x"])

    class Watch(jaxpar.Callback):
        def on_epoch(self, trainer, logs):
            means.append(float(trainer.model.mean[0]))

    experiment = Partseg(PartsegSettings(decay_every_epochs=2), FACTS)
    callbacks = [*experiment.trainer_options()["callbacks"], Watch()]
    norm, optimizer = nnx.BatchNorm(1, rngs=nnx.Rngs(0)), experiment.optimizer(RunLength(12, 1))
    trainer = jaxpar.Trainer(norm, optimizer, loss, batch_size=2, devices=1, callbacks=callbacks, quiet=True)
    data = {"x": np.ones((2, 1), np.float32)}
    trainer.fit(data, epochs=1)
    traced_at_first = len(traces)
    trainer.fit(data, epochs=12)

    momenta = np.repeat([0.9, 0.95, 0.975, 0.9875, 0.99, 0.99], 2)
    np.testing.assert_allclose(means, 1 - np.cumprod(momenta), rtol=1e-5)
    assert len(traces) == traced_at_first


def test_votes_average_passes_with_different_keys():
    def noise(points, category, keys):
        return Segmentation(jax.vmap(lambda key: jax.random.normal(key, (4000, 1)))(keys))

    voted = vote(noise, {"points": None, "category": None}, jax.random.split(jax.random.key(0), 2), 4)

    np.testing.assert_allclose(voted.log_probabilities.std((1, 2)), 0.5, rtol=0.05)


@pytest.mark.parametrize(
    "settings", [{"points": 0}, {"votes": 0}, {"scale": (2, 1)}, {"bn_momentum": 2}, {"shift": -1}, {"data": None}]
)
def test_bad_settings_name_their_flag(settings):
    with pytest.raises(jaxpar.InputError, match="--" + next(iter(settings)).replace("_", "-")):
        PartsegSettings(**{"data": "shapes"} | settings).check()


def test_pointnet_refuses_one_shape_at_a_time(tmp_path):
    settings = {"data": str(write_dataset(tmp_path)), "model": "pointnet", "batch_size": 4}
    Partseg(PartsegSettings(**settings, accumulate=2)).train_data()
    with pytest.raises(jaxpar.InputError, match="one shape at a time"):
        Partseg(PartsegSettings(**settings, accumulate=4)).train_data()


def test_a_test_shape_that_is_trained_on_is_refused(tmp_path):
    lists = write_dataset(tmp_path) / "train_test_split"
    (lists / "shuffled_test_file_list.json").write_text((lists / "shuffled_train_file_list.json").read_text())
    with pytest.raises(jaxpar.InputError, match="training shapes too"):
        Partseg(PartsegSettings(data=str(tmp_path))).train_data()


def assert_shapes_stay_on_their_devices(trainer, data, points):
    batch, *_ = trainer.batches(data)
    text = trainer.train_step.lower(trainer.state, batch).compile().as_text()

    assert set(re.findall(r"all-gather|all-reduce|all-to-all|collective-permute| sort\(", text)) == {"all-reduce"}
    # XLA can also gather by summing padded copies, so no array at all may hold the points of all four shapes.
    assert f"[1,{points},3]" in text
    assert not re.search(rf"\[4,{points}[,\]]", text)


@pytest.mark.slow
@pytest.mark.usefixtures("small_ssg")
def test_the_step_keeps_shapes_on_their_devices(tmp_path):
    experiment = Partseg(PartsegSettings(data=str(write_dataset(tmp_path)), model="pointnet2-ssg", points=24))

    assert_shapes_stay_on_their_devices(trainer_for(experiment, devices=4), experiment.train_data(), 24)
