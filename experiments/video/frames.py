"""A clip's frames, from a folder of images, a Kinetics pickle or a video file. Only the chosen ones are decoded."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import jaxpar
from experiments.shared.folders import image_names
from experiments.shared.pixels import read_pixels
from experiments.video.decode import SUFFIXES, Choose, read_video
from jaxpar.models import read_pickle

PICKLE_SUFFIXES = frozenset({".pkl", ".pickle"})


@dataclass(frozen=True)
class Clip:
    """`length` is the number of a folder's frames that its list promises."""

    path: Path
    length: int | None = None


def read_frames(clip: Clip, choose: Choose) -> list[np.ndarray]:
    """The RGB frames whose indices `choose(number of frames)` gives, in ascending order."""
    path = clip.path
    if path.is_dir():
        names = _frame_names(clip)
        return [read_pixels(path / names[index]) for index in choose(len(names))]
    if is_pickle(path):
        _, encoded = read_kinetics(path)
        return [read_pixels(encoded[index], f"frame {index + 1} of {path}") for index in choose(len(encoded))]
    return read_video(path, choose)


def is_pickle(path: Path) -> bool:
    """Kinetics pickles have no file ending, so their first byte tells."""
    if (suffix := path.suffix.lower()) in SUFFIXES or suffix in PICKLE_SUFFIXES:
        return suffix in PICKLE_SUFFIXES
    try:
        with path.open("rb") as file:
            return file.read(1) in (b"\x80", b"(")
    except OSError:
        return False


def read_kinetics(path: Path) -> tuple[int, list[bytes]]:
    """The label and the encoded frames."""
    match read_pickle(path):
        case [_, int() | np.integer() as label, [_, *_] as frames] if all(isinstance(x, bytes | str) for x in frames):
            # Python 2's byte strings arrive as text.
            return int(label), [x.encode("latin1", "replace") if isinstance(x, str) else x for x in frames]
    raise jaxpar.InputError(f"{path} is no Kinetics pickle, which holds (video id, label, [encoded frame, ...]).")


def _frame_names(clip: Clip) -> list[str]:
    names = image_names(clip.path, others=[])
    # Tools that extract optical flow put flow_x_00001.jpg beside img_00001.jpg.
    names = [name for name in names if not name.startswith("flow_")]
    if not names:
        raise jaxpar.InputError(f"The folder {clip.path} holds no frames.")
    if len(names) < (clip.length or 0):
        raise jaxpar.InputError(f"The folder {clip.path} holds {len(names)} frames, but its list says {clip.length}.")
    return sorted(names, key=_by_number)[: clip.length]


def _by_number(name: str) -> list[str | int]:
    """Puts `2.jpg` before `10.jpg`."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", name))]
