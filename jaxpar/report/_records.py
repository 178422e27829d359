"""Records: flat dicts of numbers, as in the history and in `metrics.jsonl`."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from jaxpar._errors import InputError, shorten
from jaxpar.storage import Location, Log, Position, strict_json

METRICS = "metrics.jsonl"
_MOST_OWN_LINES = 1000


def validation_prefixes(record: Mapping[str, float]) -> list[str]:
    """Such as "val/noisy/". Only its count of examples tells a named set from a metric with classes."""
    return [key.removesuffix("examples") for key in record if key.startswith("val/") and key.endswith("/examples")]


def scopes_of(record: Mapping[str, float]) -> list[str]:
    """The prefixes that name a validation set or a phase. Any other slash in a key comes before a class."""
    phases = [key.removesuffix("loss") for key in record if key.endswith("/loss")]
    return [*validation_prefixes(record), *phases, "val/", ""]


def split_metrics(record: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """A record's single numbers by name, and its per-class ones by metric and class."""
    scopes = scopes_of(record)
    single: dict[str, Any] = {}
    by_class: dict[str, dict[str, Any]] = {}
    for key, value in record.items():
        scope = max((scope for scope in scopes if key.startswith(scope)), key=len)
        metric, slash, name = key.removeprefix(scope).partition("/")
        if slash:
            by_class.setdefault(scope + metric, {})[name] = value
        elif key not in ("kind", "step", "epoch"):
            single[key] = value
    return single, by_class


def curve_values(kind: str, record: Mapping[str, Any]) -> dict[str, float]:
    """A line's numbers under the names that TensorBoard and the trackers show, such as "train/loss"."""
    return {
        name if name.startswith("val/") or kind == "log" else f"{kind}/{name}": value
        for name, value in record.items()
        if name not in ("step", "epoch") and value is not None and (kind != "eval" or name.startswith("val/"))
    }


def find_metric(name: str, record: Mapping[str, float]) -> str:
    """The key that a user's name for a metric stands for: of the first validation set that has it, if there is any."""
    validated = any(key.startswith("val/") for key in record)
    keys = [prefix + name for prefix in ("val/", *validation_prefixes(record))]
    if not validated or name.startswith(("val/", "train/")):
        keys.append(name.removeprefix("train/"))
    for key in keys:
        if key in record:
            return key
    names = (f"train/{key}" if validated and not key.startswith("val/") else key for key in record)
    listed = shorten(sorted(names, key=lambda key: not key.startswith("val/")), 20)
    raise InputError(f"There is no metric {name!r} to judge the run by. Choose from {listed}.")


def summary(record: Mapping[str, float]) -> str:
    """One line for people. Per-class values are left to the files."""
    shown = {key: value for key, value in record.items() if key not in ("step", "epoch")}
    shown = {key: value for key, value in shown.items() if not key.endswith("examples") and (value or key != "skipped")}
    if len(shown) > 10:
        scopes = scopes_of(record)
        shown = {key: value for key, value in shown.items() if key[: key.rfind("/") + 1] in scopes} or shown
    return shorten((f"{key} {value:.4g}" for key, value in shown.items()), 12, "  ")


def record_in(line: bytes) -> dict[str, Any] | None:
    """None for a line that a kill cut short."""
    try:
        record = json.loads(line)
        return record if isinstance(record["step"], int) and isinstance(record["kind"], str) else None
    except (ValueError, KeyError, TypeError):
        return None


def as_line(kind: str, record: Mapping[str, Any]) -> str:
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
        elif record["kind"] != "log" or (earlier := earlier + 1) > _MOST_OWN_LINES:
            break
    return start
