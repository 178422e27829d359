"""A run folder's `config.json`, and the rules that keep one run from writing over another."""

import importlib.metadata
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import jaxpar
from jaxpar._errors import InputError, shorten
from jaxpar._trees import shape_differences
from jaxpar.runs._catalog import Catalog
from jaxpar.storage import Location, Log, PathLike, strict_json

FORMAT_VERSION = 2
_CONFIG = "config.json"
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_IDENTITY = {
    "data_length": "data length",
    "batch_size": "batch size",
    "seed": "seed",
    "epoch_steps": "number of steps in the first epoch (drop_last or sampler)",
}


def read_config(run: PathLike | Location) -> dict[str, Any]:
    """A run's `config.json`: its `"settings"`, `"model"` shapes, `"versions"`, and the trainer's `"metadata"`."""
    folder = Location.of(run)
    if not (folder / _CONFIG).exists():
        cause = f"has no {_CONFIG}" if folder.exists() else "doesn't exist"
        raise InputError(f"The run folder {run} {cause}. Name the folder that a training wrote to.")
    return (folder / _CONFIG).read_versioned(FORMAT_VERSION)


def continued_config(
    run: Location, settings: Mapping[str, Any], model: Mapping[str, Any], retired: Sequence[str]
) -> dict[str, Any] | None:
    """That of the run which these settings continue; None for a new one. A folder that holds another is refused.

    Settings that either side doesn't know yet aren't compared.
    """
    has_results = bool(Catalog(run).steps()) or any(Log(run, "metrics.jsonl").lines())
    if not (run / _CONFIG).exists():
        if has_results:
            raise InputError(f"{run} holds checkpoints or metrics but no {_CONFIG}. Restore it, or use another folder.")
        return None
    saved = read_config(run)
    if not has_results:  # A first attempt that failed at once leaves nothing to protect.
        return None
    differences = [
        f"another {label} ({saved['settings'][key]} in the run, {settings[key]} here)"
        for key, label in _IDENTITY.items()
        if key in settings and saved["settings"].get(key, settings[key]) != settings[key]
    ]
    files, earlier = settings.get("files", {}), saved["settings"].get("files", {})
    both_have_data = "data_length" in settings and "data_length" in saved["settings"]
    if both_have_data and (changed := [n for n in earlier | files if earlier.get(n) != files.get(n)]):
        differences.append(f"other data (a change in {shorten(changed)})")
    stored = {name: shape for name, shape in saved["model"].items() if name in model or name not in retired}
    if shapes := shape_differences(stored, model):
        differences.append(f"another model ({shorten(shapes, 3, '; ')})")
    if differences:
        raise InputError(
            f"The run in {run} was made with {' and '.join(differences)}. "
            "Go back to its settings to continue it, or use another folder. With start_from= a new run there starts "
            "from this one's weights."
        )
    return saved


def versions() -> dict[str, str]:
    installed = {package: importlib.metadata.version(package) for package in _PACKAGES}
    return {"jaxpar": jaxpar.__version__, "python": platform.python_version(), **installed}


def write_config(run: Location, config: Mapping[str, Any]) -> None:
    """`config` has the "settings", the "metadata", the "contents" and the "model"."""
    (run / _CONFIG).write(strict_json({"format_version": FORMAT_VERSION, "versions": versions(), **config}, 2) + "\n")
