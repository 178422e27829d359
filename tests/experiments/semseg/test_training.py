import csv
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from sklearn import metrics

from experiments.semseg.models import UNet
from experiments.semseg.settings import SemsegSettings
from experiments.shared.experiment import RunLength
from tests.experiments.semseg.datasets import SIZES, experiment, mask_path, write_set
from tests.experiments.shared.commands import run, snapshot

pytestmark = pytest.mark.usefixtures("shallow")


@pytest.mark.slow
def test_train_eval_and_predict(tmp_path, capsys):
    root, out = write_set(tmp_path / "set", {"train": 8, "val": 5}, values=(1, 2, 3)), tmp_path / "run"
    (root / "labels.txt").write_text("1 red\n2 =green\n3 bleu é\n", encoding="utf-8")
    train = ["semseg", "--data", root, "--out", out, "--arch", "resnet18", "--width", 8, "--image-size", 40, 40]
    train += ["--devices", 1, "--batch-size", 4, "--epochs", 30, "--learning-rate", 0.2]
    train += ["--train-list", root / "train_list.txt", "--eval-every-epochs", 30, "--save-every-epochs", 30]
    trained = run(capsys, *train)
    assert trained["miou"] > 0.6 and trained["examples"] == 5

    before = snapshot(out)
    shutil.rmtree(root / "masks/train é")
    scores = run(capsys, "semseg", "eval", "--out", out, "--devices", 1)
    assert scores == trained

    images = root / "images/val é"
    shutil.copy(images / "写真 1.png", images / "写真 0.JPG")
    for clutter in ("._写真 0.png", "empty.png"):
        (images / clutter).touch()
    folder = tmp_path / "predictions"
    predict = ["semseg", "predict", "--out", out, "--devices", 1, "--data", root / "images/val é"]
    summary = run(capsys, *predict, "--predictions", folder, "--skip-unreadable", 1)
    assert (summary["examples"], summary["skipped"]) == (6, 1)
    assert snapshot(out) == before
    assert sorted(path.name for path in folder.iterdir()) == ["legend.csv", "overlays", "predicted"]
    assert Image.open(folder / "predicted/写真 0.JPG.png").size == SIZES[1][::-1]

    truth, predicted = [], []
    for number in range(5):
        stem = f"写真 {number}" + ".png" * (number == 0)
        picture, mask = (
            Image.open(folder / f"predicted/{stem}.png"),
            np.asarray(Image.open(mask_path(root, "val", number))),
        )
        assert picture.mode == "P" and Image.open(folder / f"overlays/{stem}.jpg").size == picture.size
        truth += mask[mask != 255].tolist()
        predicted += np.asarray(picture)[mask != 255].tolist()
    assert scores["miou"] == pytest.approx(metrics.jaccard_score(truth, predicted, average="macro"))
    assert scores["iou/bleu é"] == pytest.approx(metrics.jaccard_score(truth, predicted, average=None)[2])

    blend = 0.6 * np.asarray(Image.open(images / "写真 4.png")) + 0.4 * np.asarray(picture.convert("RGB"))
    assert np.abs(np.asarray(Image.open(folder / "overlays/写真 4.jpg")) - blend).mean() < 10
    legend = list(csv.reader((folder / "legend.csv").read_text(encoding="utf-8").splitlines()))
    assert legend[2] == ["2", "'=green", "#" + bytes(picture.getpalette()[6:9]).hex()]


def test_the_defaults_are_the_published_recipe(tmp_path):
    defaults = SemsegSettings()
    assert (defaults.image_size, defaults.epochs, defaults.weight_decay) == ((512, 512), 100, 4e-5)
    found = experiment(write_set(tmp_path, {"train": 3}, values=(0, 1)), width=None)
    assert float(found.schedule(RunLength(1000, 10))(500)) == pytest.approx(0.005359, abs=1e-6)
    parameters = jax.tree.leaves(nnx.state(found.model(nnx.Rngs(0)), nnx.Param))
    assert sum(x.size for x in parameters) == 13_396_418


@pytest.mark.external
def test_the_unet_equals_pytorchs_on_sides_that_do_not_divide():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    model = UNet(3, 4, nnx.Rngs(0))
    images = np.random.default_rng(0).integers(0, 256, (3, 37, 50, 3), np.uint8)

    def conv(layer, x):
        kernel, bias = (torch.tensor(np.asarray(p[...])) for p in (layer.kernel, layer.bias))
        return functional.conv2d(x, kernel.permute(3, 2, 0, 1), bias, padding=1)

    def double(stage, x):
        for layer in stage.convs:
            x = functional.batch_norm(conv(layer, x), None, None, training=True).relu()
        return x

    maps = [double(model.backbone[0], (torch.tensor(images).permute(0, 3, 1, 2) / 255 - 0.5) / 0.5)]
    for stage in model.backbone[1:]:
        maps.append(double(stage, functional.max_pool2d(maps[-1], 2)))
    x = maps.pop()
    for stage in model.decoder:
        skip = maps.pop()
        x = double(
            stage, torch.cat([functional.interpolate(x, skip.shape[2:], mode="bilinear", align_corners=True), skip], 1)
        )

    ours = nnx.jit(UNet.__call__)(model, images)
    np.testing.assert_allclose(ours, conv(model.head, x).permute(0, 2, 3, 1), atol=1e-4)
