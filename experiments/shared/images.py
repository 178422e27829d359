"""Reads image files as a viewer shows them, and crops them."""

import contextlib
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

import jaxpar

MAX_PIXELS = 80_000_000  # Below the size at which Pillow starts to warn.
_TOO_LARGE = f"it is larger than the limit of {MAX_PIXELS:,} pixels. Scale it down"
_DICOM_SUFFIXES = (".dcm", ".dicom")
_JPEG_SUFFIXES = (".jfif", ".jpe", ".jpeg", ".jpg")
_OTHER_SUFFIXES = (".avif", ".bmp", ".gif", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
# HEIC can't be read. It is listed so that a phone's photos are refused, not left out.
SUFFIXES = frozenset({*_DICOM_SUFFIXES, *_JPEG_SUFFIXES, *_OTHER_SUFFIXES, ".heic"})
# A file's content decides its format, not its name. The list keeps out plug-ins that run other programs (EPS).
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_BICUBIC = Image.Resampling.BICUBIC

Box = tuple[int, int, int, int]  # Left, top, width and height.


def read_image(file: Path | bytes, name: str | None = None) -> Image.Image:
    """Reads a path or a file's content as 8-bit RGB, upright, with anything transparent on white.

    A file that is missing, empty, cut short, too large or no image gives an `InputError`, which calls it `name`.
    """
    if is_dicom(file):
        return _as_rgb(Image.fromarray(_read_dicom(file, name)))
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
    """Opens an image as it is stored, reading only its header. A fault inside the block becomes an `InputError`."""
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
        reason = _TOO_LARGE
    except UnidentifiedImageError:
        reason = "it is damaged, or not an image in a known format. Convert it to JPEG or PNG"
        if not (file.stat().st_size if isinstance(file, Path) else file):
            reason = "the file is empty"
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


def is_dicom(file: Path | bytes) -> bool:
    return file.suffix.lower() in _DICOM_SUFFIXES if isinstance(file, Path) else file[128:132] == b"DICM"


def _read_dicom(file: Path | bytes, name: str | None) -> np.ndarray:
    """Returns the picture as a viewer shows it: uint8, and grey or RGB."""
    pydicom = jaxpar.import_extra("pydicom", "dicom", "Reading DICOM")
    try:
        scan = pydicom.dcmread(file if isinstance(file, Path) else io.BytesIO(file))
        if "Rows" not in scan:
            raise ValueError("it holds no picture")
        if int(scan.get("NumberOfFrames") or 1) > 1:
            raise ValueError(f"it holds {scan.NumberOfFrames} frames. Save each as a file of its own")
        if scan.Rows * scan.Columns > MAX_PIXELS:
            raise ValueError(_TOO_LARGE)
        return np.rint(_shown(scan).clip(0, 1) * 255).astype(np.uint8)
    except pydicom.errors.InvalidDicomError:
        reason = "it is damaged, or not a DICOM file"
    except Exception as error:  # pydicom raises many kinds for a damaged file. For a missing codec, it names that.
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
    raise jaxpar.InputError(f"Can't read {name or (file if isinstance(file, Path) else 'the image')}: {reason}.")


def _shown(scan: Any) -> np.ndarray:
    """Maps the values to 0 to 1 by the file's first window or table, or else from the darkest to the brightest."""
    from pydicom import pixels

    values = scan.pixel_array
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, scan)[..., :3]
        return np.asarray(values / np.iinfo(values.dtype).max)
    if values.ndim == 3:
        return np.asarray(values / (2**scan.BitsStored - 1))
    values = pixels.apply_modality_lut(values, scan)
    if scan.get("WindowWidth") and scan.get("WindowCenter") is not None:
        centre, width = (float(np.ravel(value)[0]) for value in (scan.WindowCenter, scan.WindowWidth))
        low, high = centre - width / 2, centre + width / 2 - 1
    else:
        values = pixels.apply_voi(values, scan)
        low, high = (0, 255) if values.dtype == np.uint8 else (float(values.min()), float(values.max()))
    grey = (values.astype(np.float32) - low) / (high - low or 1)
    return np.asarray(1 - grey if scan.PhotometricInterpretation == "MONOCHROME1" else grey)


def random_box(
    width: int,
    height: int,
    rng: np.random.Generator,
    *,
    area: tuple[float, float],
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
) -> Box:
    """Draws a box inside an image. `area` bounds its share of the image, and `ratio` its width over its height."""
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
    """Cuts out a `random_box` and scales it to a square."""
    left, top, width, height = random_box(*image.size, rng, area=area)
    return image.crop((left, top, left + width, top + height)).resize((size, size), _BICUBIC)


def center_crop(image: Image.Image, size: int, *, share: float = 1.0, resample: int = _BICUBIC) -> Image.Image:
    """Scales the short side to `size / share`, rounded down, and keeps the central square of `size`."""
    scale = math.floor(size / share) / min(image.size)
    width, height = (int(side * scale + 1e-6) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    # Only the part that is kept gets scaled, so a very long image costs no more than a square one.
    xs = [x * image.width / width for x in (left, left + size)]
    ys = [y * image.height / height for y in (top, top + size)]
    return image.resize((size, size), resample, box=(xs[0], ys[0], xs[1], ys[1]))
