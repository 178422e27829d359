import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpar
from experiments.cifar.data import Examples
from experiments.cifar.experiment import Cifar
from experiments.cifar.readers import find_splits
from experiments.cifar.settings import CifarSettings
from experiments.shared.splits import hold_out
from tests.experiments.cifar.files import random_images, write_batch, write_folders, write_idx

NAMES = ["zebra", "ant", "bee"]
COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}


def contents(split):
    images, labels = zip(*map(split.read, range(len(split.names))), strict=True)
    return np.stack(images), list(labels)


def labels_of(data):
    return [int(data[row]["label"]) for row in range(len(data))]


@pytest.mark.parametrize("suffix", ["", ".bin"])
def test_cifar10_as_distributed(tmp_path, suffix):
    folder, images = tmp_path / "cifar-10-batches", random_images(5)
    write_batch(folder / f"data_batch_1{suffix}", images[:2], [2, 0])
    write_batch(folder / f"data_batch_2{suffix}", images[2:4], [1, 1])
    write_batch(folder / f"test_batch{suffix}", images[4:], [0])
    (folder / "batches.meta").write_bytes(pickle.dumps({b"label_names": [name.encode() for name in NAMES]}))
    (folder / "batches.meta.txt").write_text("\r\n".join(NAMES) + "\r\n\r\n", encoding="utf-8-sig")
    archive = shutil.make_archive(tmp_path / "cifar", "gztar", tmp_path, folder.name)

    for location in (folder, tmp_path, archive):
        splits = find_splits(str(location))
        np.testing.assert_equal(contents(splits["train"]()), (images[:4], [2, 0, 1, 1]))
        np.testing.assert_equal(contents(splits["test"]()), (images[4:], [0]))
        assert splits["test"]().classes == NAMES


@pytest.mark.parametrize("suffix", ["", ".bin"])
def test_cifar100_gives_fine_labels_and_superclasses(tmp_path, suffix):
    images = random_images(4)
    write_batch(tmp_path / f"train{suffix}", images, [2, 0, 1, 2], coarse=[7, 7, 4, 7])
    (tmp_path / "meta").write_bytes(pickle.dumps({"fine_label_names": NAMES}))
    (tmp_path / "fine_label_names.txt").write_text("\n".join(NAMES))

    split = find_splits(str(tmp_path))["train"]()

    np.testing.assert_equal(contents(split), (images, [2, 0, 1, 2]))
    assert (split.classes, split.superclasses()) == (NAMES, [7, 4, 7])


def test_bad_batches_are_named(tmp_path):
    (tmp_path / "batches.meta.txt").write_text("\n".join(NAMES))
    write_batch(tmp_path / "test_batch.bin", random_images(2), [0, 3])
    with pytest.raises(jaxpar.InputError, match=r"Image 1 of .*test_batch.bin has the label 3, outside the 3 classes"):
        find_splits(str(tmp_path))["test"]()

    (tmp_path / "test_batch.bin").write_bytes(bytes(4000))
    with pytest.raises(jaxpar.InputError, match=r"test_batch.bin is empty or cut short"):
        find_splits(str(tmp_path))["test"]()

    (tmp_path / "test_batch").write_bytes(pickle.dumps({"data": np.zeros((2, 3072), np.uint8), "labels": [0]}))
    with pytest.raises(jaxpar.InputError, match="test_batch is not a CIFAR batch"):
        find_splits(str(tmp_path))["test"]()


