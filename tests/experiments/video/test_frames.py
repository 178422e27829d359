import pickle
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpar
from experiments.video import decode, views
from experiments.video.frames import Clip, read_frames
from tests.experiments.video.datasets import jpegs, numbers_of, ramp, write_frames, write_pickle, write_video

WANTED = [0, 0, 5, 6, 7, 20, 39]


def read_wanted(path, length=None):
    def choose(count):
        assert count == 40
        return WANTED

    return numbers_of(read_frames(Clip(path, length), choose))


def first_frame(path, length=None):
    return read_frames(Clip(path, length), lambda _: [0])[0]


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.avi", "mpeg4"), ("é: 動.MP4", "libx264"), ("a.mkv", "libx264"), ("a.ts", "libx264"), ("a.webm", "libvpx-vp9")],
)
def test_video_files_give_the_chosen_frames(tmp_path, name, codec):
    assert read_wanted(write_video(tmp_path / name, ramp(40), codec)) == WANTED


def test_only_the_neighbourhood_of_the_chosen_frames_is_decoded(tmp_path, monkeypatch):
    path, decoded = write_video(tmp_path / "a.mp4", ramp(40), "libx264"), []

    class Counting:
        def __init__(self, video):
            self.streams, self.seek, self._video = video.streams, video.seek, video

        def decode(self, stream):
            return (decoded.append(frame.pts) or frame for frame in self._video.decode(stream))

    seek = decode._seek
    monkeypatch.setattr(decode, "_seek", lambda video, *rest: seek(Counting(video), *rest))
    found = []
    monkeypatch.setattr(decode, "_as_shown", lambda frame, _: found.append(frame.to_ndarray(format="rgb24")))
    decode.read_video(path, lambda _: [1, 38])
    assert numbers_of(found) == [1, 38] and 2 <= len(decoded) <= 12


def test_a_video_is_read_as_a_player_shows_it(tmp_path):
    frame = np.zeros((32, 48, 3), np.uint8)
    frame[:16, :24] = 255, 0, 0
    turned = write_video(tmp_path / "turned.mp4", [frame], prepare=lambda stream: stream.set_display_rotation(-90))
    shown = first_frame(turned)
    assert shown.shape == (48, 32, 3) and shown[5, -5, 0] > 200 > shown[5, 5, 0] + shown[5, -5, 2]

    def stretch(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    assert first_frame(write_video(tmp_path / "wide.mp4", [frame], prepare=stretch)).shape == (32, 96, 3)


@pytest.mark.parametrize(
    ("name", "options"), [("a.avi", {}), ("a.mkv", {}), ("a.mp4", {}), ("b.mp4", {"movflags": "faststart"})]
)
@pytest.mark.parametrize("share", [0, 0.6])
def test_an_empty_or_truncated_video_is_an_error_with_its_path(tmp_path, name, options, share):
    noise = list(np.random.default_rng(0).integers(0, 256, (30, 32, 48, 3), np.uint8))
    path = write_video(tmp_path / name, noise, **options)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(jaxpar.InputError, match=f"{name}: .*(empty|cut short|damaged)"):
        first_frame(path)


def test_a_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "other.avi", ramp(3))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.avi\n")
    with pytest.raises(jaxpar.InputError, match="not a video"):
        first_frame(tmp_path / "a.mp4")


def test_frames_past_the_size_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "MAX_PIXELS", 1000)
    with pytest.raises(jaxpar.InputError, match="limit of 1,000 pixels"):
        first_frame(write_video(tmp_path / "a.avi", ramp(2)))


def test_a_missing_pyav_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(jaxpar.InputError, match=r"jaxpar\[video\]"):
        first_frame(tmp_path / "a.mp4")


@pytest.mark.parametrize("name", ["img_{:05d}.jpg", "{}.png"])
def test_frame_folders_are_read_in_numeric_order_up_to_the_listed_count(tmp_path, name):
    folder = write_frames(tmp_path / "clip", ramp(42), name)
    for clutter in ("._img_00001.jpg", "Thumbs.db", "flow_x_00001.jpg"):
        (folder / clutter).touch()
    assert read_wanted(folder, 40) == WANTED
    with pytest.raises(jaxpar.InputError, match="holds 42 frames, but its list says 43"):
        first_frame(folder, 43)


