import csv

import numpy as np
import pytest
from sklearn.metrics import f1_score

import jaxpar
from experiments.shared.experiment import RunLength
from experiments.text.experiment import Text
from experiments.text.settings import TextSettings
from tests.experiments.shared.commands import refusal, run, snapshot
from tests.experiments.text.files import distilbert, reviews, write_tsv


@pytest.fixture
def data(tmp_path):
    write_tsv(tmp_path / "data/train.tsv", reviews(64))
    write_tsv(tmp_path / "data/dev.tsv", reviews(13, seed=1))
    return tmp_path / "data"


def predictions(folder):
    with (folder / "predictions.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_train_then_eval_and_predict(capsys, tmp_path, data, monkeypatch):
    distilbert(tmp_path / "model", attention_dropout=0)
    monkeypatch.chdir(tmp_path)
    out = ["--out", tmp_path / "run", "--devices", 1]
    recipe = ["--epochs", 12, "--learning-rate", 0.03, "--token-budget", 176, "--buckets", 1, "--save-every-epochs", 12]

    trained = run(capsys, "text", "--data", data, "--weights", "model", *out, *recipe, "--eval-every-epochs", 12)

    assert trained["accuracy"] == 1 and trained["examples"] == 13
    assert jaxpar.read_config(tmp_path / "run")["metadata"]["facts"]["classes"] == ["negative", "positive"]
    assert "has --token-budget 176" in refusal(capsys, "text", "--data", data, "--weights", "model", *out)
    monkeypatch.chdir(data)
    before = snapshot(tmp_path / "run")
    assert run(capsys, "text", "eval", *out) == trained

    texts = ["good , the film is very", "=bad()", "dull <script>", "NA", '"fine']
    (tmp_path / "new.txt").write_text("\n".join(texts))
    run(capsys, "text", "predict", *out, "--data", tmp_path / "new.txt")
    rows = predictions(tmp_path / "run-predictions")
    assert [row["text"] for row in rows] == [texts[0], "'=bad()", *texts[2:]]
    assert (rows[0]["class"], rows[4]["line"]) == ("positive", "5")
    assert snapshot(tmp_path / "run") == before

    moved = (tmp_path / "model").rename(tmp_path / "moved")
    assert "needs its tokenizer" in refusal(capsys, "text", "eval", *out)
    (moved / "vocab.txt").write_text((moved / "vocab.txt").read_text().replace("good", "nice"))
    assert "another tokenizer" in refusal(capsys, "text", "eval", *out, "--weights", moved)


def test_weights_alone_score_and_predict_the_same_in_any_batches(capsys, tmp_path):
    rows = [(text, number % 3) for number, (text, _) in enumerate(reviews(23))]
    classes = ["LOW", "MID", "HIGH"]
    flags = ["--weights", distilbert(tmp_path / "model", classes), "--data", write_tsv(tmp_path / "a.tsv", rows)]

    run(capsys, "text", "predict", *flags, "--devices", 1, "--predictions", tmp_path / "one")
    small = ["--devices", 3, "--token-budget", 24, "--buckets", 2]
    run(capsys, "text", "predict", *flags, *small, "--predictions", tmp_path / "three")
    scores = run(capsys, "text", "eval", *flags, "--devices", 2, "--strategy", "pmap")

    one, three = predictions(tmp_path / "one"), predictions(tmp_path / "three")
    assert [row["text"] for row in three] == [text for text, _ in rows]
    np.testing.assert_allclose(*([float(row["probability"]) for row in found] for found in (one, three)), atol=3e-6)
    truth, found = [label for _, label in rows], [classes.index(row["class"]) for row in three]
    assert scores["accuracy"] == pytest.approx(np.mean(np.equal(truth, found)))
    assert scores["macro_f1"] == pytest.approx(f1_score(truth, found, average="macro"))


def test_the_rate_rises_then_falls_and_decay_spares_norms_and_biases():
    settings = TextSettings(learning_rate=0.5, warmup=0.4, weight_decay=0.1)
    optimizer = Text(settings, {}).optimizer(RunLength(steps=5, steps_per_epoch=5))
    weights = {"kernel": np.ones((1, 1), np.float32), "bias": np.ones(1, np.float32)}
    state, rates = optimizer.init(weights), []
    for _ in range(7):
        updates, state = optimizer.update({name: 0 * weight for name, weight in weights.items()}, state, weights)
        rates.append(-updates["kernel"].item() / 0.1)
        assert updates["bias"].item() == 0
    np.testing.assert_allclose(rates, [0.25, 0.5, 0.5, 1 / 3, 1 / 6, 0, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"model_type": "gpt2"}, [], "bert or distilbert is needed"),
        ({"n_layers": 2}, [], "missing (transformer.layer.1."),
        ({"hidden_dim": 16}, [], "is [12, 8], not [16, 8]"),
        ({"n_heads": 3}, [], "among 3 heads"),
        ({"dim": "wide"}, [], "dim is 'wide'"),
        ({"activation": "mish"}, [], "'mish' is not one of"),
        ({"vocab_size": 9}, [], "isn't its model's"),
        ({}, ["--token-budget", 5], "more than the --token-budget of 5"),
        ({}, ["--warmup", 600], "--warmup must be from 0 to 1"),
        ({}, ["--weights", ""], "Give --weights"),
    ],
)
def test_refusals(capsys, tmp_path, data, config, flags, message):
    weights = distilbert(tmp_path / "model", **config)
    assert message in refusal(capsys, "text", "--data", data, "--weights", weights, "--out", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("config.json", "no config.json"), ("vocab.txt", "no tokenizer"), ("model.safetensors", "no model.safetensors")],
)
def test_an_incomplete_model_folder_is_refused(capsys, tmp_path, data, name, message):
    weights = distilbert(tmp_path / "model")
    (weights / name).unlink()
    assert message in refusal(capsys, "text", "--data", data, "--weights", weights)


@pytest.mark.parametrize("config", [{}, {"classes": "BIO", "architectures": ["DistilBertForTokenClassification"]}])
def test_weights_with_no_head_for_texts_cant_be_evaluated(capsys, tmp_path, data, config):
    weights = distilbert(tmp_path / "model", **config)
    assert "no head that classifies" in refusal(capsys, "text", "eval", "--data", data, "--weights", weights)
