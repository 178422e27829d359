"""A run's `config.json`, which says what the run is, and how a rerun's description of itself differs from it.

A description has the "settings", the user's "metadata", the "model"'s shapes, and under "contents" digests of what no
setting shows. Only the digests that both descriptions have are compared, so a new one needs no migration.
"""

import functools
import importlib.metadata
import platform
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jaxpar
from jaxpar._errors import InputError, shorten
from jaxpar._trees import shape_differences
from jaxpar.runs._migration import FORMAT_VERSION, present_config
from jaxpar.steps import StepOptions
from jaxpar.storage import Location, PathLike, strict_json

Config = dict[str, Any]

CONFIG = "config.json"
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
# A rerun may not change these settings.
_FIXED = {
    "data_length": "data length",
    "batch_size": "batch size",
    "seed": "seed",
    "epoch_steps": "number of steps in the first epoch (drop_last or sampler)",
}
# A rerun may change these with no warning. A change of any other setting is warned of and recorded.
_FREE = {"devices", "device_kind", "processes", "workers", "strategy", "fsdp_group", "fsdp_axes", "remat", "files"}
_FREE |= {"checkpoints", "tolerance", "epochs", "steps", "validation", "log_every"}
_FREE |= {"val_every_steps", "val_every_epochs", "memory", "remat_level"}
_OF_EXACT_RUNS = {"lanes": "number of exact lanes", "chip": "chip", "jaxlib": "jaxlib"}


def read_config(run: PathLike | Location) -> dict[str, Any]:
    """A run's `config.json`: its "settings", "model" shapes, "versions" and "changes", and the trainer's "metadata"."""
    folder = Location.of(run)
    if not (folder / CONFIG).exists():
        cause = f"has no {CONFIG}" if folder.exists() else "doesn't exist"
        raise InputError(f"The run folder {run} {cause}. Name the folder that a training wrote to.")
    return present_config((folder / CONFIG).read_versioned(FORMAT_VERSION))


@functools.cache
def versions() -> dict[str, str]:
    installed = {package: importlib.metadata.version(package) for package in _PACKAGES}
    return {"jaxpar": jaxpar.__version__, "python": platform.python_version(), **installed}


def require_same_run(run: Location, old: Config, settings: Mapping[str, Any], model: Mapping[str, Any]) -> None:
    """Raises if a program with these settings and shapes can't continue the run that `old` describes."""
    earlier = old["settings"]
    differences = [
        f"another {label} ({earlier[key]} in the run, {settings[key]} here)"
        for key, label in _FIXED.items()
        if key in settings and earlier.get(key, settings[key]) != settings[key]
    ]
    files, old_files = settings.get("files", {}), earlier.get("files", {})
    both_have_data = "data_length" in settings and "data_length" in earlier
    if both_have_data and (changed := [n for n in old_files | files if old_files.get(n) != files.get(n)]):
        differences.append(f"other data (a change in {shorten(changed)})")
    if model and (shapes := shape_differences(old["model"], model)):
        differences.append(f"another model ({shorten(shapes, 3, '; ')})")
    if differences:
        raise InputError(
            f"The run in {run} was made with {' and '.join(differences)}. "
            "Go back to its settings to continue it, or use another folder. With start_from= a new run there starts "
            "from this one's weights."
        )


class Change(NamedTuple):
    """One difference between two descriptions of a run, in words.

    Attributes:
        alters: What would have come out differently: the "weights", only the "scores", or None for neither.
    """

    text: str
    alters: str | None = "weights"


