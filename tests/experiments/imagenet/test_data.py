import json
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import jaxpar
from experiments.imagenet import files
from experiments.imagenet.experiment import Imagenet
from experiments.imagenet.files import ImageFiles
from experiments.imagenet.pretrained import read_index
from experiments.imagenet.settings import ImagenetSettings
from experiments.shared.experiment import RunLength
from tests.experiments.cifar.files import write_folders
from tests.experiments.shared.commands import refusal
from tests.experiments.shared.resnets import random_tensors, save_tensors

GREYS = {"a": 0, "b é": 120, "猫": 240}


def labels_of(data):
    return [int(data[index]["label"]) for index in range(len(data))]


def pretrained(data, weights, **settings):
    experiment = Imagenet(ImagenetSettings(data=str(data), weights=weights, image_size=8, **settings), {})
    experiment.facts = experiment.pretrained_facts()
    return experiment


def test_an_archive_with_top_folders_clutter_a_missing_class_and_a_loose_test_split(tmp_path):
    top = tmp_path / "packed/ILSVRC/Data"
    write_folders(top / "train", GREYS, 2)
    write_folders(top / "val", {"猫": 240}, 1)
    write_folders(top, {"test": 0}, 3)
    for clutter in ".DS_Store", "train/a/Thumbs.db", "train/a/._0.png", "train/.ipynb_checkpoints/0.png":
        (top / clutter).parent.mkdir(exist_ok=True)
        (top / clutter).touch()
    (tmp_path / "packed/__MACOSX").mkdir()
    archive = shutil.make_archive(tmp_path / "my data", "zip", tmp_path / "packed")

    experiment = Imagenet(ImagenetSettings(data=archive, image_size=5))

    assert experiment.facts["classes"] == list(GREYS)
    train = experiment.train_data()
    assert labels_of(train) == [0, 0, 1, 1, 2, 2]
    assert (train[2]["image"].shape, train[2]["image"].dtype) == ((5, 5, 3), np.uint8)
    assert train[2]["image"].mean() == pytest.approx(120, abs=20)
    assert labels_of(experiment.val_data()) == labels_of(experiment.test_data()) == [2]
    assert list(files.unlabelled(experiment.root).names) == ["0.png", "1.png", "2.png"]


