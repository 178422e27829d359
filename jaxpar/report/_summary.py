"""What a run folder says about its run, for `report.html` and `inspect`."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxpar.report._overview import Overview
from jaxpar.report._records import as_line
from jaxpar.runs import Catalog, Score, flat, ranked, read_config
from jaxpar.storage import Location, PathLike

Record = Mapping[str, Any]

_TIME_FILE = "logs/time.json"


@dataclass(frozen=True)
class RunSummary:
    """
    Attributes:
        checkpoints: Each one's score, by step.
        best_record: That of the best checkpoint.
        seconds: Where the time of the latest `fit` went.
    """

    config: dict[str, Any]
    overview: Overview
    checkpoints: dict[int, Score | None]
    best_record: Record | None
    seconds: dict[str, float]

    @classmethod
    def read(cls, run: PathLike | Location) -> "RunSummary":
        folder, config, seconds = Location.of(run), read_config(run), {}
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):  # A kill may have left none.
            seconds = {phase: float(x) for phase, x in json.loads((folder / _TIME_FILE).read()).items()}
        catalog = Catalog(folder)
        scores = catalog.scores()
        manifests = filter(None, map(catalog.manifest, ranked(scores)[:1]))
        best = [json.loads(as_line("eval", each["progress"]["history"][-1])) for each in manifests]
        return cls(config, Overview.of(folder), scores, next(iter(best), None), seconds)

    @property
    def best_steps(self) -> list[int]:
        return ranked(self.checkpoints)

    @property
    def last(self) -> Record:
        """The newest epoch or validation, else the newest line."""
        return self.overview.last_result or self.overview.last_line

    @property
    def best(self) -> Record:
        return self.best_record or self.last

    @property
    def settings(self) -> dict[str, Any]:
        """The trainer's settings and its metadata, flat."""
        return flat(self.config["settings"], "") | flat(self.config.get("metadata") or {}, "metadata")


def write_time(run: Location, seconds: Mapping[str, float]) -> None:
    (run / _TIME_FILE).write(json.dumps(seconds))
