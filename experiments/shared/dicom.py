"""DICOM files as a viewer shows them."""

import io
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar
from experiments.shared.extras import require

DICOM_SUFFIXES = (".dcm", ".dicom")


def is_dicom(file: Path | bytes) -> bool:
    return file.suffix.lower() in DICOM_SUFFIXES if isinstance(file, Path) else file[128:132] == b"DICM"


def read_dicom(file: Path | bytes, name: str | None, most_pixels: int) -> np.ndarray:
    """uint8, grey or RGB."""
    pydicom = require("pydicom", extra="dicom", purpose="Reading DICOM")
    try:
        scan = pydicom.dcmread(file if isinstance(file, Path) else io.BytesIO(file))
        if "Rows" not in scan:
            raise ValueError("it holds no picture")
        if int(scan.get("NumberOfFrames") or 1) > 1:
            raise ValueError(f"it holds {scan.NumberOfFrames} frames. Save each as a file of its own")
        if scan.Rows * scan.Columns > most_pixels:
            raise ValueError(f"it is larger than the limit of {most_pixels:,} pixels. Scale it down")
        return np.rint(_shown(scan).clip(0, 1) * 255).astype(np.uint8)
    except pydicom.errors.InvalidDicomError:
        reason = "it is damaged, or not a DICOM file"
    except Exception as error:  # pydicom raises many kinds for a damaged file. For a missing codec, it names that.
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
    raise jaxpar.InputError(f"Can't read {name or (file if isinstance(file, Path) else 'the image')}: {reason}.")


def _shown(scan: Any) -> np.ndarray:
    """From 0 to 1: through the file's first window or table, else from its darkest value to its brightest."""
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
