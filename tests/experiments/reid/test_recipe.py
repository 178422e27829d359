import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpar
from experiments.reid import losses, views
from experiments.reid.experiment import Reid
from experiments.reid.settings import ReidSettings
from experiments.shared.experiment import RunLength


def experiment_with(**settings):
    experiment = Reid(ReidSettings(**settings), {})
    labels = np.repeat(np.arange(6), [2, 2, 2, 4, 6, 20])  # Its epochs differ in length.
    experiment.sampler = jaxpar.data.IdentitySampler(labels, identities=2, per_identity=2)
    return experiment


def triplet_loss(features, labels, **options):
    def loss(model, batch, ctx):
        return losses.triplet_loss(batch["x"] * model["scale"], batch["label"], ctx, 0.3)

    trainer = jaxpar.Trainer({"scale": jnp.ones(())}, optax.sgd(0.01), loss, batch_size=8, quiet=True, **options)
    (history,) = trainer.fit({"x": np.float32(features), "label": np.int32(labels)}, steps=1)
    return history["loss"], (1 - float(trainer.model["scale"])) / 0.01


def test_worked_examples_of_the_three_terms():
    assert losses.identity_loss(jnp.array([[2.0, 1, 0]]), jnp.array([0]), 0.1)[0] == pytest.approx(0.5076, abs=1e-4)
    assert triplet_loss([[0], [2], [1.5], [4]], [0, 0, 1, 1], devices=1)[0] == pytest.approx(1.425)
    assert losses.center_loss(jnp.array([[1.0], [3]]), jnp.array([0, 0]), jnp.zeros((1, 1))).mean() == 5


@pytest.mark.parametrize("strategy", ["sharded", "pmap"])
def test_mining_spans_the_devices_and_skips_padding_and_lone_anchors(strategy):
    features, labels = np.random.default_rng(0).normal(size=(6, 3)), np.array([1, 1, 1, 2, 2, 3])
    gaps = []
    for anchor in range(5):
        distances = np.linalg.norm(features - features[anchor], axis=1)
        gaps.append(distances[labels == labels[anchor]].max() - distances[labels != labels[anchor]].min())
    gaps = np.array(gaps)

    loss, gradient = triplet_loss(features, labels, devices=4, strategy=strategy)

    assert loss == pytest.approx(np.maximum(gaps + 0.3, 0).mean(), abs=1e-5)
    assert gradient == pytest.approx((gaps * (gaps > -0.3)).mean(), abs=1e-4)


@pytest.mark.parametrize(("weight", "moved_to"), [(5e-4, 2), (0.1, 2), (0, 0)])
def test_the_centres_have_their_own_sgd_beside_adam(weight, moved_to):
    optimizer = experiment_with(center_weight=weight, epochs=1).optimizer(RunLength(5, 5))
    params = {"centers": jnp.zeros(1), "head": jnp.ones(1)}
    gradients = {"centers": jnp.array([weight * -4.0]), "head": jnp.zeros(1)}  # Features 1 and 3, a centre at 0.

    updates, _ = optimizer.update(gradients, optimizer.init(params), params)

    assert updates["centers"][0] == pytest.approx(moved_to)
    assert updates["head"][0] == pytest.approx(-3.5e-6, rel=1e-3)  # Adam's first step, on the L2 term alone.


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("step", {0: 3.5e-6, 5: 1.7675e-4, 10: 3.5e-4, 39: 3.5e-4, 40: 3.5e-5, 70: 3.5e-6, 119: 3.5e-6}),
        ("cosine", {0: 3.5e-6, 60: 1.75e-4}),
    ],
)
def test_the_rate_is_the_published_one_from_each_epochs_first_step_to_its_last(schedule, rates):
    experiment = experiment_with(schedule=schedule)
    lengths = [len(experiment.sampler(0, epoch)) for epoch in range(120)]
    assert len(set(lengths)) > 1

    rate = experiment.stairs(RunLength(120 * lengths[0], lengths[0]))

    for epoch, expected in rates.items():
        first, last = sum(lengths[:epoch]), sum(lengths[: epoch + 1]) - 1
        assert [float(rate(first)), float(rate(last))] == pytest.approx([expected, expected], rel=1e-4)


def test_a_short_run_follows_the_same_curve():
    rate = experiment_with(epochs=None, steps=24).stairs(RunLength(24, 6))

    assert [float(rate(step)) for step in (0, 4, 11, 23)] == pytest.approx([3.5e-6, 3.5e-4, 3.5e-5, 3.5e-6], rel=1e-4)


def test_erasing_fills_one_box_with_the_mean_colour():
    shares = []
    for seed in range(200):
        image = np.zeros((256, 128, 3), np.uint8)
        views.erase(image, np.random.default_rng(seed))
        rows, columns = np.nonzero(image[..., 0])
        assert (image[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] == (124, 116, 104)).all()
        shares.append(len(rows) / 256 / 128)

    assert 0.019 < min(shares) < 0.04 and 0.36 < max(shares) < 0.41


def test_shifts_reach_ten_pixels_each_way():
    image = np.zeros((256, 128, 3), np.uint8)
    image[100, 50] = 255
    rng = np.random.default_rng(0)

    places = np.array([np.argwhere(views.shifted(image, rng)[..., 0])[0] for _ in range(200)])

    assert (places.min(0).tolist(), places.max(0).tolist()) == ([90, 40], [110, 60])
