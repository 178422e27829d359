"""Records: the flat dicts that make up the history and the lines of `metrics.jsonl`.

A key is a scope, a metric and perhaps a class, joined by slashes. The scope names a validation set or a phase, as
"val/noisy/" does in "val/noisy/iou/car". A training metric of a plain loss has none. A value is a number, or what the
user has logged: text as a str, or an image as the bytes of a PNG file.
"""

import io
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from PIL import Image

from jaxpar._errors import InputError, shorten
from jaxpar.storage import Location, Log, Position, digest, strict_json

Record = Mapping[str, Any]

METRICS = "metrics.jsonl"
MOST_OWN_LINES, _LONGEST_CELL = 1000, 300
Loggable = ArrayLike | str | Image.Image | Sequence[ArrayLike | str | Image.Image]

_MOST_CHARACTERS, _MOST_IMAGES, _MOST_PIXELS, _GAP = 100_000, 1024, 2048, 2
_CHANNELS = (1, 3, 4)


def _validation_scopes(record: Record) -> list[str]:
    """The scope "val/", and those of named sets. Data is known by its count of examples, but a function has none."""
    keys = [] if "val/examples" in record else [key for key in record if key.startswith("val/")]
    counted = [key.removesuffix("examples") for key in keys if key.endswith("/examples")]
    if all(key.count("/") > 1 for key in keys):  # So val was a dict, and each key goes on with one of its names.
        counted = [next(filter(key.startswith, counted), key[: key.index("/", 4) + 1]) for key in keys]
    return list(dict.fromkeys(["val/", *counted]))


def split_metrics(record: Record) -> tuple[dict[str, str], dict[str, dict[str, Any]]]:
    """The scope of each key that holds a single number, and the values of each metric that has one for each class."""
    sets = ["", *_validation_scopes(record)]
    scopes = sorted(sets, key=len, reverse=True)
    single: dict[str, str] = {}
    by_class: dict[str, dict[str, Any]] = {}
    for key, value in record.items():
        scope = next(filter(key.startswith, scopes))
        metric, slash, name = key.removeprefix(scope).partition("/")
        # A phase's first key is its loss. Any later key that ends so is a class of that name.
        if name == "loss" and scope in sets and scope + metric not in by_class:
            scopes.insert(0, scope := f"{scope}{metric}/")
        elif slash and metric != "learning_rate":
            by_class.setdefault(scope + metric, {})[name] = value
            continue
        if key not in ("kind", "step", "epoch"):
            single[key] = scope
    return single, by_class


def is_rate(key: str) -> bool:
    return "learning_rate" in key and "learning_rate" in key.split("/")


def curve_values(kind: str, record: Record) -> dict[str, Any]:
    """A line's values under the names that TensorBoard and the trackers show, such as "train/loss"."""
    return {
        name if name.startswith("val/") or kind == "log" else f"{kind}/{name}": value
        for name, value in record.items()
        if name not in ("step", "epoch") and value is not None and (kind != "eval" or name.startswith("val/"))
    }


def find_metric(name: str, record: Record) -> str:
    """The key that a user's name for a metric stands for: that of the first validation set that has it, if any."""
    validated = any(key.startswith("val/") for key in record)
    keys = [scope + name for scope in _validation_scopes(record)]
    if not validated or name.startswith(("val/", "train/")):
        keys.append(name.removeprefix("train/"))
    for key in keys:
        if key in record:
            return key
    names = (f"train/{key}" if validated and not key.startswith("val/") else key for key in record)
    listed = shorten(sorted(names, key=lambda key: not key.startswith("val/")), 20)
    raise InputError(f"There is no metric {name!r} to judge the run by. Choose from {listed}.")


def summary(record: Record, *, is_own: bool = False) -> str:
    """One line for people. It leaves out counts, and values by class if there are many, unless the user logged them."""
    shown = {key: value for key, value in record.items() if key not in ("kind", "step", "epoch")}
    if not is_own:
        keys = split_metrics(record)[0] if len(shown) > 12 else shown
        shown = {key: shown[key] for key in keys or shown if not key.endswith("examples")}
        shown = {key: value for key, value in shown.items() if value != 0 or key != "skipped"}
    return shorten((f"{key} {_brief(value)}" for key, value in shown.items()), 16, "  ")


def _brief(value: Any) -> str:
    if isinstance(value, str):
        return repr(value[:60] + "…" * (len(value) > 60))
    return f"{value:.4g}" if isinstance(value, int | float) else "nan" if value is None else "(image)"


def cell_text(value: Any) -> str:
    """A value as a table shows it."""
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.4g}"
    text = value if isinstance(value, str) else "none" if value is None else json.dumps(value, ensure_ascii=False)
    return text[:_LONGEST_CELL] + "…" * (len(text) > _LONGEST_CELL)


def record_in(line: bytes) -> dict[str, Any] | None:
    """The record in a line of `metrics.jsonl`; None if a kill cut the line short."""
    try:
        record = json.loads(line)
        return record if isinstance(record["step"], int) and isinstance(record["kind"], str) else None
    except (ValueError, KeyError, TypeError):
        return None


def as_line(kind: str, record: Record) -> str:
    renamed = {"metric/kind" if name == "kind" else name: value for name, value in record.items()}
    return strict_json({"kind": kind} | renamed)


def read_records(run: Location, after: int | None = None) -> Iterator[dict[str, Any]]:
    """The records in a run's `metrics.jsonl`, or only those from after a step."""
    file = Log(run, METRICS)
    start = (0, 0) if after is None else start_of_lines_after(file, after)
    records = (record_in(line) for _, line in file.lines(start)) if start else ()
    return (record for record in records if record and (after is None or record["step"] > after))


def start_of_lines_after(file: Log, step: int) -> Position | None:
    """Finds the first line from after `step`, or one that a kill cut short.

    All lines up to a checkpoint's step come before all later ones, so it reads from the end and soon stops.
    """
    start, earlier = None, 0
    for position, line in file.lines_backwards():
        record = record_in(line)
        if not record or record["step"] > step or not line.endswith(b"\n"):
            start, earlier = position, 0
        # After a restore, the user's own lines may have an earlier step than those before them.
        elif record["kind"] != "log" or (earlier := earlier + 1) > MOST_OWN_LINES:
            break
    return start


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
