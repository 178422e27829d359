"""Records: flat dicts of numbers, as in the history and in `metrics.jsonl`."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from jaxpar._errors import InputError, shorten
from jaxpar._files._writing import strict_json
from jaxpar.checkpoint._location import Location


def validation_prefixes(record: Mapping[str, float]) -> list[str]:
    """Such as "val/noisy/". Only its count of examples tells a named set from a metric with classes."""
    return [key.removesuffix("examples") for key in record if key.startswith("val/") and key.endswith("/examples")]


def scopes_of(record: Mapping[str, float]) -> list[str]:
    """The prefixes that name a validation set or a phase. Any other slash in a key comes before a class."""
    phases = [key.removesuffix("loss") for key in record if key.endswith("/loss")]
    return [*validation_prefixes(record), *phases, "val/", ""]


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


class MetricsFile:
    """`metrics.jsonl`, one JSON object per line."""

    def __init__(self, run: Location) -> None:
        self._file, self._superseded = run / "metrics.jsonl", run / "logs" / "metrics-superseded.jsonl"

    def append(self, kind: str, record: Mapping[str, Any]) -> None:
        line = {"kind": kind} | {"metric/kind" if name == "kind" else name: value for name, value in record.items()}
        self._file.append(f"{strict_json(line)}\n".encode())

    def read(self) -> list[dict[str, Any]]:
        return [record for _, record in self._lines() if record]

    def _lines(self) -> Iterator[tuple[str, dict[str, Any] | None]]:
        """Each line with its record; None for a line that a kill cut short."""
        text = self._file.read().decode("utf-8-sig", "replace") if self._file.exists() else ""
        for line in filter(str.strip, text.split("\n")):
            try:
                record = json.loads(line)
                is_whole = isinstance(record["step"], int) and "kind" in record
            except (ValueError, KeyError, TypeError):
                is_whole = False
            yield line + "\n", record if is_whole else None

    def rewind(self, step: int) -> None:
        """Moves lines from after `step` to `logs/`, since those steps are about to be taken and logged again."""
        kept: list[str] = []
        later: list[str] = []
        for line, record in self._lines():
            (kept if record and record["step"] <= step else later).append(line)
        if later:
            self._superseded.append("".join(later).encode())
        self._file.write("".join(kept))
