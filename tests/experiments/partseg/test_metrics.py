import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, jaccard_score, recall_score

import jaxpar
from experiments.partseg.metrics import choose_parts, part_metrics

NAMES = ["First", "Second", "Absent"]
OWN_PARTS = [[0, 1, 2], [3, 4], [5]]
ALLOWED = np.array([np.isin(np.arange(6), own) for own in OWN_PARTS])


@pytest.fixture(scope="module")
def evaluate():
    """Scores shapes of four points, two at a time on four devices, so that there is padding."""

    def loss(_, batch):
        predictions = choose_parts(batch["scores"], batch["allowed"])
        metrics = part_metrics(predictions, batch["labels"], batch["category"], batch["allowed"], NAMES)
        return batch["scores"], metrics

    trainer = jaxpar.Trainer({"w": np.zeros(1)}, optax.sgd(1), loss, batch_size=2, devices=4, quiet=True)

    def evaluate(truth, predictions, category):
        allowed = ALLOWED[category]
        # Other categories' parts score highest, and must not be chosen.
        scores = (np.eye(6)[predictions] + 5 * ~allowed[:, None]).astype(np.float32)
        data = {"scores": scores, "labels": np.array(truth), "category": np.array(category), "allowed": allowed}
        return {name: value for name, value in trainer.evaluate(data).items() if name != "loss"}

    return evaluate


def test_the_worked_example(evaluate):
    truth = [[0, 0, 1, 1], [0, 1, 2, 2], [3, 3, 4, 4]]
    predictions = [[0, 1, 1, 1], [0, 1, 2, 2], [3, 3, 3, 3]]
    expected = {
        "instance_miou": 0.6574,
        "class_miou": 0.5556,
        "accuracy": 9 / 12,
        "class_accuracy": 0.7333,
        "iou/First": 0.8611,
        "iou/Second": 0.25,
        "examples": 3,
    }

    assert evaluate(truth, predictions, [0, 0, 1]) == pytest.approx(expected, abs=5e-5)


@settings(max_examples=20)
@given(category=st.lists(st.integers(0, 2), min_size=1, max_size=7), seed=st.integers(0, 2**32 - 1))
def test_metrics_equal_scikit_learns(evaluate, category, seed):
    rng = np.random.default_rng(seed)
    truth, predictions = np.array([rng.choice(OWN_PARTS[c], (2, 4)) for c in category]).swapaxes(0, 1)
    ious = np.array(
        [
            jaccard_score(t, p, labels=OWN_PARTS[c], average="macro", zero_division=1)
            for t, p, c in zip(truth, predictions, category, strict=True)
        ]
    )
    by_category = {f"iou/{NAMES[c]}": ious[np.equal(category, c)].mean() for c in set(category)}
    expected = {
        "instance_miou": ious.mean(),
        "class_miou": np.mean(list(by_category.values())),
        "accuracy": accuracy_score(truth.ravel(), predictions.ravel()),
        "class_accuracy": recall_score(truth.ravel(), predictions.ravel(), labels=np.unique(truth), average="macro"),
        "examples": len(category),
    }

    assert evaluate(truth, predictions, category) == pytest.approx(expected | by_category, abs=1e-6)
