import csv

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from experiments.shared.experiment import RunLength
from experiments.video.model import temporal_shift
from experiments.video.settings import VideoSettings
from jaxpar.models._resnet import ARCHITECTURES, Block
from tests.experiments.shared.commands import run, snapshot
from tests.experiments.video.datasets import experiment, ramp, write_fades, write_pickle

pytestmark = pytest.mark.usefixtures("shallow")


def test_the_shift_moves_an_eighth_each_way_and_nothing_between_clips():
    x = np.broadcast_to(np.arange(1.0, 7)[:, None, None, None], (6, 1, 1, 16))
    by_channel = np.asarray(temporal_shift(x, frames=3))[:, 0, 0].T.tolist()
    assert by_channel == [[0, 1, 2, 0, 4, 5]] * 2 + [[2, 3, 0, 5, 6, 0]] * 2 + [[1, 2, 3, 4, 5, 6]] * 12


def test_the_shortcut_takes_the_unshifted_input():
    block = Block(8, 8, 1, 2, nnx.Rngs(0))
    block.layers[-1].norm.scale[...] = jnp.zeros(8)
    x = np.random.default_rng(0).random((3, 2, 2, 8), np.float32)
    np.testing.assert_array_equal(nnx.jit(lambda block: block(x, lambda y: temporal_shift(y, 3)))(block), x)


@pytest.mark.slow
def test_train_eval_and_predict(tmp_path, capsys):
    root, out = write_fades(tmp_path / "set", {"train": 8, "val": 6}), tmp_path / "run"
    train = ["video", "--data", root, "--out", out, "--arch", "resnet18", "--width", 8, "--image-size", 16]
    train += ["--frames", 3, "--devices", 1, "--batch-size", 8, "--epochs", 60, "--optimizer", "adam"]
    train += ["--learning-rate", 0.003, "--eval-every-epochs", 60, "--save-every-epochs", 60]
    trained = run(capsys, *train)
    assert (trained["top1"], trained["examples"]) == (1, 6)

    before = snapshot(out)
    # Each clip's reverse is in the other class, and without the shift all frames of the two look alike.
    assert run(capsys, "video", "eval", "--out", out, "--devices", 1, "--no-shift", "--frames", 6)["top1"] == 0.5

    (root / "frames/val 動画 2/img_00002.jpg").write_bytes(b"")
    summary = run(capsys, "video", "predict", "--out", out, "--devices", 1, "--skip-unreadable", 1)
    assert (summary["examples"], summary["skipped"]) == (5, 1)
    rows = list(csv.DictReader((tmp_path / "run-predictions/predictions.csv").read_text("utf-8").splitlines()))
    assert [row["example"] for row in rows] == [f"frames/val 動画 {number}" for number in range(6)]
    assert [row["label"] for row in rows] == ["brighter", "'=plus sombre é"] * 3
    assert [row["class"] == row["label"] for row in rows] == [True, True, False, True, True, True]

    clip = write_pickle(tmp_path / "data_batch_1", 1, ramp(42)[::-1])
    summary = run(capsys, "video", "predict", "--out", out, "--devices", 1, "--data", clip)
    assert summary["class"] == summary["label"] == "=plus sombre é"
    assert snapshot(out) == before


def test_the_defaults_are_the_published_recipe(tmp_path):
    defaults = VideoSettings()
    assert (defaults.frames, defaults.image_size, defaults.batch_size, defaults.dropout) == (8, 224, 16, 0.5)
    found, length = experiment(write_fades(tmp_path, {"train": 2})), RunLength(700, 10)
    rates = [float(found.schedule(length)(step)) for step in (0, 399, 400, 600)]
    assert rates == pytest.approx([0.01, 0.01, 0.001, 0.0001])

    optimizer, ones = found.optimizer(length), {"head": {"bias": jnp.ones(1), "kernel": jnp.ones(1)}}
    updates = optimizer.update(ones, optimizer.init(ones), ones)[0]["head"]
    assert (updates["bias"][0], updates["kernel"][0]) == pytest.approx((-0.02, -0.01 * (1 + 1e-4)), rel=1e-6)


@pytest.mark.external
def test_logits_equal_a_pytorch_resnet_with_the_shift_hooked_in(tmp_path, monkeypatch):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    monkeypatch.setitem(ARCHITECTURES, "resnet50", (3, (2, 1, 1, 1)))
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32, 64, 128, 256], depths=[2, 1, 1, 1])
    theirs = transformers.ResNetModel(config).eval()
    theirs.save_pretrained(tmp_path / "weights")

    def shift(_, inputs):
        x = inputs[0].unflatten(0, (-1, 3))
        out, eighth = x.clone(), x.shape[2] // 8
        out[:, :, : 2 * eighth] = 0
        out[:, 1:, :eighth], out[:, :-1, eighth : 2 * eighth] = x[:, :-1, :eighth], x[:, 1:, eighth : 2 * eighth]
        return out.flatten(0, 1)

    for stage in theirs.encoder.stages:
        for block in stage.layers:
            block.layer.register_forward_pre_hook(shift)
    clips = np.random.default_rng(0).integers(0, 256, (2, 3, 40, 40, 3), np.uint8)
    images = (clips.reshape(6, 40, 40, 3) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.no_grad():
        features = theirs(torch.tensor(images).float().permute(0, 3, 1, 2)).pooler_output.reshape(2, 3, -1).mean(1)

    found = experiment(write_fades(tmp_path / "set", {"train": 2}), arch=None, weights=str(tmp_path / "weights"))
    model = found.initial_model(nnx.Rngs(0))
    model.eval()
    expected = features.numpy() @ np.asarray(model.head.kernel[...])
    np.testing.assert_allclose(nnx.jit(lambda model: model(clips))(model), expected, rtol=1e-3, atol=1e-4)
