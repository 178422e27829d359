"""Reads image files as a viewer shows them, and crops them."""

import contextlib
import io
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

import jaxpar
from experiments.shared.dicom import DICOM_SUFFIXES, is_dicom, read_dicom

MAX_PIXELS = 80_000_000  # Below the size at which Pillow starts to warn.
SUFFIXES = frozenset(
    {
        *DICOM_SUFFIXES,
        ".avif",
        ".bmp",
        ".gif",
        ".heic",  # Not readable. It is listed so that a phone's photos are refused, not silently left out.
        ".jfif",
        ".jpe",
        ".jpeg",
        ".jpg",
        ".pbm",
        ".pgm",
        ".png",
        ".ppm",
        ".tif",
        ".tiff",
        ".webp",
    }
)
# A file's content decides its format, not its name. The list keeps out plug-ins that run other programs (EPS).
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")

Box = tuple[int, int, int, int]
"""Left, top, width and height."""


def read_image(file: Path | bytes, name: str | None = None) -> Image.Image:
    """An 8-bit RGB picture, upright, with anything transparent on white.

    Args:
        file: A path, or a file's content.
        name: What errors call the image; by default its path.

    Raises:
        InputError: The file is missing, empty, cut short, not an image, or has more than `MAX_PIXELS` pixels.
    """
    if is_dicom(file):
        return _as_rgb(Image.fromarray(read_dicom(file, name, MAX_PIXELS)))
    with open_image(file, name) as image:
        if image.format == "PNG" and "RGB;16" in str(image.tile) and not image.has_transparency_data:
            image.load()  # It finds any damage, but keeps only each value's high byte.
            import cv2

            stored = np.frombuffer(file.read_bytes() if isinstance(file, Path) else file, np.uint8)
            values = np.asarray(cv2.imdecode(stored, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH))
            return Image.fromarray(_to_bytes(values))
        return _as_rgb(ImageOps.exif_transpose(image))


@contextlib.contextmanager
def open_image(file: Path | bytes, name: str | None = None) -> Iterator[ImageFile.ImageFile]:
    """The image as it is stored, with only its header read. A fault inside the block is raised as in `read_image`."""
    name = name or (str(file) if isinstance(file, Path) else "the image")
    Image.init()
    try:
        formats = [kind for kind in _FORMATS if kind in Image.OPEN]
        with Image.open(file if isinstance(file, Path) else io.BytesIO(file), formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
        return
    except jaxpar.InputError:
        raise
    except Image.DecompressionBombError:
        reason = f"it is larger than the limit of {MAX_PIXELS:,} pixels. Scale it down"
    except UnidentifiedImageError:
        empty = not (file.stat().st_size if isinstance(file, Path) else file)
        reason = (
            "the file is empty"
            if empty
            else "it is damaged, or not an image in a known format. Convert it to JPEG or PNG"
        )
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise jaxpar.InputError(f"Can't read {name}: {reason}.")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's `convert` would clip these to white instead of scaling them.
        image = Image.fromarray(_to_bytes(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Sensors put 10, 12 or 14 bits into a 16-bit file, so white is the top of the least depth that fits."""
    is_float, values = values.dtype.kind == "f", np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    if is_float and np.mean(values >= 2) < 0.05:  # From 0 to 1, but for highlights.
        white = 1
    else:
        values -= min(values.min(), 0)
        white = next((2**bits - 1 for bits in (8, 10, 12, 14, 16) if values.max() < 2**bits), values.max())
        if not (values % 257).any():  # Widened from 8 bits, however dark it is.
            white = max(white, 65535)
    return np.rint((values / white).clip(0, 1) * 255).astype(np.uint8)


def random_box(
    width: int,
    height: int,
    rng: np.random.Generator,
    *,
    area: tuple[float, float],
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
) -> Box:
    """A box inside an image of this size, with `area` as its share of the image and `ratio` as width over height."""
    for _ in range(10):
        pixels = width * height * rng.uniform(*area)
        aspect = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        across, down = round(math.sqrt(pixels * aspect)), round(math.sqrt(pixels / aspect))
        if 0 < across <= width and 0 < down <= height:
            return int(rng.integers(width - across + 1)), int(rng.integers(height - down + 1)), across, down
    # A long, thin image: take the largest central box of an allowed ratio.
    across, down = min(width, round(height * ratio[1])), min(height, round(width / ratio[0]))
    return (width - across) // 2, (height - down) // 2, across, down


def random_resized_crop(
    image: Image.Image, size: int, rng: np.random.Generator, *, area: tuple[float, float]
) -> Image.Image:
    """A `random_box`, scaled to a square."""
    left, top, width, height = random_box(*image.size, rng, area=area)
    return image.crop((left, top, left + width, top + height)).resize((size, size), Image.Resampling.BICUBIC)


def center_crop(image: Image.Image, size: int, *, share: float = 1.0) -> Image.Image:
    """Scales the short side to `size / share`, rounded down, and keeps the central square of `size`."""
    scale = math.floor(size / share) / min(image.size)
    width, height = (int(side * scale + 1e-6) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    # Only the part that is kept gets scaled, so a very long image costs no more than a square one.
    xs = [x * image.width / width for x in (left, left + size)]
    ys = [y * image.height / height for y in (top, top + size)]
    return image.resize((size, size), Image.Resampling.BICUBIC, box=(xs[0], ys[0], xs[1], ys[1]))
