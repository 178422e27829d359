"""What `trainer.log` takes. In a record, a number is a float, text is a str, and an image is the bytes of a PNG."""

import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from PIL import Image

from jaxpar._errors import InputError
from jaxpar.storage import Location, digest

Loggable = ArrayLike | str | Image.Image | Sequence[ArrayLike | str | Image.Image]

_MOST_CHARACTERS, _MOST_IMAGES, _MOST_PIXELS, _GAP = 100_000, 1024, 2048, 2
_CHANNELS = (1, 3, 4)


def own_record(values: Mapping[str, Loggable], step: int) -> dict[str, Any]:
    """Checks what a user logs, and turns it into a record."""
    if not isinstance(values, Mapping):
        raise InputError(f"log takes a dict, such as {{'bleu': 0.3}}, not a {type(values).__name__}.")
    record: dict[str, Any] = {"step": step}
    for name, value in values.items():
        if not isinstance(name, str) or name in ("", "step", "kind"):
            raise InputError(f"A logged value can't be named {name!r}. Use text other than 'step' and 'kind'.")
        items = list(value) if isinstance(value, list | tuple) else [value]
        if items and all(isinstance(item, str) for item in items):
            text = "\n\n".join(map(str, items)).encode(errors="replace").decode()
            record[name] = text[:_MOST_CHARACTERS] + "…" * (len(text) > _MOST_CHARACTERS)
        elif items and items[0] is value and _is_real(number := np.asarray(value)) and not number.shape:
            record[name] = float(number)
        else:
            record[name] = png_of(_grid(name, [image for item in items for image in _images(name, item)]))
    return record


def _is_real(array: np.ndarray) -> bool:
    return np.can_cast(array.dtype, np.float64)


def _images(name: str, value: Any) -> list[Image.Image]:
    """The images in one value. Neither the order of an array's axes nor the range of its values is guessed."""
    if isinstance(value, Image.Image) and not value.mode.startswith(("I", "F")):  # Those have more than 8 bits.
        return [value.convert("RGBA" if value.has_transparency_data else "RGB")]
    array = np.asarray(value)
    if not _is_real(array) or array.ndim not in (2, 3, 4) or not array.size:
        raise InputError(f"log takes single numbers, text and images, but {name!r} holds {value!r:.60}.")
    has_channels = array.ndim > 2 and array.shape[-1] in _CHANNELS
    if not has_channels and (array.ndim == 4 or (array.ndim == 3 and len(array) in (3, 4))):
        raise InputError(
            f"The image {name!r} has the shape {array.shape}, but its last axis must hold 1, 3 or 4 channels. If "
            "those come first, pass np.moveaxis(x, -3, -1). For several grey images, pass x[..., None]."
        )
    top, array = (255 if array.dtype.kind in "iu" else 1), array.astype(np.float32)
    low, high = np.fmin.reduce(array, None), np.fmax.reduce(array, None)
    if low < -0.001 or high > top + 0.001:
        raise InputError(
            f"The image {name!r} has values from {low:.4g} to {high:.4g}. Give floats from 0 to 1, or integers from "
            "0 to 255: scale it, as in (x + 1) / 2, or clip it."
        )
    pixels = np.nan_to_num(array * (255 / top)).round().astype(np.uint8)
    pixels = pixels.reshape(-1, *(pixels.shape[-3:] if has_channels else (*pixels.shape[-2:], 1)))
    return [Image.fromarray(each[..., 0] if each.shape[-1] == 1 else each) for each in pixels]


def _grid(name: str, images: list[Image.Image]) -> Image.Image:
    """Lays the images out in rows, and shrinks them until the whole has at most `_MOST_PIXELS` each way."""
    if not 0 < len(images) <= _MOST_IMAGES:
        raise InputError(f"{name!r} holds {len(images):,} images. Log from 1 to {_MOST_IMAGES:,} under one name.")
    columns = math.isqrt(len(images) - 1) + 1
    for image in images:
        image.thumbnail((_MOST_PIXELS // columns - _GAP * (columns > 1),) * 2)
    if len(images) == 1:
        return images[0]
    width, height = (max(image.size[axis] for image in images) + _GAP for axis in (0, 1))
    grid = Image.new("RGBA", (columns * width - _GAP, math.ceil(len(images) / columns) * height - _GAP))
    for number, image in enumerate(images):
        grid.paste(image, (number % columns * width, number // columns * height))
    return grid


def png_of(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def store_image(run: Location, png: bytes) -> dict[str, str]:
    """Returns what stands for it in `metrics.jsonl`. Its file is named by its content, so no rollback changes it."""
    (run / (name := f"media/{digest(png, 20)}.png")).write(png)
    return {"image": name}


def stored_image(run: Location, value: Mapping[str, Any]) -> bytes | None:
    """The PNG that a value in `metrics.jsonl` stands for; None if its file is missing or damaged."""
    if (found := re.fullmatch(r"media/(\w{20})\.png", str(value.get("image")))) and (run / found[0]).exists():
        png = (run / found[0]).read()
        return png if digest(png, 20) == found[1] else None
    return None
