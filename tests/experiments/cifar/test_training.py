import csv
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from experiments.cifar.experiment import Cifar
from experiments.cifar.settings import CifarSettings
from tests.experiments.cifar.files import random_images, write_batch, write_folders
from tests.experiments.shared.commands import refusal, run, snapshot

COLOURS = {"bleu foncé": (0, 0, 128), "red": (255, 0, 0), "緑": (0, 255, 0)}
TINY = ["--arch", "convmixer", "--width", 4, "--depth", 1, "--image-size", 8, "--devices", 1]


def flat_weights(model):
    leaves = jax.tree.leaves(nnx.state(model, (nnx.Any(nnx.Param, nnx.BatchStat))))
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "classes", "topologies"),
    [
        ({"arch": "convmixer", "depth": 1}, 3, [(3, "pmap")]),
        pytest.param({"arch": "resnet", "depth": 8}, 3, [(3, "sharded"), (8, "fsdp")], marks=pytest.mark.exhaustive),
        pytest.param(
            {"arch": "convmixer", "depth": 1, "tree": "cifar10"}, 10, [(4, "sharded")], marks=pytest.mark.exhaustive
        ),
    ],
)
def test_one_device_and_several_agree_with_a_padded_last_batch(options, classes, topologies):
    experiment = Cifar(CifarSettings(width=2, **options), {"classes": list(map(str, range(classes)))})
    model = experiment.model(nnx.Rngs(0))
    data = {"image": random_images(11)[:, :8, :8], "label": np.arange(11) % classes}

    def trained(devices, strategy):
        trainer = jaxpar.Trainer(
            model, optax.sgd(0.05), experiment.loss, batch_size=8, devices=devices, strategy=strategy, quiet=True
        )
        trainer.fit(data, epochs=3)
        return flat_weights(trainer.model)

    expected = trained(1, "sharded")
    assert np.abs(expected - flat_weights(model)).max() > 0.01
    for topology in topologies:
        np.testing.assert_allclose(trained(*topology), expected, atol=1e-5)


def test_train_eval_and_predict_on_class_folders(tmp_path, capsys, monkeypatch):
    write_folders(tmp_path / "my data/train", COLOURS, 12)
    write_folders(tmp_path / "my data/test", COLOURS, 3)
    out = tmp_path / "run"
    monkeypatch.chdir(tmp_path)
    train = ["cifar", "--data", "my data", "--out", "run", *TINY, "--augment", "light", "--batch-size", 8]

    metrics = run(capsys, *train, "--epochs", 13, "--learning-rate", 0.05)

    assert (metrics["accuracy"], metrics["examples"]) == (1, 9)
    assert 10 <= len([path for path in (out / "checkpoints").iterdir() if path.is_dir()]) <= 12

    (tmp_path / "my data/train/red").rename(tmp_path / "my data/train/rouge")
    assert "other data" in refusal(capsys, *train)

    # From another folder, and with the training split gone.
    shutil.rmtree(tmp_path / "my data/train")
    monkeypatch.chdir(tmp_path / "my data")
    before = snapshot(out)
    assert run(capsys, "cifar", "eval", "--out", out, "--checkpoint", "latest", "--devices", 1) == metrics

    (tmp_path / "new").mkdir()
    shutil.copy("test/緑/0.png", tmp_path / "new/a é.png")
    shutil.copy("test/bleu foncé/0.png", tmp_path / "new/c.png")
    (tmp_path / "new/b.png").touch()
    predict = ["cifar", "predict", "--out", out, "--checkpoint", "latest", "--devices", 1, "--data", tmp_path / "new"]
    message = refusal(capsys, *predict)
    assert "b.png" in message and "--skip-unreadable" in message

    summary = run(capsys, *predict, "--skip-unreadable", 1, "--predictions", tmp_path / "p")
    assert (summary["examples"], summary["skipped"]) == (2, 1)
    with (tmp_path / "p/predictions.csv").open(encoding="utf-8") as file:
        rows = [(row["example"], row["class"]) for row in csv.DictReader(file)]
    assert rows == [("a é.png", "緑"), ("b.png", ""), ("c.png", "bleu foncé")]
    assert snapshot(out) == before


@pytest.mark.slow
def test_a_superclass_tree_learns_and_is_rebuilt_from_the_run(tmp_path, capsys):
    colours = np.uint8([[255, 0, 0], [0, 0, 255], [255, 255, 0]])
    labels = [0, 1, 2] * 8
    images = colours[labels][:, None, None] // 2 + random_images(24) // 4
    for name in ("train.bin", "test.bin"):
        write_batch(tmp_path / "data" / name, images, labels, coarse=[label % 2 for label in labels])
    flags = "--tree superclasses --augment none --mix-alpha 0 --val-fraction 0 --steps 60 --learning-rate 0.05"
    flags += " --precision float32 --save-every-epochs 100"

    metrics = run(capsys, "cifar", "--data", tmp_path / "data", "--out", tmp_path / "run", *TINY, *flags.split())

    assert metrics["accuracy"] == 1
    (tmp_path / "data/train.bin").unlink()
    assert run(capsys, "cifar", "eval", "--out", tmp_path / "run", "--devices", 1) == metrics


@pytest.mark.slow
def test_a_run_keeps_the_tree_of_its_file(tmp_path, capsys):
    write_folders(tmp_path / "data", COLOURS, 10)
    tree, out = tmp_path / "tree.json", tmp_path / "run"
    command = ["cifar", "--data", tmp_path / "data", "--out", out, "--tree", tree, "--steps", 1, *TINY]
    tree.write_text('{"cold": ["bleu foncé", "緑"], "warm": ["red"]}', encoding="utf-8")

    metrics = run(capsys, *command)

    assert jaxpar.read_config(out)["metadata"]["facts"]["tree nodes"] == [[[0, 2], [1]], [[0], [2]]]
    tree.write_text("[0, [1, 2]]")
    assert "tree nodes" in refusal(capsys, *command)
    tree.unlink()
    assert run(capsys, "cifar", "eval", "--out", out, "--devices", 1, "--checkpoint", "latest") == metrics


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ([], "data"),
        (["train"], "holds no images"),
        (["train/cat/a.png"], "only the class 'cat'"),
        (["a.png"], "no class folders"),
        (["test/cat/a.png"], "no training split"),
    ],
)
def test_unusable_data_is_explained(tmp_path, capsys, folders, message):
    for path in (tmp_path / "data" / name for name in folders):
        path.parent.mkdir(parents=True)
        path.touch() if path.suffix else path.mkdir()

    assert message in refusal(capsys, "cifar", "--data", tmp_path / "data", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.external
def test_learns_on_real_images(real_data, capsys):
    flags = "--depth 8 --width 8 --epochs 2 --learning-rate 0.01 --augment light --precision float32 --devices 1"

    metrics = run(capsys, "cifar", "--data", real_data / "cifar10/cifar10.tar.gz", *flags.split())

    assert metrics["accuracy"] > 0.2 and metrics["examples"] == 1000