def test_training_views_vary_and_flip_and_evaluation_keeps_the_centre(tmp_path):
    ramp = np.tile(np.arange(0, 256, 4, np.uint8), (32, 1))
    for folder in "train/a", "train/b", "val/a":
        (tmp_path / folder).mkdir(parents=True)
        for number in range(15):
            Image.fromarray(ramp).save(tmp_path / folder / f"{number}.JPEG", quality=100)
    experiment = Imagenet(ImagenetSettings(data=str(tmp_path), image_size=28))

    rows = np.array([example["image"][0, :, 0] for example in experiment.train_data()], int)

    assert len(np.unique(rows, axis=0)) > 25 and 7 < (rows[:, 0] > rows[:, -1]).sum() < 23
    np.testing.assert_allclose(experiment.val_data()[0]["image"][0, :, 0], ramp[0, 18:46], atol=1)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/"], "holds no images"),
        (["a.png"], "no class folders"),
        (["train/cat/a.png"], "only the class 'cat'"),
        (["val/cat/a.png"], "no train split"),
        (["train/a/a.png", "train/b/a.png", "val/wasp/a.png"], "has the class 'wasp'"),
        (["train/a/a.png", "train/b/a.png", "val/a.png"], "val holds images but no class folders"),
    ],
)
def test_unusable_data_is_explained(tmp_path, capsys, names, message):
    for name in names:
        path = tmp_path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch() if path.suffix else path.mkdir()

    assert message in refusal(capsys, "imagenet", "--data", tmp_path / "data", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_pretrained_outputs_are_matched_to_folders_or_refused(tmp_path):
    weights = save_tensors(tmp_path / "model/model.safetensors", random_tensors(classes=3))
    write_folders(tmp_path / "all", GREYS, 1)
    write_folders(tmp_path / "numbers", {"1": 0, "2": 0}, 1)
    write_folders(tmp_path / "some/images", {"n01": 0, "n03": 0}, 1)

    assert labels_of(pretrained(tmp_path / "all", weights).test_data()) == [0, 1, 2]
    assert labels_of(pretrained(tmp_path / "numbers", weights).test_data()) == [1, 2]
    with pytest.raises(jaxpar.InputError, match=r"2 classes and the weights have 3 outputs.*--class-index"):
        pretrained(tmp_path / "some", weights).test_data()

    index = {"0": ["n03", "ant"], "1": ["n02", "bee"], "2": ["n01", "cat"]}
    (tmp_path / "some/imagenet_class_index.json").write_text(json.dumps(index))
    (tmp_path / "model/config.json").write_text('{"pretrained_cfg": {"crop_pct": 0.95}}')
    experiment = pretrained(tmp_path / "some", weights)
    assert labels_of(experiment.test_data()) == [2, 0]
    assert (experiment.facts["classes"], experiment.facts["crop_fraction"]) == (["ant", "bee", "cat"], 0.95)


@pytest.mark.parametrize(
    "content",
    [
        b'{"1": ["n01443537", "goldfish"], "0": ["n01440764", "tench, Tinca"]}',
        b"n01440764 tench, Tinca\nn01443537 goldfish\n",
        b'synset,name\nn01440764,"tench, Tinca"\nn01443537,goldfish\n',
        "\r\n n01440764\ttench, Tinca \r\n\r\nn01443537 ; goldfish".encode("utf-8-sig"),
    ],
)
def test_class_indexes_as_people_save_them(tmp_path, content):
    (tmp_path / "index").write_bytes(content)

    assert read_index(tmp_path / "index", 2) == (["n01440764", "n01443537"], ["tench, Tinca", "goldfish"])


@pytest.mark.parametrize(
    ("text", "message"),
    [("a\nb\nc", "names 3 classes"), ('{"1": "a", "2": "b"}', "no class index"), ("a\na", "'a' more than once")],
)
def test_a_faulty_class_index_is_explained(tmp_path, text, message):
    (tmp_path / "index").write_text(text)

    with pytest.raises(jaxpar.InputError, match=message):
        read_index(tmp_path / "index", 2)


@pytest.mark.parametrize(
    ("settings", "epochs", "rates"),
    [
        ({}, 90, {0: 0, 2.5: 0.05, 5: 0.1, 29.9: 0.1, 30: 0.01, 60: 1e-3, 80: 1e-4}),
        ({"batch_size": 1024}, 9, {0.5: 0.4, 2.9: 0.4, 3: 0.04, 8: 4e-4}),
        ({"milestones": (2,), "warmup_epochs": 1}, 9, {0.5: 0.05, 1: 0.1, 8: 0.01}),
        ({"schedule": "cosine", "optimizer": "adam"}, 90, {45: 5e-4, 90: 0}),
    ],
)
def test_the_rate_follows_the_recipe_the_batch_and_the_runs_length(settings, epochs, rates):
    schedule = Imagenet(ImagenetSettings(**settings), {}).schedule(RunLength(10 * epochs, 10))

    assert {epoch: float(schedule(round(10 * epoch))) for epoch in rates} == pytest.approx(rates, abs=1e-7)


def test_a_file_name_takes_hardly_more_memory_than_its_letters(tmp_path):
    groups = ((f"n{label:08d}", [f"n{label:08d}_{n:04d}.JPEG" for n in range(1300)]) for label in range(100))
    tracemalloc.start()
    files = ImageFiles(tmp_path, groups)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()

    assert files.name(129_999) == "n00000099/n00000099_1299.JPEG" and kept < 35 * len(files)
