import pytest

import jaxpar
from tests.experiments.shared.commands import refusal
from tests.experiments.video.datasets import experiment, ramp, write_frames, write_pickle, write_video


def labels_of(data):
    return [int(data[row]["label"]) for row in range(len(data))]


@pytest.fixture
def ucf(tmp_path):
    for name in ("Arc/a 1", "Arc/a 2", "Bow é/b 1", "Bow é/b 2"):
        write_video(tmp_path / f"UCF-101/{name}.avi", ramp(4))
    lists = tmp_path / "ucfTrainTestlist"
    lists.mkdir()
    (lists / "classInd.txt").write_bytes("1 Arc\r\n2 Bow é\r\n".encode())
    (lists / "trainlist01.txt").write_bytes("Arc/a 1.avi 1\r\nBow é/b 1.avi 2\r\n".encode())
    (lists / "testlist01.txt").write_bytes("Bow é/b 2.avi\r\nArc/a 2.avi\r\n".encode())
    return tmp_path


@pytest.mark.parametrize("has_class_list", [True, False])
def test_ucf101(ucf, has_class_list):
    if not has_class_list:
        (ucf / "ucfTrainTestlist/classInd.txt").unlink()
    found = experiment(ucf)
    assert found.classes == {"1": "Arc", "2": "Bow é"}
    assert (labels_of(found.train_data()), found.val_data(), labels_of(found.test_data())) == ([0, 1], None, [1, 0])


def test_data_may_be_one_list(ucf):
    found = experiment(ucf / "ucfTrainTestlist/testlist01.txt")
    assert found.splits.last.names == ["UCF-101/Bow é/b 2.avi", "UCF-101/Arc/a 2.avi"]


@pytest.mark.parametrize(
    "text",
    [
        "Arc/a 1.avi 1.0\nBow é\\b 1.avi 02\n",
        "Arc/a 1.avi Arc\nBow é/b 1.avi Bow é\n",
        "Arc/a 1.avi 4 1\nBow é/b 1.avi 4 2\n",
        "Arc/a 1.avi,1\nBow é/b 1.avi,2\n",
        "My clips\nLabel;Seconds;Video Path\n1;3,5;Arc/a 1.avi\n2;4;Bow é/b 1.avi\n",
    ],
)
def test_other_spellings_of_a_list(ucf, text):
    (ucf / "ucfTrainTestlist/trainlist01.txt").write_text(text, encoding="utf-8")
    assert labels_of(experiment(ucf).train_data()) == [0, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Arc/a 2.avi", "no label"),
        ("Arc/a 2.avi 3", "'3' .* none of the training classes"),
        ("Arc/a 2.avi 4 1 2", "not PATH"),
        ("Arc/gone.avi 1", "doesn't exist"),
    ],
)
def test_a_faulty_line_is_named(ucf, line, cause):
    file = ucf / "ucfTrainTestlist/trainlist01.txt"
    file.write_bytes(file.read_bytes() + line.encode())
    with pytest.raises(jaxpar.InputError, match=cause) as error:
        experiment(ucf).train_data()
    assert f"line 3 of {file}" in str(error.value)


@pytest.fixture
def frame_lists(tmp_path):
    for name in ("clip", "clip 1", "clip 2"):
        write_frames(tmp_path / "rawframes" / name, ramp(4))
    (tmp_path / "val.txt").write_text("clip 2 4 null\n")
    return tmp_path


def test_frame_lists_with_words_as_labels(frame_lists, capsys):
    (frame_lists / "train.txt").write_text("clip 4 null\nclip 1 3 NA\nclip 2 4 riding a bike\n")
    found = experiment(frame_lists)
    assert found.facts["classes"] == ["NA", "null", "riding a bike"]
    assert [(x.clip.path.name, x.clip.length) for x in found.splits["train"].entries[:2]] == [
        ("clip", 4),
        ("clip 1", 3),
    ]
    assert (labels_of(found.train_data()), labels_of(found.val_data())) == ([1, 0, 2], [1])

    (frame_lists / "val.txt").write_text("\nclip 4 walking\n")
    assert f"'walking' of line 2 of {frame_lists / 'val.txt'}" in refusal(capsys, "video", "--data", frame_lists)


