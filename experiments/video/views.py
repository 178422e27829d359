"""Which frames of a clip the network sees, and which part of them. One draw serves all of a clip's frames."""

from functools import partial
from typing import Any

import numpy as np

import jaxpar
from experiments.shared.images import Box
from experiments.shared.pixels import crop, mirror, resize
from experiments.video.frames import read_frames

_SCALES = (1, 0.875, 0.75, 0.66)
_SHAPES = [(wide, high) for i, wide in enumerate(_SCALES) for j, high in enumerate(_SCALES) if abs(i - j) <= 1]
# In quarters of the free space: the corners, the centre, the middles of the edges, and between centre and corners.
_PLACES = [(x, y) for x in range(5) for y in range(5) if x % 2 == y % 2]


def random_frames(length: int, segments: int, rng: np.random.Generator) -> list[int]:
    """Any one frame of each segment. The segments cover the whole clip; in a short one they repeat frames, in order."""
    bounds = np.arange(segments + 1) * length // segments
    return list(rng.integers(bounds[:-1], np.maximum(bounds[1:], bounds[:-1] + 1)).tolist())


def middle_frames(length: int, segments: int) -> list[int]:
    return [(2 * segment + 1) * length // (2 * segments) for segment in range(segments)]


def multi_scale_box(width: int, height: int, rng: np.random.Generator) -> Box:
    across, down = (max(int(min(width, height) * scale), 1) for scale in _SHAPES[rng.integers(len(_SHAPES))])
    x, y = _PLACES[rng.integers(len(_PLACES))]
    return (width - across) * x // 4, (height - down) * y // 4, across, down


def central_square(width: int, height: int, share: float = 1.0) -> Box:
    side = max(round(share * min(width, height)), 1)
    return (width - side) // 2, (height - side) // 2, side, side


def for_training(examples: Any, segments: int, size: int, *, flip: bool) -> Any:
    def view(example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        frames = read_frames(example.pop("clip"), partial(random_frames, segments=segments, rng=rng))
        squares = _squares(frames, multi_scale_box(frames[0].shape[1], frames[0].shape[0], rng), size)
        mirrored = flip and rng.random() < 0.5
        return example | {"frames": np.stack([mirror(square) if mirrored else square for square in squares])}

    return jaxpar.data.map(examples, view)


def for_evaluation(examples: Any, segments: int, size: int, crop_fraction: float = 1.0) -> Any:
    def view(example: dict[str, Any], _: np.random.Generator) -> dict[str, Any]:
        frames = read_frames(example.pop("clip"), partial(middle_frames, segments=segments))
        box = central_square(frames[0].shape[1], frames[0].shape[0], crop_fraction)
        return example | {"frames": np.stack(_squares(frames, box, size))}

    return jaxpar.data.map(examples, view)


def _squares(frames: list[np.ndarray], box: Box, size: int) -> list[np.ndarray]:
    """The box is one of the first frame, so a frame of another size is brought to that size first."""
    shape = frames[0].shape
    return [resize(crop(x if x.shape == shape else resize(x, *shape[:2]), box), size, size) for x in frames]