def test_an_unreadable_frame_is_not_swapped_for_another(tmp_path):
    folder = write_frames(tmp_path / "clip", ramp(40))
    (folder / "img_00006.jpg").write_bytes(b"")
    with pytest.raises(jaxpar.InputError, match=r"img_00006\.jpg"):
        read_wanted(folder)


def test_pickles_of_python_3_and_2(tmp_path):
    assert read_wanted(write_pickle(tmp_path / "data_batch_10-042_6", 6, ramp(40))) == WANTED
    strings = b"".join(b"T" + len(x).to_bytes(4, "little") + x for x in jpegs(ramp(40)))
    (tmp_path / "old").write_bytes(b"\x80\x02U\x02idK\x06](" + strings + b"e\x87.")
    assert read_wanted(tmp_path / "old") == WANTED


def test_a_pickle_runs_no_code(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    (tmp_path / "clip").write_bytes(pickle.dumps(("id", 0, [Toucher()])))
    with pytest.raises(jaxpar.InputError, match="refused"):
        first_frame(tmp_path / "clip")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("content", [{"a": 1}, ("id", 1, []), ("id", None, [b""]), ("id", 1, [3])])
def test_other_pickles_are_refused(tmp_path, content):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
    with pytest.raises(jaxpar.InputError, match="no Kinetics pickle"):
        first_frame(tmp_path / "a.pkl")


def test_evaluation_takes_the_authors_frames():
    assert views.middle_frames(20, 8) == [1, 3, 6, 8, 11, 13, 16, 18]
    assert views.middle_frames(3, 8) == [0, 0, 0, 1, 1, 2, 2, 2]


@given(st.integers(1, 30), st.integers(4, 9))
def test_training_can_draw_every_frame_and_keeps_their_order(length, segments):
    rng = np.random.default_rng(0)
    draws = np.array([views.random_frames(length, segments, rng) for _ in range(150)])
    assert draws.shape == (150, segments) and set(draws.flat) == set(range(length))
    assert (np.diff(draws) >= (length >= segments)).all()


def test_crops_have_ten_shapes_and_thirteen_places():
    rng = np.random.default_rng(0)
    boxes = {views.multi_scale_box(300, 224, rng) for _ in range(2000)}
    assert len({box[2:] for box in boxes}) == 10 and {box[2] for box in boxes} == {224, 196, 168, 147}
    quarters = [(0, 0), (4, 0), (0, 4), (4, 4), (2, 2), (0, 2), (4, 2), (2, 4), (2, 0), (1, 1), (3, 1), (1, 3), (3, 3)]
    assert {box[:2] for box in boxes if box[2:] == (196, 196)} == {(26 * x, 7 * y) for x, y in quarters}


@pytest.mark.parametrize("flip", [True, False])
def test_a_clips_frames_share_one_crop_and_one_flip(tmp_path, flip):
    still = np.broadcast_to(np.arange(0, 240, 5, np.uint8)[:, None], (32, 48, 3)).copy()
    clip = Clip(write_frames(tmp_path / "clip", [still] * 5, "{}.png"))
    data = views.for_training([{"clip": clip} for _ in range(12)], 4, 32, flip=flip)
    clips = np.stack([data[row]["frames"] for row in range(12)])
    assert clips.dtype == np.uint8 and (clips == clips[:, :1]).all()
    assert len({clip.tobytes() for clip in clips}) > 4
    assert set((clips[:, 0, 0, 0, 0] > clips[:, 0, 0, -1, 0]).tolist()) == {False, flip}
    # Evaluation keeps the aspect ratio.
    np.testing.assert_array_equal(views.for_evaluation([{"clip": clip}], 2, 32)[0]["frames"], [still[:, 8:40]] * 2)
