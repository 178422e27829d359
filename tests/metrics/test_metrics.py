import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

import jaxpar
from jaxpar import metrics
from tests.toy import logits_of, loss, make_data, make_trainer


def scored(model, batch):
    logits, labels = model(batch["x"]), batch["label"]
    predicted = logits.argmax(-1)
    hits = {
        "right": (predicted == labels)[:, None] * jnp.eye(3, dtype=int)[labels],
        "all": jnp.eye(3, dtype=int)[labels],
    }
    return loss(model, batch)[0], {
        "top1": jaxpar.metrics.top_k(logits, labels),
        "top2": jaxpar.metrics.top_k(logits, labels, 2),
        "matrix": jaxpar.metrics.confusion_matrix(predicted, labels, 3),
        "recall": jaxpar.metrics.Sum(hits, lambda sums: sums["right"] / sums["all"]),
        "weighted": jaxpar.Mean(predicted == labels, batch["x"][:, 0] ** 2),
    }


@pytest.mark.parametrize(("strategy", "devices", "accumulate"), [("pmap", 8, 1), ("fsdp", 4, 3)])
def test_evaluate_equals_scikit_learn_and_predict_keeps_the_order(strategy, devices, accumulate):
    data = make_data()
    trainer = make_trainer(eval_loss=scored, strategy=strategy, devices=devices, accumulate=accumulate)
    trainer.fit(data, steps=3)
    scores, logits = trainer.evaluate(data), trainer.predict(data, logits_of)

    np.testing.assert_allclose(logits, trainer.model(data["x"]), atol=1e-6)
    labels, predicted = data["label"], logits.argmax(-1)
    expected = {
        "loss": sk.log_loss(labels, softmax(logits.astype(np.float64), axis=1)),
        "examples": 103,
        "top1": sk.accuracy_score(labels, predicted),
        "top2": sk.top_k_accuracy_score(labels, logits, k=2),
        "weighted": sk.accuracy_score(labels, predicted, sample_weight=data["x"][:, 0] ** 2),
        **{f"recall/{c}": value for c, value in enumerate(sk.recall_score(labels, predicted, average=None))},
        **{f"matrix/{t}/{p}": n for (t, p), n in np.ndenumerate(sk.confusion_matrix(labels, predicted))},
    }
    assert scores == pytest.approx(expected, abs=1e-6)


def evaluate(metric, data, **options):
    trainer = make_trainer({"w": 0.0}, loss=lambda _, b: (jnp.zeros(len(b["label"])), {"m": metric(b)}), **options)
    return trainer.evaluate(data)


def test_padding_is_not_counted():
    scores = evaluate(lambda b: b["label"] < 2, {"label": np.arange(10)}, batch_size=8, devices=4)
    assert (scores["examples"], scores["m"]) == (10, 0.2)


def test_counts_stay_exact_past_32_bits():
    labels = np.zeros((3, 5_600_001), np.int8)  # 2^24 + 22,787 in one step.
    labels[0, 0] = 1
    pixels = evaluate(lambda b: b["label"] == 0, {"label": labels}, batch_size=3)
    assert pixels["m"] == (labels.size - 1) / labels.size
    matrix = evaluate(
        lambda b: jaxpar.metrics.confusion_matrix(b["label"], b["label"], 2), {"label": labels}, batch_size=3
    )
    assert matrix["m/0/0"] == labels.size - 1

    big = evaluate(lambda b: jaxpar.metrics.Sum(b["label"]), {"label": np.full(9, 2**30 + 1)}, batch_size=1)
    assert big["m"] == 9 * (2**30 + 1)


def test_top_k_breaks_ties_like_argmax_and_never_rewards_nan():
    logits = np.array([[1, 1, 1], [1, 1, 1], [np.nan, np.nan, np.nan], [0, -np.inf, 1]], np.float32)
    data = {"logits": logits, "label": np.array([0, 1, 0, 2])}
    assert evaluate(lambda b: jaxpar.metrics.top_k(b["logits"], b["label"]), data)["m"] == 0.5


@pytest.mark.parametrize(("bad", "command"), [(-1, "fit"), (3, "evaluate")])
def test_a_label_outside_the_classes_is_an_error(bad, command):
    def checked(model, batch):
        return loss(model, batch)[0], {"top1": jaxpar.metrics.top_k(model(batch["x"]), batch["label"])}

    data = make_data(20)
    data["label"][17] = bad
    with pytest.raises(jaxpar.InputError, match=r"'top1' met 1 label\(s\) outside the 3 classes"):
        getattr(make_trainer(loss=checked), command)(data, **({"epochs": 1} if command == "fit" else {}))


def test_the_ignore_label_is_left_out():
    data = {"label": np.array([0, 255, 1], np.uint8)}
    scores = evaluate(
        lambda b: jaxpar.metrics.confusion_matrix(b["label"], b["label"], 2, ignore=255, finish=np.sum), data
    )
    assert scores["m"] == 2


@pytest.mark.parametrize("options", [{"names": ["a"]}, {"names": ["a", "a"]}, {"names": ["a", "b"], "finish": np.sum}])
def test_class_names_that_cannot_be_shown_are_refused(options):
    with pytest.raises(jaxpar.InputError, match="names"):
        jaxpar.metrics.confusion_matrix(np.zeros(1, int), np.zeros(1, int), 2, **options)


def test_an_epochs_stored_sums_go_on_when_a_step_reports_more_rates():
    sums = metrics.pack({"loss": metrics.Tally((jnp.float32(6), jnp.int32(3)), metrics.divide)}, {}, 3, training=True)
    stored = metrics.with_reading(sums, "learning_rate", 0.1)
    now = metrics.with_reading(stored, "learning_rate/head", 0.2)
    assert metrics.from_vectors(metrics.to_vectors(stored), now)["loss"] == 2
    assert metrics.from_vectors(metrics.to_vectors(now), stored) is None
