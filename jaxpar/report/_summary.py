"""What a run folder says about its run, for `report.html` and `inspect`."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxpar._files._writing import PathLike
from jaxpar.checkpoint._catalog import Catalog
from jaxpar.checkpoint._location import Location
from jaxpar.checkpoint._policy import Score, ranked
from jaxpar.checkpoint._run_folder import read_config
from jaxpar.report._records import MetricsFile, scopes_of

Record = Mapping[str, Any]

_TIME_FILE = "logs/time.json"


@dataclass(frozen=True)
class RunSummary:
    """
    Attributes:
        records: The lines of `metrics.jsonl`.
        checkpoints: Each one's score, by step.
        seconds: Where the time of the latest `fit` went.
    """

    config: dict[str, Any]
    records: list[dict[str, Any]]
    checkpoints: dict[int, Score | None]
    seconds: dict[str, float]

    @classmethod
    def read(cls, run: PathLike | Location) -> "RunSummary":
        folder, config, seconds = Location.of(run), read_config(run), {}
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):  # A kill may have left none.
            seconds = {phase: float(x) for phase, x in json.loads((folder / _TIME_FILE).read()).items()}
        return cls(config, MetricsFile(folder).read(), Catalog(folder).scores(), seconds)

    @property
    def best_steps(self) -> list[int]:
        return ranked(self.checkpoints)

    @property
    def last(self) -> Record:
        """The newest epoch or validation, else the newest line."""
        return next((r for r in reversed(self.records) if r["kind"] != "train"), (self.records or [{}])[-1])

    @property
    def best(self) -> Record:
        """The record of the best checkpoint, else the last."""
        return next((r for r in self.records if r["kind"] != "train" and [r["step"]] == self.best_steps[:1]), self.last)

    @property
    def settings(self) -> dict[str, Any]:
        """The trainer's settings and its metadata, flat."""
        return _flat(self.config["settings"], "") | _flat(self.config.get("metadata") or {}, "metadata")


def write_time(run: Location, seconds: Mapping[str, float]) -> None:
    (run / _TIME_FILE).write(json.dumps(seconds))


def split_metrics(record: Record) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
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


def _flat(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {name: value}
    return {k: v for key, inner in value.items() for k, v in _flat(inner, f"{name}.{key}" if name else key).items()}
