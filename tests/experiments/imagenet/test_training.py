import csv
import shutil

import numpy as np
import pytest
from flax import nnx

from experiments.imagenet.experiment import Imagenet
from experiments.imagenet.settings import ImagenetSettings
from tests.experiments.cifar.files import write_folders
from tests.experiments.shared.commands import refusal, run, snapshot
from tests.experiments.shared.resnets import random_tensors, save_tensors

pytestmark = pytest.mark.usefixtures("shallow")

COLOURS = {"=bleu foncé": (0, 0, 128), "red": (255, 0, 0), "緑": (0, 255, 0)}


@pytest.mark.slow
def test_fine_tune_resume_eval_predict_and_start_another_run(tmp_path, capsys):
    write_folders(tmp_path / "my data/train", COLOURS, 8)
    write_folders(tmp_path / "my data/val", COLOURS, 2)
    tensors = random_tensors(classes=10)
    out, weights = tmp_path / "run", save_tensors(tmp_path / "w.safetensors", tensors)
    train = ["imagenet", "--data", tmp_path / "my data", "--weights", weights, "--out", out, "--devices", 1]
    train += ["--freeze", 3, "--image-size", 16, "--batch-size", 24, "--optimizer", "adam", "--learning-rate", 0.03]
    train += ["--epochs", 40, "--eval-every-epochs", 20, "--save-every-epochs", 20]

    run(capsys, *train, "--steps", 20)
    metrics = run(capsys, *train)

    assert (metrics["top1"], metrics["top5"], metrics["examples"]) == (1, 1, 6)

    write_folders(tmp_path / "other", {"x": 0, "y": 255}, 2)
    later = Imagenet(ImagenetSettings(data=str(tmp_path / "other"), weights=str(out))).initial_model(nnx.Rngs(0))
    frozen, tuned = (later.backbone.stages[stage][0].layers[0].norm.mean for stage in (2, 3))
    np.testing.assert_array_equal(frozen, tensors["layer3.0.bn1.running_mean"])
    np.testing.assert_array_equal(later.backbone.stem.norm.scale, tensors["bn1.weight"])
    assert np.abs(tuned[...] - tensors["layer4.0.bn1.running_mean"]).max() > 0.01 and later.head.out_features == 2

    shutil.rmtree(tmp_path / "my data/train")
    (tmp_path / "w.safetensors").unlink()
    before = snapshot(out)
    assert run(capsys, "imagenet", "eval", "--out", out, "--checkpoint", "latest", "--devices", 1) == metrics

    (tmp_path / "new").mkdir()
    shutil.copy(tmp_path / "my data/val/緑/0.png", tmp_path / "new/a é.jpg")
    shutil.copy(tmp_path / "my data/val/=bleu foncé/0.png", tmp_path / "new/c.png")
    (tmp_path / "new/b.png").touch()
    predict = [
        "imagenet",
        "predict",
        "--out",
        out,
        "--checkpoint",
        "latest",
        "--devices",
        1,
        "--data",
        tmp_path / "new",
    ]
    assert "b.png: the file is empty" in refusal(capsys, *predict)
    assert run(capsys, *predict, "--skip-unreadable", 1)["skipped"] == 1
    with (tmp_path / "run-predictions/predictions.csv").open(encoding="utf-8") as file:
        rows = [(row["example"], row["class"]) for row in csv.DictReader(file)]
    assert rows == [("a é.jpg", "緑"), ("b.png", ""), ("c.png", "'=bleu foncé")]
    assert snapshot(out) == before


def test_weights_are_scored_with_no_run(tmp_path, capsys):
    tensors = random_tensors("hf", classes=7)
    tensors["classifier.1.weight"][:] = 0
    tensors["classifier.1.bias"][:] = range(7)
    write_folders(tmp_path / "data", {"0": 0, "2": 0, "5": 0, "6": 0}, 1)
    (tmp_path / "data/6/cut.jpg").write_bytes(b"\xff\xd8\xff")
    command = ["imagenet", "eval", "--data", tmp_path / "data", "--image-size", 8, "--batch-size", 3, "--devices", 2]

    weights = save_tensors(tmp_path / "w.safetensors", tensors)
    metrics = run(capsys, *command, "--weights", weights, "--skip-unreadable", 1)

    assert (metrics["top1"], metrics["top5"], metrics["examples"]) == (0.25, 0.75, 4)
    headless = save_tensors(tmp_path / "headless.safetensors", random_tensors(classes=0))
    assert "no classifier head" in refusal(capsys, *command, "--weights", headless)
