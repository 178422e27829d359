import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics

import jaxpar
from experiments.semseg.scores import pixel_loss, pixel_metrics, summarise
from experiments.semseg.views import count_labels, resize_labels

NAMES = ["a", "b", "c"]


def evaluate(data):
    def loss(_, batch):
        return pixel_loss(batch["logits"], batch["counts"]), pixel_metrics(batch["logits"], batch["counts"], NAMES)

    return jaxpar.Trainer({"w": jnp.zeros(1)}, optax.identity(), loss, batch_size=4, devices=3).evaluate(data)


def test_scores_equal_scikit_learns_on_the_full_size_pixels():
    rng = np.random.default_rng(0)
    masks = [rng.choice([0, 1, 1, 2, 255], size).astype(np.uint8) for size in [(41, 9), (3, 5), (9, 7), (25, 33)] * 2]
    masks[1][:] = 255
    masks = masks[:7]
    logits = rng.normal(size=(7, 9, 7, 3)).astype(np.float32)

    scores = evaluate({"logits": logits, "counts": np.stack([count_labels(mask, (9, 7), 3) for mask in masks])})

    truth, probabilities = [], []
    for mask, grid in zip(masks, logits, strict=True):
        planes = [Image.fromarray(grid[..., k]).resize(mask.shape[::-1], Image.Resampling.NEAREST) for k in range(3)]
        odds = np.exp(np.stack(planes, -1).astype(np.float64))[mask != 255]
        truth += mask[mask != 255].tolist()
        probabilities += (odds / odds.sum(-1, keepdims=True)).tolist()
    predicted = np.argmax(probabilities, -1)
    expected = {
        "miou": metrics.jaccard_score(truth, predicted, average="macro"),
        "accuracy": metrics.accuracy_score(truth, predicted),
        "kappa": metrics.cohen_kappa_score(truth, predicted),
        "examples": 7,
    }
    by_class = {"iou": metrics.jaccard_score, "recall": metrics.recall_score, "precision": metrics.precision_score}
    for kind, score in by_class.items():
        expected |= {f"{kind}/{n}": x for n, x in zip(NAMES, score(truth, predicted, average=None), strict=True)}
    assert scores.pop("loss") == pytest.approx(metrics.log_loss(truth, probabilities), rel=1e-6)
    assert scores == pytest.approx(expected, abs=1e-12)


def test_counts_past_32_bits_in_one_step_stay_exact():
    counts = np.tile(np.array([2**30 + 1, 2**29, 0], np.int32), (4, 1, 1, 1))
    scores = evaluate({"logits": np.tile(np.float32([1, 0, 0]), (4, 1, 1, 1)), "counts": counts})
    assert scores["accuracy"] == (2**30 + 1) / (2**30 + 2**29 + 1)


@pytest.mark.parametrize("scale", [1, 10**10])
def test_a_class_that_is_neither_true_nor_predicted_stays_out_of_the_mean(scale):
    scores = summarise(scale * np.pad([[4, 1, 0], [1, 2, 0], [0, 1, 1]], (0, 1)), [*NAMES, "unused"])
    assert (scores["miou"], scores["kappa"]) == pytest.approx(((4 / 6 + 2 / 5 + 1 / 2) / 3, 0.31 / 0.61))
    assert math.isnan(scores["iou"]["unused"])


@pytest.mark.filterwarnings("error")
def test_undefined_scores_are_nan():
    one_class, nothing = summarise(np.diag([5, 0, 0]), NAMES), summarise(np.zeros((3, 3), int), NAMES)
    assert one_class["miou"] == 1 and math.isnan(one_class["kappa"])
    assert all(math.isnan(nothing[name]) for name in ("miou", "accuracy", "kappa"))


@given(st.tuples(*[st.integers(1, 30)] * 4))
def test_counts_score_exactly_the_mask_that_predict_writes(sides):
    rng = np.random.default_rng(0)
    mask, predicted = rng.choice([0, 1, 2, 255], sides[:2]).astype(np.uint8), rng.integers(0, 3, sides[2:])
    counts, written = count_labels(mask, predicted.shape, 3), resize_labels(predicted, mask.shape)
    for guess in range(3):
        assert counts[predicted == guess].sum(0).tolist() == [
            np.sum((written == guess) & (mask == k)) for k in range(3)
        ]
