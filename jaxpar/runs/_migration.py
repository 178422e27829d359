"""Brings what earlier releases stored into the present format, in memory, when it is opened.

No other module knows how those formats differ. The stored files are never rewritten.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import tensorstore

FORMAT_VERSION = 3
_MOMENTUM = "scalars/batch_norm_momentum"


def present_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Adds the parts of `config.json` that an earlier format lacks."""
    if stored["format_version"] < 3 and "settings" in stored:
        settings = dict(stored["settings"])
        if files := settings.get("files"):
            settings["files"] = {key.replace("lanes= and w", "strands= and w"): x for key, x in files.items()}
        return {"contents": {}, "changes": [], **stored, "settings": settings}
    return stored


def present_manifest(stored: dict[str, Any], read_config: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
    """Adds the parts of `checkpoint.json` that an earlier format lacks."""
    if stored["format_version"] < 2:
        stored["arrays"] = {name: {**info, "folder": "arrays"} for name, info in stored["arrays"].items()}
        stored |= {"cuts": {}, "hyperparameters": {}, "provisional": False}
    if stored["format_version"] < 3 and (score := stored["score"]) and any(x[:4] == "ema/" for x in stored["arrays"]):
        # Validation data, unlike a function, leaves a count of its examples, and was scored as the `Ema` said.
        examples = score["metric"].rpartition("/")[0] + "/examples"
        was_data = examples.startswith("val/") and examples in stored["progress"]["history"][-1]
        score["averaged"] = was_data and bool((read_config()["settings"].get("ema") or {}).get("validate"))
    return stored


def arrays_for(manifest: Mapping[str, Any], weights: Collection[str], stats: Collection[str]) -> dict[str, Any]:
    """The stored arrays that concern a model with these `weights`, of which `stats` are statistics.

    Format 1 trained the Python floats and the `State` of an Equinox model. Now the floats are constants, and the state
    has no place in the optimizer.
    """
    arrays = manifest["arrays"]
    if manifest["format_version"] > 1:
        return arrays
    numbers = [
        x.removeprefix("weights/") for x, info in arrays.items() if x.startswith("weights/") and not info["shape"]
    ]
    constants = tuple(f"/{name}" for name in numbers if name not in weights)
    untrained = constants + tuple(f"/{name}" for name in stats)
    return {x: info for x, info in arrays.items() if not x.endswith(untrained if "opt_state/" in x else constants)}


def corrected_values(manifest: Mapping[str, Any], read: Callable[[str], np.ndarray]) -> dict[str, float]:
    """The values to take in place of stored ones. Format 1 wrote NaN for "each batch norm's own momentum"."""
    return {_MOMENTUM: -1.0} if manifest["format_version"] == 1 and np.isnan(read(_MOMENTUM)) else {}


def unmerged_array(
    manifest: Mapping[str, Any], folder: str, key: str, database: Callable[[str], tensorstore.KvStore]
) -> tensorstore.KvStore | None:
    """Gathers an array that format 1 left in one database per process, as it did in a path with brackets."""
    if manifest["format_version"] > 1 or f"{folder}/manifest.ocdbt" in manifest["files"]:
        return None
    joined = tensorstore.KvStore.open("memory://").result()
    for file in (x for x in manifest["files"] if x.startswith(f"{folder}/") and x.endswith("/manifest.ocdbt")):
        part = database(file.removesuffix("/manifest.ocdbt")) / f"{key}/"
        for name in part.list().result():
            joined[name] = part[name]
    return joined
