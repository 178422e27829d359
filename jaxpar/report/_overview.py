"""`metrics.jsonl` in a bounded size. It is kept in `logs/`, so a report reads only the lines that have come since."""

import contextlib
import dataclasses
import json
import math
import zlib
from dataclasses import dataclass, field
from typing import Any

from jaxpar.report._records import METRICS, record_in, split_metrics
from jaxpar.storage import Location, Log

_FILE = "logs/overview.json"
_PLACE = ("kind", "step", "epoch")
_MOST_POINTS, _MOST_CURVES, _MOST_PARTS = 400, 100, 4


@dataclass
class Overview:
    """
    Attributes:
        lines: How many there are of each kind.
        points: By kind and name, means of neighbours as [count, step, value]. Each takes as many lines as the first.
        last_result: The newest epoch or validation.
        mark: The last line's segment, offset and checksum, which tell whether the file has been rewound since.
    """

    lines: dict[str, int] = field(default_factory=dict)
    points: dict[str, dict[str, list[list[float]]]] = field(default_factory=dict)
    last_step: int = 0
    last_line: dict[str, Any] = field(default_factory=dict)
    last_result: dict[str, Any] = field(default_factory=dict)
    mark: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, run: Location) -> "Overview":
        file, overview = Log(run, METRICS), cls()
        lines = file.lines()
        with contextlib.suppress(OSError, ValueError, TypeError, StopIteration):
            kept = cls(**json.loads((run / _FILE).read()))
            segment, offset, checksum = kept.mark
            if zlib.crc32(next(later := file.lines((segment, offset)))[1]) == checksum:
                overview, lines = kept, later
        drawn: dict[tuple[str, ...], list[str]] = {}
        for position, line in lines:
            if record := record_in(line):
                if (names := tuple(record)) not in drawn:
                    drawn = {**drawn, names: _drawn(record)} if len(drawn) < _MOST_CURVES else {names: _drawn(record)}
                overview._add(record, drawn[names])
                overview.mark = [*position, zlib.crc32(line)]
        return overview

    def keep(self, run: Location) -> None:
        (run / _FILE).write(json.dumps({each.name: getattr(self, each.name) for each in dataclasses.fields(self)}))

    def curves(self) -> dict[str, dict[str, list[tuple[float, float]]]]:
        """By kind and name, (step, value) pairs."""
        return {
            kind: {name: [(step, value) for _, step, value in points] for name, points in named.items()}
            for kind, named in self.points.items()
        }

    def _add(self, record: dict[str, Any], names: list[str]) -> None:
        kind, step = record["kind"], record["step"]
        self.lines[kind] = self.lines.get(kind, 0) + 1
        self.last_step, self.last_line = max(self.last_step, step), record
        if kind in ("epoch", "eval"):
            self.last_result = record
        curves = self.points.setdefault(kind, {})
        for name in names:
            value = record[name]
            if (
                isinstance(value, int | float)
                and math.isfinite(value)
                and (name in curves or len(curves) < _MOST_CURVES)
            ):
                _extend(curves.setdefault(name, []), [1, step, value])


def _drawn(record: dict[str, Any]) -> list[str]:
    """Values by class are left out. A few may as well be parts of the loss, such as loss/box."""
    single, by_class = split_metrics(record)
    parts = [f"{key}/{name}" for key, values in by_class.items() if len(values) <= _MOST_PARTS for name in values]
    return [*single, *parts] if record["kind"] != "log" else [name for name in record if name not in _PLACE]


def _extend(points: list[list[float]], point: list[float]) -> None:
    if points and points[-1][0] < points[0][0]:
        points[-1] = _mean(points[-1], point)
        return
    if len(points) == _MOST_POINTS:
        points[:] = map(_mean, points[::2], points[1::2])
    points.append(point)


def _mean(a: list[float], b: list[float]) -> list[float]:
    share = b[0] / (a[0] + b[0])
    return [a[0] + b[0], a[1] * (1 - share) + b[1] * share, a[2] * (1 - share) + b[2] * share]