def changes_between(old: Config, new: Config) -> Iterator[Change]:
    """Finds all that a rerun has changed, apart from what it may not change at all."""
    # A run that is older than an option of the step was trained with that option's default.
    was, now = StepOptions(batch_size=1).settings() | old["settings"], new["settings"]
    for key in (key for key in was if key not in {*_FREE, *_FIXED, *_OF_EXACT_RUNS, "optimizer"}):
        # `accumulate` is how a run is fitted into another machine's memory.
        yield from (Change(x, None if key == "accumulate" else "weights") for x in _others({key: was[key]}, now))
    for key in _OF_EXACT_RUNS if was["lanes"] and now["lanes"] else ["lanes"]:
        if was.get(key) != now.get(key):
            values = f"{was.get(key)} in the run, {now.get(key)} here"
            yield Change(f"another {_OF_EXACT_RUNS[key]} ({values}), and so other bits", None)
    remats = [(each.get("remat") or None, each.get("remat_level") or "full") for each in (was, now)]
    if was["lanes"] and now["lanes"] and strict_json(remats[0]) != strict_json(remats[1]):
        yield Change("another remat, and so perhaps other bits", None)
    # Metadata may hold anything, such as the time. Settings that it repeats have been judged already.
    labels = flat(old["metadata"] or {}, "metadata")
    labels = {key: value for key, value in labels.items() if key.rpartition(".")[2] not in was.keys() | now.keys()}
    yield from (Change(text, None) for text in _others(labels, flat(new["metadata"] or {}, "metadata")))
    yield from _optimizer_changes(old, new)

    was, now = old["contents"], new["contents"]
    if differ(was.get("data"), now.get("data")):
        yield Change("other training data of the same length")
    if differ(was.get("validation"), now.get("validation")):
        yield Change("other validation data, whose scores can't be compared with the earlier ones", "scores")
    if was.get("trainable", now["trainable"]) != now["trainable"]:
        yield Change("other trainable parameters")
    for text in _others(flat(was.get("scalars", {}), "scalars"), flat(now["scalars"], "scalars")):
        yield Change(f"{text}, though the run keeps its present value until set_scalar changes it")
    if layers := list(_others(was.get("layers", {}), now["layers"])):
        yield Change(shorten(layers, 3))
    elif was.get("traced_by") == now.get("traced_by"):
        if differ(was.get("loss"), now.get("loss")):
            yield Change("another loss, or a model that computes something else")
        elif differ(was.get("eval_loss"), now.get("eval_loss")):
            yield Change("another eval_loss", "scores")


def _optimizer_changes(old: Config, new: Config) -> Iterator[Change]:
    if old["versions"]["optax"] != new["versions"]["optax"]:  # Its parts have other names and defaults then.
        was, now = ({k: x for k, x in _optimizer(each).items() if k.endswith("learning_rate")} for each in (old, new))
    else:
        was, now = _optimizer(old), _optimizer(new)
        texts = (each["contents"].get("optimizer", new["contents"]["optimizer"]) for each in (old, new))
        parts = [Counter(re.sub(r"\.0\b", "", part) for part in each) for each in texts]  # Use turns 100 into 100.0.
        if parts[0] != parts[1]:
            sides = ("it had", parts[0] - parts[1]), ("it now has", parts[1] - parts[0])
            listed = "; ".join(f"{words} {shorten(each, 4)}" for words, each in sides if each)
            yield Change(f"another optimizer or learning rate ({listed})")
            return
    yield from map(Change, _others(was, now))


def _optimizer(config: Config) -> dict[str, Any]:
    return flat(config["settings"].get("optimizer", {}), "optimizer")


def _others(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in (key for key in old if key in new and old[key] != new[key]):
        yield f"another {key} ({str(old[key])[:60]} in the run, {str(new[key])[:60]} here)"


def differ(old: Mapping[str, str] | None, new: Mapping[str, str] | None) -> bool:
    """Whether two sets of digests differ under any key that both have."""
    return bool(old and new and any(old[key] != new[key] for key in old.keys() & new.keys()))


def flat(value: Any, name: str) -> dict[str, Any]:
    """Turns nested dicts into one, whose keys are joined by dots and start with `name`."""
    if not isinstance(value, dict):
        return {name: value}
    return {k: v for key, inner in value.items() for k, v in flat(inner, f"{name}.{key}" if name else key).items()}