@pytest.mark.parametrize(
    ("ending", "compress"), [("-idx{}-ubyte", False), ("-idx{}-ubyte.gz", True), (".idx{}-ubyte.gz", False)]
)
def test_idx_files(tmp_path, ending, compress):
    grey = random_images(3)[:, :5, :7, 0]
    write_idx(tmp_path / f"t10k-images{ending.format(3)}", grey, compress)
    write_idx(tmp_path / f"t10k-labels{ending.format(1)}", np.array([1, 2, 0]), compress)

    split = find_splits(str(tmp_path))["test"]()

    np.testing.assert_equal(contents(split), (np.stack([grey] * 3, axis=-1), [1, 2, 0]))
    assert labels_of(Examples(split, NAMES)) == [1, 2, 0]
    with pytest.raises(jaxpar.InputError, match="label 2, outside the 2 classes"):
        Examples(split, ["0", "1"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "no file of labels"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "Can't read .*train-labels"),
        (lambda path: path.write_text("<html>"), "train-labels.* is not an IDX file"),
        (lambda path: path.write_bytes(b"\0\0\x08\x01\0\0\0\x03\0"), "train-labels.* cut short"),
        (lambda path: write_idx(path, np.zeros(2)), "3 images, but .* 2 labels"),
        (lambda path: write_idx(path, np.zeros(0)), "is empty"),
    ],
)
def test_bad_idx_files_are_named(tmp_path, damage, message):
    write_idx(tmp_path / "train-images-idx3-ubyte", np.zeros((3, 4, 4)))
    write_idx(tmp_path / "train-labels-idx1-ubyte.gz", np.zeros(3), compress=True)
    damage(tmp_path / "train-labels-idx1-ubyte.gz")

    with pytest.raises(jaxpar.InputError, match=message):
        find_splits(str(tmp_path))["train"]()


def test_folders_in_an_archive_with_clutter_and_a_class_missing_from_val(tmp_path):
    write_folders(tmp_path / "packed/top/train", COLOURS, 2)
    write_folders(tmp_path / "packed/top/val", {"red": COLOURS["red"]}, 1)
    write_folders(tmp_path / "packed/__MACOSX", {"top": 0}, 1)

    experiment = Cifar(CifarSettings(data=shutil.make_archive(tmp_path / "a", "zip", tmp_path / "packed")))

    assert experiment.facts == {"classes": ["blue", "green", "red"]}
    assert labels_of(experiment.train_data()) == [0, 0, 1, 1, 2, 2]
    assert labels_of(experiment.val_data()) == labels_of(experiment.test_data()) == [2]


def test_a_folder_that_holds_only_the_archive(tmp_path):
    write_folders(tmp_path / "packed/train", COLOURS, 2)
    shutil.make_archive(tmp_path / "data/colours", "gztar", tmp_path / "packed")
    assert Cifar(CifarSettings(data=str(tmp_path / "data"))).facts["classes"] == ["blue", "green", "red"]


def test_a_class_may_be_called_train(tmp_path):
    write_folders(tmp_path, {"bus": 0, "train": 255}, 1)

    assert find_splits(str(tmp_path))["train"]().classes == ["bus", "train"]


def test_a_class_that_training_lacks_is_named(tmp_path):
    write_folders(tmp_path / "train", COLOURS, 1)
    write_folders(tmp_path / "val", {"grey": 128}, 1)

    with pytest.raises(jaxpar.InputError, match="val has the class 'grey'"):
        Cifar(CifarSettings(data=str(tmp_path))).val_data()


def test_checkpoints_are_not_ranked_on_the_test_split(tmp_path):
    write_folders(tmp_path / "train", COLOURS, 10)
    write_folders(tmp_path / "test", COLOURS, 2)
    experiment = Cifar(CifarSettings(data=str(tmp_path), augment="none", image_size=8))

    data = experiment.train_data(), experiment.val_data(), experiment.test_data()
    pictures = [{part[row]["image"].tobytes() for row in range(len(part))} for part in data]

    assert [len(part) for part in pictures] == [27, 3, 6]
    assert len(set.union(*pictures)) == 36


def test_an_unsplit_folder_is_scored_on_its_held_out_part_and_another_whole(tmp_path):
    write_folders(tmp_path / "own", COLOURS, 10)
    write_folders(tmp_path / "other", COLOURS, 4)
    trained = Cifar(CifarSettings(data=str(tmp_path / "own")))

    def test_data(name):
        return Cifar(CifarSettings(data=str(tmp_path / name)), trained.facts).test_data()

    np.testing.assert_equal(list(test_data("own")), list(trained.val_data()))
    assert (len(test_data("own")), len(test_data("other"))) == (3, 12)


@given(st.integers(2, 300), st.floats(0.001, 0.9))
def test_holding_out_leaves_two_parts_that_share_nothing(count, fraction):
    train, val = hold_out(count, fraction)

    assert train and val and sorted(train + val) == list(range(count))
    assert abs(len(val) - count * fraction) <= 1
