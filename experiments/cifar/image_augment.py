"""Augmentation of one image, in the loader: crop, flip and RandAugment."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from experiments.shared.images import center_crop, random_resized_crop
from experiments.shared.layers import IMAGENET_MEAN

CROP_AREA = (0.75, 1.0)
TEST_CROP_SHARE = 0.96
MAGNITUDE, MAGNITUDE_NOISE, MAX_MAGNITUDE = 9, 0.5, 10

_FILL = tuple(round(255 * mean) for mean in IMAGENET_MEAN)
_BICUBIC = Image.Resampling.BICUBIC


def training_view(image: Image.Image, size: int, augment: str, rng: np.random.Generator) -> Image.Image:
    if augment == "none":
        return evaluation_view(image, size, augment)
    image = random_resized_crop(image, size, rng, area=CROP_AREA)
    if rng.random() < 0.5:
        image = ImageOps.mirror(image)
    return rand_augment(image, rng) if augment == "full" else image


def evaluation_view(image: Image.Image, size: int, augment: str) -> Image.Image:
    """Zooms in slightly if the training crops do."""
    return center_crop(image, size, share=1.0 if augment == "none" else TEST_CROP_SHARE)


def rand_augment(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Draws two operations and applies each half of the time, as timm's `rand-m9-mstd0.5-inc1` does."""
    operations = list(OPERATIONS.values())
    for _ in range(2):
        if rng.random() < 0.5:
            strength = min(max(rng.normal(MAGNITUDE, MAGNITUDE_NOISE) / MAX_MAGNITUDE, 0.0), 1.0)
            image = operations[rng.integers(len(operations))](image, strength if rng.random() < 0.5 else -strength)
    return image


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, _BICUBIC, fillcolor=_FILL)


def _brighten_shadows(image: Image.Image, amount: int) -> Image.Image:
    return image.point([min(value + amount, 255) if value < 128 else value for value in range(256)] * 3)


# Each takes a strength from -1 to 1; those with no direction ignore its sign.
OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
    "invert": lambda image, _: ImageOps.invert(image),
    "posterize": lambda image, s: ImageOps.posterize(image, max(4 - int(4 * abs(s)), 1)),
    "solarize": lambda image, s: ImageOps.solarize(image, 256 - int(256 * abs(s))),
    "solarize_add": lambda image, s: _brighten_shadows(image, int(110 * abs(s))),
    "color": lambda image, s: ImageEnhance.Color(image).enhance(1 + 0.9 * s),
    "contrast": lambda image, s: ImageEnhance.Contrast(image).enhance(1 + 0.9 * s),
    "brightness": lambda image, s: ImageEnhance.Brightness(image).enhance(1 + 0.9 * s),
    "sharpness": lambda image, s: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * s),
    "rotate": lambda image, s: image.rotate(30 * s, _BICUBIC, fillcolor=_FILL),
    "shear_x": lambda image, s: _affine(image, 1, 0.3 * s, 0, 0, 1, 0),
    "shear_y": lambda image, s: _affine(image, 1, 0, 0, 0.3 * s, 1, 0),
    "translate_x": lambda image, s: _affine(image, 1, 0, 0.45 * s * image.width, 0, 1, 0),
    "translate_y": lambda image, s: _affine(image, 1, 0, 0, 0, 1, 0.45 * s * image.height),
}
