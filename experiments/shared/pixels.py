"""The fast path for images: uint8 arrays, `[height, width, 3]`, decoded and scaled by OpenCV.

OpenCV releases the GIL, so loader threads run side by side. It decodes only plain JPEGs. Every other file, and every
error, goes through `images.read_image`, so both show the same picture.
"""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags

from experiments.shared.images import Box, is_dicom, open_image, read_image

cv2.setNumThreads(0)  # The loader's threads already fill the cores.

_RGB = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
_REDUCTIONS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    1: 0,
}
# Bilinear sampling aliases when it shrinks by more than the first; after a three-pixel blur, by more than the second.
_MOST_PLAIN_SHRINK, _MOST_BLURRED_SHRINK = 1.5, 2.5


def read_pixels(file: Path | bytes, name: str | None = None) -> np.ndarray:
    """Returns the picture that `read_image` gives, as an array."""
    _, jpeg = _plain_jpeg(file, name)
    pixels = None if jpeg is None else cv2.imdecode(jpeg, _RGB)
    return np.asarray(read_image(file, name)) if pixels is None else pixels


def read_crop(file: Path, choose: Callable[[int, int], Box], size: int) -> np.ndarray:
    """Reads the box that `choose(width, height)` picks, and scales it to a square.

    A JPEG is decoded at a half, a quarter or an eighth of its size if the box still has `size` pixels a side.
    """
    sides, jpeg = _plain_jpeg(file, None)
    if jpeg is not None:
        left, top, width, height = choose(*sides)
        factor = next(factor for factor in _REDUCTIONS if factor == 1 or min(width, height) >= factor * size)
        if (pixels := cv2.imdecode(jpeg, _RGB | _REDUCTIONS[factor])) is not None:
            box = round(left / factor), round(top / factor), width // factor, height // factor
            return resize(crop(pixels, box), size, size)
    pixels = np.asarray(read_image(file))
    return resize(crop(pixels, choose(pixels.shape[1], pixels.shape[0])), size, size)


def crop(pixels: np.ndarray, box: Box) -> np.ndarray:
    left, top, width, height = box
    return pixels[top : top + height, left : left + width]


def resize(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Scales bilinearly, with antialiasing. Averaging by area would always do, but takes three times as long."""
    shrinks = pixels.shape[1] / width, pixels.shape[0] / height
    if max(shrinks) > _MOST_BLURRED_SHRINK:
        return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    if max(shrinks) > _MOST_PLAIN_SHRINK:
        pixels = cv2.GaussianBlur(pixels, [3 if shrink > _MOST_PLAIN_SHRINK else 1 for shrink in shrinks], 0)
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)


def mirror(pixels: np.ndarray) -> np.ndarray:
    return cv2.flip(pixels, 1)


def _plain_jpeg(file: Path | bytes, name: str | None) -> tuple[tuple[int, int], np.ndarray | None]:
    """Returns the stored width and height and, for an upright RGB or grey JPEG, the file's bytes."""
    if is_dicom(file):
        return (0, 0), None
    with open_image(file, name) as image:
        is_jpeg = image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")
        if not is_jpeg or image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return image.size, None
        return image.size, np.frombuffer(file.read_bytes() if isinstance(file, Path) else file, np.uint8)
