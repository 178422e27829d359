"""Mask files, and the classes that their values stand for."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ImageOps

import jaxpar
from experiments.semseg.settings import MASK_VALUES, MOST_CLASSES, SemsegSettings
from experiments.shared.caches import scan
from experiments.shared.class_lists import read_class_list
from experiments.shared.images import open_image

log = logging.getLogger("jaxpar.experiments")

IGNORED = 255  # In place of an output's number, whatever --ignore-label is.


def read_mask(path: Path) -> np.ndarray:
    """The stored values, `[height, width]`. A palette gives its indices, never its colours."""
    with open_image(path) as image:
        if image.format in ("JPEG", "MPO"):
            raise jaxpar.InputError(
                f"The mask {path} is a JPEG, which blurs labels. Save masks as PNG, and list each after its image."
            )
        bands, values = image.getbands(), np.asarray(ImageOps.exif_transpose(image))
    if values.ndim == 3:
        colours = values[..., [place for place, band in enumerate(bands) if band != "A"]]
        if (colours != colours[..., :1]).any():
            raise jaxpar.InputError(
                f"The mask {path} holds colours, not labels. Save masks as grey or palette PNGs whose values are the "
                "class numbers, and list each after its image."
            )
        values = values[..., 0]
    if values.dtype != np.uint8 and not np.array_equal(values, np.nan_to_num(values).clip(0, MASK_VALUES - 1) // 1):
        raise jaxpar.InputError(f"The mask {path} must hold whole numbers from 0 to {MASK_VALUES - 1}.")
    return values if values.dtype == np.uint8 else values.astype(np.uint16)


def values_in(masks: Sequence[Path]) -> dict[int, Path]:
    """Each value that occurs, and the first mask that has it."""
    found = scan("mask values", masks, lambda path: np.flatnonzero(np.bincount(read_mask(path).ravel())).tolist())
    if not any(found):
        read_mask(masks[0])  # Says why.
    return {value: path for path, values in reversed(list(zip(masks, found, strict=True))) for value in values or ()}


class Numbering:
    """From the values in masks to the network's outputs.

    Args:
        labels: The label of each output. The ignore label has none, so it can't be predicted.
    """

    def __init__(self, labels: Sequence[int], settings: SemsegSettings) -> None:
        self._labels = labels
        outputs = np.full(MASK_VALUES, -1, np.int16)
        outputs[list(labels)] = range(len(labels))
        outputs[settings.ignore_label] = IGNORED
        replacements = settings.replacements()
        outputs[list(replacements)] = outputs[list(replacements.values())]
        self._outputs = outputs

    def __call__(self, values: np.ndarray, path: Path) -> np.ndarray:
        outputs = self._outputs[values]
        if outputs.min() < 0:
            raise _unknown_label(int(values[outputs < 0].min()), path, f"the {len(self._labels)} classes", self._labels)
        return outputs.astype(np.uint8)


def find_classes(masks: Sequence[Path], class_list: Path | None, settings: SemsegSettings) -> dict[int, str]:
    """The name of each class by its label: from the class list, else `--classes`, else the largest label."""
    replacements, values = settings.replacements(), values_in(masks)
    present = {replacements.get(value, value): path for value, path in values.items()}
    has_ignored = present.pop(settings.ignore_label, None) is not None
    known = [settings.ignore_label, *range(settings.classes or 0)]
    names = read_class_list(class_list, set(map(str, present)), settings.encoding, known) if class_list else {}
    if settings.classes:
        labels: Sequence[int] = range(settings.classes)
    elif names:
        labels = sorted(names)
    else:
        labels = range(max([*present, 2 if settings.ignore_label < 2 else 1]) + 1)
    labels = [label for label in labels if label != settings.ignore_label]

    if labels[-1:] and labels[-1] >= MOST_CLASSES:
        if class_list:
            raise jaxpar.InputError(f"{class_list} has the label {labels[-1]}, past the limit of {MOST_CLASSES - 1}.")
        raise _unknown_label(labels[-1], present[labels[-1]], "the labels that a class can have", range(MOST_CLASSES))
    if len(labels) < 2 or not present:
        fault = "Every pixel of the training masks is ignored" if len(labels) >= 2 else "Training needs two classes"
        raise jaxpar.InputError(f"{fault}. Check --ignore-label ({settings.ignore_label}), --classes and --remap.")
    if has_ignored and len(present) == 1:
        other = next(label for label in labels if label not in present)
        raise jaxpar.InputError(
            f"The training masks hold one class and {settings.ignore_label}, which is ignored, so any model would "
            f"score as perfect. If it marks a class, give --remap {settings.ignore_label}={other}."
        )
    _warn_of_absent([label for label in labels if label not in present], has_ignored, settings.ignore_label)
    classes = {label: names.get(label, str(label)) for label in labels}
    if len(set(classes.values())) < len(classes):
        raise jaxpar.InputError(f"{class_list} gives a class the number of another as its name. Rename it.")
    return classes


def _unknown_label(value: int, path: Path, among: str, labels: Sequence[int]) -> jaxpar.InputError:
    return jaxpar.InputError(
        f"The mask {path} holds the value {value}, which is outside {among} ({labels[0]} to {labels[-1]}). Correct the "
        f"mask or --classes, or give --ignore-label {value} or --remap {value}=LABEL."
    )


def _warn_of_absent(absent: list[int], has_ignored: bool, ignore_label: int) -> None:
    if len(absent) == 1:
        hint = f" If {ignore_label} marks it, and not pixels to ignore, give --remap {ignore_label}={absent[0]}."
        log.warning("Class %d never occurs in the training masks.%s", absent[0], hint * has_ignored)
    elif absent:
        listed = ", ".join(map(str, absent[:10])) + ", ..." * (len(absent) > 10)
        log.warning("Classes %s never occur in the training masks. --remap FROM=TO renumbers labels.", listed)
