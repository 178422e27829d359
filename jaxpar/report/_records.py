"""Records: flat dicts of numbers, as in the history and in `metrics.jsonl`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxpar._errors import InputError, shorten
from jaxpar._files._writing import strict_json, write_atomically


def validation_prefixes(record: Mapping[str, float]) -> list[str]:
    """Such as "val/noisy/". Only its count of examples tells a named set from a metric with classes."""
    return [key.removesuffix("examples") for key in record if key.startswith("val/") and key.endswith("/examples")]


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
        shown = {key: value for key, value in shown.items() if "/" not in key.removeprefix("val/")} or shown
    return shorten((f"{key} {value:.4g}" for key, value in shown.items()), 12, "  ")


class MetricsFile:
    """`metrics.jsonl`, one JSON object per line."""

    def __init__(self, run: Path) -> None:
        self._path = run / "metrics.jsonl"

    def append(self, kind: str, record: Mapping[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(strict_json({"kind": kind, **record}) + "\n")

    def read(self) -> list[dict[str, Any]]:
        return [record for _, record in self._lines() if record]

    def _lines(self) -> Iterator[tuple[str, dict[str, Any] | None]]:
        """Each line with its record; None for a line that a kill cut short."""
        text = self._path.read_text(encoding="utf-8-sig", errors="replace") if self._path.exists() else ""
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
            (self._path.parent / "logs").mkdir(exist_ok=True)
            with (self._path.parent / "logs" / "metrics-superseded.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(later)
        write_atomically(self._path, "".join(kept))
