import numpy as np
import pytest
from PIL import Image

import jaxpar
from experiments.semseg import generate
from experiments.semseg.masks import read_mask
from tests.experiments.semseg.datasets import experiment, mask_path, save, write_set
from tests.experiments.shared.commands import refusal
from tests.experiments.shared.resnets import random_tensors, save_tensors

VALUES = np.array([[0, 1, 2], [255, 2, 0]], np.uint8)


@pytest.fixture
def root(tmp_path):
    return write_set(tmp_path / "set", {"train": 3, "val": 2})


def with_palette(values):
    image = Image.fromarray(values)
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    return image


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGB", "RGBA", "I;16", "F"])
def test_masks_are_read_as_stored(tmp_path, mode):
    image = with_palette(VALUES) if mode == "P" else Image.fromarray(VALUES).convert(mode)
    image.save(tmp_path / "mask", "TIFF" if mode == "F" else "PNG")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask"), VALUES)


def test_a_one_bit_mask_holds_0_and_1(tmp_path):
    Image.fromarray(VALUES > 0).save(tmp_path / "mask.png")
    assert read_mask(tmp_path / "mask.png").tolist() == [[0, 1, 1], [1, 1, 0]]


@pytest.mark.parametrize(
    ("name", "image", "cause"),
    [
        ("a.jpg", Image.fromarray(VALUES), "is a JPEG"),
        ("a.png", with_palette(VALUES).convert("RGB"), "holds colours"),
        ("a.tif", Image.fromarray(VALUES.astype(np.float32) / 2), "whole numbers"),
    ],
)
def test_masks_that_hold_no_labels_are_refused(tmp_path, name, image, cause):
    image.save(tmp_path / name)
    with pytest.raises(jaxpar.InputError, match=f"{name}.*{cause}"):
        read_mask(tmp_path / name)


@pytest.mark.parametrize("classes", [None, 2])
def test_black_and_white_masks_are_refused_with_advice_that_works(tmp_path, caplog, classes):
    root = write_set(tmp_path, {"train": 1, "val": 1}, values=(0, 255))
    with pytest.raises(jaxpar.InputError, match="--remap 255=1"):
        experiment(root, classes=classes)
    assert set(experiment(root, classes=classes, remap=("255=1",)).train_data()[0]["mask"].flat) == {0, 1}
    assert "never" not in caplog.text


def test_classes_come_from_the_masks_the_flag_or_the_class_list(root):
    assert experiment(root).facts["classes"] == ["0", "1", "2"]
    assert experiment(root, classes=4).facts["labels"] == [0, 1, 2, 3]
    (root / "labels.txt").write_text("ciel\nvoie ferrée\n木\nunused\n", encoding="utf-8")
    assert experiment(root, classes=4).facts["classes"] == ["ciel", "voie ferrée", "木", "unused"]
    with pytest.raises(jaxpar.InputError, match=r"'ciel' in line 1 .* may be a header or a class"):
        experiment(root)


def test_an_ignore_label_among_the_classes_gets_no_output(root):
    found = experiment(root, ignore_label=0, remap=("255=0", "1=2", "2=1"))
    assert found.facts["labels"] == [1, 2]
    assert found.numbering(VALUES, root).tolist() == [[255, 1, 0], [255, 0, 255]]


def test_an_image_and_its_mask_are_mirrored_together(root):
    seen = set()
    data = experiment(root, image_size=(20, 28)).train_data()
    for seed in range(8):
        example = data.transform(data.source[0], np.random.default_rng(seed))
        assert example["image"].dtype == example["mask"].dtype == np.uint8
        np.testing.assert_array_equal(example["image"].argmax(-1), example["mask"])
        seen.add(example["mask"].tobytes())
    assert len(seen) == 2


@pytest.mark.parametrize(("split", "flags"), [("val", []), ("train", ["--classes", 3])])
def test_a_label_past_the_classes_is_refused_before_training(root, capsys, split, flags):
    save(mask_path(root, split, 1), np.full((45, 33), 7))
    message = refusal(capsys, "semseg", "--data", root, *flags)
    assert f"{mask_path(root, split, 1)} holds the value 7" in message and "--ignore-label 7" in message


def test_a_mask_of_another_size_is_an_error(root):
    save(mask_path(root, "val", 0), np.zeros((10, 14)))
    with pytest.raises(jaxpar.InputError, match=r"masks/val é/写真 0.png is 14 x 10, but .* is 28 x 20"):
        experiment(root).val_data()[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("images/a.png", "Give an image and then its mask"),
        ("a.png b.png c.png", "3 cells"),
        ("images/gone.png masks/gone.png", "doesn't exist"),
        ("images/val é/写真 0.png images/val é/写真 0.png", "the same file"),
    ],
)
def test_a_faulty_line_is_named(root, capsys, line, cause):
    with (root / "train_list.txt").open("a", encoding="utf-8") as file:
        file.write(f"\n{line}\n")
    message = refusal(capsys, "semseg", "--data", root)
    assert f"line 5 of {root / 'train_list.txt'}" in message and cause in message


def test_a_test_list_without_masks_serves_predict_alone(root):
    (root / "test_list.txt").write_text("images\\train é\\写真 2.png\n", encoding="utf-8")
    found = experiment(root)
    assert len(found.test_data()) == 2
    assert found.layout.to_predict(root / "out")[1] == ["images/train é/写真 2.png"]


def test_a_lone_list_has_a_tenth_held_out(tmp_path):
    found = experiment(write_set(tmp_path, {"train": 10}) / "train_list.txt")
    assert (len(found.train_data()), len(found.val_data()), len(found.test_data())) == (9, 1, 1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--remap", "255"], "pairs like 255=1"),
        (["--remap", "1=2", "1=0"], "twice"),
        (["--remap", "0=255", "1=255", "2=255"], "Every pixel"),
        (["--ignore-label", "2"], "holds the value 255"),
        (["--image-size", "8", "64"], "16 or more"),
        (["--classes", "1"], "from 2 to 255"),
        (["--val-list", "gone.txt"], "gone.txt"),
    ],
)
def test_bad_flags(root, capsys, flags, cause):
    assert cause in refusal(capsys, "semseg", "--data", root, *flags)


def test_pretrained_weights_choose_the_resnet(root, capsys):
    weights = save_tensors(root / "model.safetensors", random_tensors(depth=2))
    assert (experiment(root).facts["arch"], experiment(root, weights=weights).facts["arch"]) == ("unet", "resnet18")
    assert "for the ResNets" in refusal(capsys, "semseg", "--data", root, "--weights", weights, "--arch", "unet")


def test_a_folder_without_lists_is_refused(root, capsys):
    assert "has no list like train_list.txt" in refusal(capsys, "semseg", "--data", root / "images")


def test_the_generator_writes_a_usable_set_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(generate, "SPLITS", {"train": 4, "val": 1})
    generate.main(tmp_path)
    assert experiment(tmp_path).facts["classes"] == list(generate.CLASSES)
    with pytest.raises(SystemExit, match="2"):
        generate.main(tmp_path)


@pytest.mark.external
def test_camvid(real_data):
    found = experiment(real_data / "camvid/camvid.tar.gz", ignore_label=11)
    assert found.facts["labels"] == list(range(11))
    assert (len(found.train_data()), len(found.val_data()), len(found.test_data())) == (80, 15, 25)
    mask = np.asarray(Image.open(found.splits["test"].masks[0]))
    assert found.test_data()[0]["counts"].sum((0, 1)).tolist() == np.bincount(mask.ravel())[:11].tolist()
