"""Tiny clips in each of the three forms."""

import io
import pickle

import numpy as np
import pytest
from PIL import Image

from experiments.video.experiment import Video
from experiments.video.settings import VideoSettings


def ramp(count, size=(32, 48)):
    """Grey frames whose level tells their number."""
    return [np.full((*size, 3), 20 + 5 * number, np.uint8) for number in range(count)]


def numbers_of(frames):
    return [round((frame.mean() - 20) / 5) for frame in frames]


def write_frames(folder, frames, name="img_{:05d}.jpg"):
    folder.mkdir(parents=True)
    for number, frame in enumerate(frames, 1):
        Image.fromarray(frame).save(folder / name.format(number))
    return folder


def jpegs(frames):
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, "JPEG")
    return [file.getvalue() for file in files]


def write_pickle(path, label, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(("id", label, jpegs(frames)), protocol=2))
    return path


def write_video(path, frames, codec="mpeg4", prepare=lambda stream: None, **options):
    av = pytest.importorskip("av")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as video:
        quality = {"qmax": "3"} if codec == "mpeg4" else {"crf": "10"}
        stream = video.add_stream(codec, rate=25, options={"g": "6", "bf": "2", **quality})
        stream.height, stream.width = frames[0].shape[:2]
        prepare(stream)
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        video.mux(stream.encode())
    return path


def write_fades(root, counts):
    """Frame folders that get brighter (0) or darker (1). Each is another's reverse, so only time tells them apart."""
    rng = np.random.default_rng(0)
    for split, count in counts.items():
        lines = []
        for number in range(count):
            if number % 2 == 0:
                frames = [rng.integers(level, level + 30, (20, 24, 3), np.uint8) for level in range(10, 220, 40)]
            write_frames(root / "frames" / f"{split} 動画 {number}", frames[:: -1 if number % 2 else 1])
            lines.append(f"{split} 動画 {number} 6 {number % 2}\n")
        (root / f"{split}_videofolder.txt").write_text("".join(lines), encoding="utf-8")
    (root / "category.txt").write_text("brighter\n=plus sombre é\n", encoding="utf-8")
    return root


def experiment(root, **settings):
    small = {"arch": "resnet18", "width": 8, "image_size": 16, "frames": 3}
    return Video(VideoSettings(data=str(root), **small | settings))
