"""What a rerun has changed that it may change. Each is named, since the result is no longer that of one setting."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from jaxpar._errors import shorten
from jaxpar.runs._run_folder import versions
from jaxpar.storage import strict_json

_SETTINGS = ("shuffle", "drop_last", "precision", "matmul_precision", "accumulate", "ema")
_OF_EXACT_RUNS = {"lanes": "number of exact lanes", "chip": "chip", "jaxlib": "jaxlib"}


def changes_of(saved: Mapping[str, Any], config: Mapping[str, Any]) -> Iterator[str]:
    """Between two contents of `config.json`, apart from the data. What either doesn't know isn't compared."""
    config = json.loads(strict_json(config))
    old, new = saved["settings"], config["settings"]
    yield from _differences({key: old[key] for key in _SETTINGS if key in old}, new)
    for key in _OF_EXACT_RUNS if old.get("lanes") and new.get("lanes") else ["lanes"]:
        if old.get(key) != new.get(key):
            yield f"another {_OF_EXACT_RUNS[key]} ({old.get(key)} in the run, {new.get(key)} here), and so other bits"
    # Settings that are repeated in the metadata have been judged already.
    metadata = flat(saved.get("metadata") or {}, "metadata")
    own = {key: value for key, value in metadata.items() if key.rpartition(".")[2] not in old.keys() | new.keys()}
    yield from _differences(own, flat(config["metadata"] or {}, "metadata"))

    old, new = saved.get("contents", {}), config["contents"]
    if old.get("trainable", new["trainable"]) != new["trainable"]:
        yield "other trainable parameters"
    if "optimizer" in old and saved["versions"]["optax"] == versions()["optax"]:
        gone, come = (Counter(a["optimizer"]) - Counter(b["optimizer"]) for a, b in ((old, new), (new, old)))
        if gone or come:
            parts = [f"{word} {shorten(each, 4)}" for word, each in (("it had", gone), ("it now has", come)) if each]
            yield f"another optimizer or learning rate ({'; '.join(parts)})"


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in (key for key in old if key in new and old[key] != new[key]):
        yield f"another {key} ({str(old[key])[:60]} in the run, {str(new[key])[:60]} here)"


def differ(old: Mapping[str, str] | None, new: Mapping[str, str] | None) -> bool:
    """Of two fingerprints of data."""
    return bool(old and new and any(old[key] != new[key] for key in old.keys() & new.keys()))


def flat(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {name: value}
    return {k: v for key, inner in value.items() for k, v in flat(inner, f"{name}.{key}" if name else key).items()}
