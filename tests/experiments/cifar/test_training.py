import csv
import json
import shutil

import pytest
from flax import nnx

from experiments.cifar.experiment import Cifar
from experiments.cifar.settings import CifarSettings
from tests.experiments.cifar.files import random_images, write_batch, write_folders
from tests.experiments.shared.commands import refusal, run, snapshot

COLOURS = {"bleu foncé": (0, 0, 128), "red": (255, 0, 0), "緑": (0, 255, 0)}
TINY = ["--arch", "convmixer", "--width", 4, "--depth", 1, "--image-size", 8, "--devices", 1]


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


def test_a_superclass_tree_is_built_from_the_facts_alone(tmp_path):
    for name in ("train.bin", "test.bin"):
        write_batch(tmp_path / name, random_images(3), [0, 1, 2], coarse=[0, 1, 0])
    options = {"tree": "superclasses", "arch": "convmixer", "width": 4, "depth": 1}
    facts = Cifar(CifarSettings(data=str(tmp_path), **options)).facts

    assert Cifar(CifarSettings(**options), facts).model(nnx.Rngs(0)).branches == ((0, 2), (1,), (0,), (2,))


def test_a_trees_file_is_needed_only_to_find_the_facts(tmp_path):
    write_folders(tmp_path / "data", COLOURS, 10)
    (tree := tmp_path / "tree.json").write_text('{"cold": ["bleu foncé", "緑"], "warm": ["red"]}', encoding="utf-8")
    settings = CifarSettings(data=str(tmp_path / "data"), tree=str(tree), arch="convmixer", width=4, depth=1)
    facts = json.loads(json.dumps(Cifar(settings).facts))
    tree.unlink()

    assert facts["tree nodes"] == [[[0, 2], [1]], [[0], [2]]]
    assert Cifar(settings, facts).model(nnx.Rngs(0)).branches == ((0, 2), (1,), (0,), (2,))