def test_a_frame_count_is_not_taken_for_a_missing_label(frame_lists, capsys):
    (frame_lists / "train.txt").write_text("clip 1 4 0\nclip 2 4 1\nclip 4\n")
    assert "missing in line 3" in refusal(capsys, "video", "--data", frame_lists)


@pytest.fixture
def kinetics(tmp_path):
    for split, labels in {"train_10": (12, 6, 0), "val_10": (6, 12)}.items():
        for number, label in enumerate(labels):
            write_pickle(tmp_path / split / f"data_batch_10-{number}", label, ramp(4))
        (tmp_path / f"{split}.list").write_text("".join(f"data_batch_10-{n}\n\n" for n in range(len(labels))))
    return tmp_path


def test_kinetics_classes_are_the_lines_of_the_label_list(kinetics):
    found = experiment(kinetics)
    assert (found.facts["classes"], labels_of(found.val_data())) == (["0", "6", "12"], [1, 2])
    (kinetics / "label_list").write_text("0\n2\n12\n4\n6\n")
    found = experiment(kinetics)
    assert (labels_of(found.train_data()), labels_of(found.val_data())) == ([2, 4, 0], [4, 2])


def test_a_missing_validation_pickle_is_not_taken_from_training(kinetics, capsys):
    for file in (kinetics / "val_10").iterdir():
        file.unlink()
    assert f"line 1 of {kinetics / 'val_10.list'}" in refusal(capsys, "video", "--data", kinetics)


@pytest.mark.parametrize("keep", [0, 100])
def test_a_damaged_pickle_fails_only_when_it_is_loaded(kinetics, keep):
    file = kinetics / "val_10/data_batch_10-1"
    file.write_bytes(file.read_bytes()[:keep])
    data = experiment(kinetics).val_data()
    assert data[0]["label"] == 1
    with pytest.raises(jaxpar.InputError, match="data_batch_10-1 is damaged"):
        data[1]


def test_folders_of_videos_and_frames(tmp_path, capsys):
    root = tmp_path / "top"
    write_video(root / "train/a/1.MP4", ramp(3))
    (root / "train/a/thumbnail.jpg").touch()
    (root / "train/a/._1.MP4").touch()
    for clip in ("train/b/1", "train/b/more/2", "train/.ipynb_checkpoints/1", "val/b/1"):
        write_frames(root / clip, ramp(3))
    found = experiment(tmp_path)
    assert (labels_of(found.train_data()), labels_of(found.val_data())) == ([0, 1, 1], [1])

    write_frames(root / "val/c/1", ramp(3))
    assert "its folder 'c' is none of the training classes" in refusal(capsys, "video", "--data", root)
    assert "only the class 'a'" in refusal(capsys, "video", "--data", root / "train/a")
    (tmp_path / "empty").mkdir()
    assert "holds no list, video file" in refusal(capsys, "video", "--data", tmp_path / "empty")


@pytest.mark.external
def test_real_ucf101_clips_equal_a_plain_decode(real_data):
    av = pytest.importorskip("av")
    found = experiment(real_data / "video/ucf101.tar.gz", image_size=240, frames=8)
    assert found.facts["classes"] == ["ApplyEyeMakeup", "BalanceBeam", "BaseballPitch", "BasketballDunk"]
    assert len(found.train_data()) == 48
    data = found.test_data()
    assert labels_of(data) == sorted([0, 1, 2, 3] * 4)
    for row, entry in enumerate(found.splits.last.entries):
        with av.open(entry.clip.path) as video:
            frames = list(video.decode(video=0))
        middles = [frames[int((i + 0.5) * len(frames) / 8)].to_ndarray(format="rgb24")[:, 40:280] for i in range(8)]
        assert (data[row]["frames"] == middles).all()
