"""Which of a folder's files are read for which split, and that all others are named."""

import json
import logging

import pytest

import jaxpar
from experiments.cifar.readers import find_splits
from experiments.imagenet.experiment import Imagenet
from experiments.imagenet.settings import ImagenetSettings
from experiments.lm.data import corpus
from experiments.partseg.experiment import Partseg
from experiments.partseg.settings import PartsegSettings
from experiments.regions.experiment import Regions
from experiments.regions.generate import write_scenes
from experiments.regions.settings import RegionsSettings
from experiments.reid.generate import write_people
from experiments.reid.market import read_people
from experiments.text.columns import Chosen, open_table
from experiments.text.data import find_tables
from tests.data.files import write_parquet
from tests.experiments.cifar.files import random_images, write_batch, write_folders
from tests.experiments.partseg.datasets import write_dataset
from tests.experiments.semseg import datasets as semseg
from tests.experiments.video import datasets as video


def write(root, names):
    """Each file's two texts are its own name."""
    for name in names:
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            write_parquet(path, [{"text": path.name}] * 2)
        elif path.suffix == ".jsonl":
            path.write_text(f"{json.dumps({'text': path.name})}\n" * 2)
        else:
            path.write_text("text\n" * (path.suffix == ".csv") + f"{path.name}\n" * 2)


def named_as_left_out(caplog):
    lines = (message.partition(": ")[2] for message in caplog.messages if message.startswith("Left out"))
    return {name for line in lines for name in line.removesuffix(".").split(", ")}


def read_by_lm(root):
    found = corpus(str(root), None, None, None)
    return [{document["text"] for document in split} for split in (found.train(), found.test(None))]


def read_by_text(root):
    found = find_tables(str(root), None)
    return [{row.cells[0] for row in open_table(found[split], Chosen()).rows()} for split in ("train", "test")]


@pytest.mark.parametrize("read", [read_by_lm, read_by_text])
@pytest.mark.parametrize(
    ("train", "test", "left_out"),
    [
        (["train_test_split/train.parquet"], "train_test_split/test.parquet", []),
        (["train_test_split/train.jsonl"], "train_test_split/test.jsonl", []),
        (["train-0.parquet"], "test-0.parquet", ["unsupervised-0.parquet", "README.txt", "LICENSE.txt"]),
        (["trainset.jsonl"], "testData.jsonl", ["LICENSE-MIT.txt", "README.en.txt", "eval.jsonl"]),
        (["train.csv"], "test.parquet", ["train.xlsx", "old"]),
        (["train-0.jsonl", "train-1.jsonl"], "test.jsonl", []),
    ],
)
def test_each_file_goes_to_its_own_split_or_is_named(tmp_path, caplog, read, train, test, left_out):
    write(tmp_path, [*train, test, *left_out])
    with caplog.at_level(logging.INFO, "jaxpar.experiments"):
        assert read(tmp_path) == [{name.split("/")[-1] for name in names} for names in (train, [test])]
    assert f"train: {tmp_path / train[0]}" in caplog.text and f"test: {tmp_path / test}" in caplog.text
    assert named_as_left_out(caplog) == set(left_out)


@pytest.mark.parametrize("read", [read_by_lm, read_by_text])
@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train.txt", "extra.jsonl"], "extra.jsonl names no split"),
        (["train/0.parquet", "train/_delta_log/0.json"], "is a Delta"),
        (["train_test.parquet"], "names the splits test and train"),
        (["test/train-0.parquet"], "names the splits test and train"),
        (["train.csv", "train.parquet"], "train.csv and .*train.parquet"),
        (["train_a.csv", "train_b.parquet"], "train_a.csv and .*train_b.parquet"),
    ],
)
def test_a_file_of_doubtful_split_is_refused(tmp_path, read, names, cause):
    write(tmp_path, names)
    with pytest.raises(jaxpar.InputError, match=cause):
        read(tmp_path)


def test_links_are_followed_and_each_file_is_read_once(tmp_path):
    write(tmp_path, ["elsewhere/v2.jsonl", "data/test.jsonl"])
    (tmp_path / "elsewhere/latest.jsonl").symlink_to("v2.jsonl")
    (tmp_path / "data/train").symlink_to("../elsewhere")
    assert [document["text"] for document in corpus(str(tmp_path / "data"), None, None, None).train()] == [
        "v2.jsonl"
    ] * 2


def class_folders(root):
    for split in ("train", "dev"):
        write_folders(root / split, {"black": 0, "white": 255}, 1)


def batches(root):
    for name in ("data_batch_1.bin", "test_batch.bin"):
        write_batch(root / name, random_images(2), [0, 1])


TWO = {"train": 2, "test": 2}
# How to write each kind of data, how to open it, and a stray file deep inside it.
KINDS = {
    "batches": (batches, lambda root: find_splits(str(root)), "data_batch_10.bin"),
    "cifar": (class_folders, lambda root: find_splits(str(root)), "stray.png"),
    "imagenet": (class_folders, lambda root: Imagenet(ImagenetSettings(data=str(root))), "stray.png"),
    "partseg": (write_dataset, lambda root: Partseg(PartsegSettings(data=str(root))), "100060/stray.txt"),
    "regions": (
        lambda root: write_scenes(root, TWO),
        lambda root: Regions(RegionsSettings(data=str(root))),
        "images/stray.png",
    ),
    "reid": (lambda root: write_people(root, 2), lambda root: read_people(root, "train"), "stray.jpg"),
    "semseg": (lambda root: semseg.write_set(root, TWO), semseg.experiment, "images/train é/stray.png"),
    "video": (lambda root: video.write_fades(root, TWO), video.experiment, "frames/stray.mp4"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_reader_tells_its_splits_and_names_just_what_it_leaves_out(tmp_path, caplog, kind):
    write_data, open_data, stray = KINDS[kind]
    write_data(tmp_path)
    write(tmp_path, ["more/a.txt", stray])

    with caplog.at_level(logging.INFO, "jaxpar.experiments"):
        open_data(tmp_path)

    assert f"train: {tmp_path}/" in caplog.text
    assert named_as_left_out(caplog) - {"recipe.toml"} == {"more", stray}
