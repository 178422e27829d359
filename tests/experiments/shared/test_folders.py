import logging
import unicodedata

import pytest

import jaxpar
from experiments.shared.folders import below_top_folders, class_numbers, images_by_class, list_images
from experiments.shared.images import read_image
from experiments.shared.splits import class_splits, split_folders


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_clutter_is_ignored_and_names_are_kept(tmp_path):
    touch(tmp_path, "猫 noir/b.JPEG", "猫 noir/deeper/é a.png", "ant/a.jpg")
    touch(tmp_path, ".DS_Store", "ant/Thumbs.db", "ant/._a.jpg", "ant/.ipynb_checkpoints/a.jpg", "ant/notes.txt")
    touch(tmp_path, "__MACOSX/ant/a.jpg", ".ipynb_checkpoints/a.jpg", "documents/readme.md")

    assert list(images_by_class(tmp_path)) == [("ant", ["a.jpg"]), ("猫 noir", ["b.JPEG", "deeper/é a.png"])]


def test_links_are_followed_but_not_in_circles(tmp_path):
    touch(tmp_path, "here/a.png", "elsewhere/b.png")
    (tmp_path / "here/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "here/loop").symlink_to(tmp_path / "here")

    assert list_images(tmp_path / "here") == [tmp_path / "here/a.png", tmp_path / "here/link/b.png"]


def test_split_folders_go_by_any_usual_name(tmp_path):
    touch(tmp_path, "Training/a", "valid/a", "extra/a")
    assert split_folders(tmp_path) == {"train": tmp_path / "Training", "val": tmp_path / "valid"}

    touch(tmp_path, "val/a")
    with pytest.raises(jaxpar.InputError, match="both look like the val split"):
        split_folders(tmp_path)


def test_classes_keep_their_training_numbers():
    assert class_numbers(["ant", unicodedata.normalize("NFD", "émeu")], ["ant", "bee", "émeu"], "val") == [0, 2]
    with pytest.raises(jaxpar.InputError, match="val has the class 'wasp'"):
        class_numbers(["ant", "wasp"], ["ant", "bee"], "val")


def test_every_file_that_is_left_out_is_counted(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("jaxpar"), "propagate", True)
    touch(tmp_path, "ant/a.jpg", "ant/a.dcm", "ant/b.dcm", "ant/deep/c.nii", "bee/d.nii", "bee/IM01", "loose.jpg")

    assert dict(images_by_class(tmp_path)) == {"ant": ["a.jpg", "b.dcm"]}
    assert "Left out 5 of" in caplog.text and "loose.jpg, a.dcm, c.nii, IM01, d.nii" in caplog.text
    touch(tmp_path, *(f"bee/{number}.nii" for number in range(20)))
    assert len(list_images(tmp_path)) == 3 and "Left out 24 of" in caplog.text and "13 more .nii" in caplog.text


def test_a_class_called_train_is_no_split(tmp_path):
    touch(tmp_path, "bus/a.jpg", "train/a.jpg")

    assert class_splits(tmp_path) == {"train": tmp_path}


def test_top_folders_are_passed_but_not_in_circles(tmp_path):
    touch(tmp_path, "data/top/inner/train/a.jpg", "data/__MACOSX/top/._a.jpg", "circle/.keep")
    (tmp_path / "circle/again").symlink_to(tmp_path / "circle")

    assert below_top_folders(tmp_path / "data", split_folders) == tmp_path / "data/top/inner"
    assert below_top_folders(tmp_path / "circle", split_folders) == tmp_path / "circle"


def test_a_phones_photos_are_not_silently_left_out(tmp_path):
    (tmp_path / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")

    (photo,) = list_images(tmp_path)

    with pytest.raises(jaxpar.InputError, match=r"IMG_1\.HEIC.*Convert it to JPEG"):
        read_image(photo)


def test_split_folders_with_longer_names_are_not_taken_for_classes(tmp_path):
    touch(tmp_path, "a/seg_train/cat/1.jpg", "a/seg_test/cat/2.jpg", "a/seg_pred/3.jpg")
    touch(tmp_path, "b/bullet train/1.jpg", "b/test tube/2.jpg")

    assert class_splits(tmp_path / "a") == {"train": tmp_path / "a/seg_train", "test": tmp_path / "a/seg_test"}
    assert class_splits(tmp_path / "b") == {"train": tmp_path / "b"}
