"""What run folders say about their runs, for `report` and `inspect`: one run's summary, and a ranking of several."""

import contextlib
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from jaxpar._errors import InputError
from jaxpar.report._records import METRICS, Record, as_line, find_metric, record_in, split_metrics
from jaxpar.runs import Catalog, flat, is_higher_better, ranked, read_config
from jaxpar.storage import BucketError, Location, Log, PathLike

TIME_FILE, STATE_FILE, _OVERVIEW_FILE = "logs/time.json", "logs/state.txt", "logs/overview.json"
_MOST_POINTS, _MOST_CURVES, _MOST_PARTS = 400, 100, 4
_MOST_SAMPLES, _LONGEST_SAMPLE = 6, 2000
_DEPTH = 3


class Series(TypedDict):
    """One metric over a run. `last`, `lowest` and `highest` are a step and a value; the latter two may be empty."""

    scope: str
    points: list[list[float]]  # Means of neighbouring lines, as their count, their step and their value.
    last: list[Any]
    lowest: list[float]
    highest: list[float]


@dataclass
class Overview:
    """`metrics.jsonl` in a bounded size. It is kept in `logs/`, so a report reads only the lines that came since.

    Attributes:
        series: By the kind of line ("train", "epoch" or "log"), and then by key.
        samples: For each logged text or image, its value at a few steps, the first and the last among them.
        last: The newest line of each kind.
        mark: A line's position and checksum, which tell whether the file has been rewound since.
    """

    series: dict[str, dict[str, Series]] = field(default_factory=lambda: {"train": {}, "epoch": {}, "log": {}})
    samples: dict[str, list[list[Any]]] = field(default_factory=dict)
    last: dict[str, dict[str, Any]] = field(default_factory=dict)
    mark: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, run: Location, *, keep: bool = False) -> "Overview":
        file, overview = Log(run, METRICS), cls()
        lines = file.lines()
        with contextlib.suppress(OSError, ValueError, TypeError, StopIteration):
            kept = cls(**json.loads((run / _OVERVIEW_FILE).read()))
            segment, offset, checksum = kept.mark
            if zlib.crc32(next(later := file.lines((segment, offset)))[1]) == checksum:
                overview, lines = kept, later
        drawn: dict[tuple[str, ...], dict[str, str]] = {}
        for position, line in lines:
            if (record := record_in(line)) and record["kind"] == "end":
                overview.last["end"] = record  # It is removed when the run goes on, so nothing kept builds on it.
            elif record:
                if (names := (record["kind"], *record)) not in drawn:
                    drawn = {**(drawn if len(drawn) < _MOST_CURVES else {}), names: _drawn(record)}
                overview.add(record, drawn[names])
                overview.mark = [*position, zlib.crc32(line)]
        if keep:
            (run / _OVERVIEW_FILE).write(json.dumps(vars(overview)))
        if end := overview.last.get("end"):
            validated = {kind: x for kind, x in overview.last.items() if any(key.startswith("val/") for key in x)}
            overview.add(end, _drawn(end))
            overview.last |= validated | {"end": end}
        return overview

    def add(self, record: dict[str, Any], scopes: dict[str, str]) -> None:
        kind, step = record["kind"] if record["kind"] in ("train", "log") else "epoch", record["step"]
        self.last[kind], known = record, self.series[kind]
        if kind != "log":
            self.last.pop("end", None)
        for key, scope in scopes.items():
            if isinstance(value := record[key], (str, dict)):
                self._add_sample(key, step, value[:_LONGEST_SAMPLE] if isinstance(value, str) else value)
            elif key in known or len(known) < _MOST_CURVES:
                if key not in known:
                    known[key] = Series(scope=scope, points=[], last=[], lowest=[], highest=[])
                _extend(known[key], step, value)

    def _add_sample(self, key: str, step: int, value: Any) -> None:
        if key in self.samples or len(self.samples) < _MOST_CURVES:
            samples = self.samples[key] = [*self.samples.get(key, ()), [step, value]]
            if len(samples) > _MOST_SAMPLES:  # The one goes whose neighbours are closest to each other.
                del samples[min(range(1, _MOST_SAMPLES), key=lambda at: samples[at + 1][0] - samples[at - 1][0])]


def _drawn(record: Record) -> dict[str, str]:
    """The keys that get a curve, with their scopes. Classes get none, but a few values may be parts of the loss."""
    if record["kind"] == "log":
        return {key: "val/" * key.startswith("val/") for key in record if key not in ("kind", "step")}
    single, by_class = split_metrics(record)
    few = {metric: values for metric, values in by_class.items() if len(values) <= _MOST_PARTS}
    few = {metric: values for metric, values in few.items() if not matrix_classes(list(values))}
    return single | {f"{key}/{name}": key[: key.rfind("/") + 1] for key, values in few.items() for name in values}


def matrix_classes(cells: list[str]) -> list[str]:
    """If these names of a metric's values are "true/predicted" for all pairs of some classes, those classes."""
    size = math.isqrt(len(cells))
    classes = [cell[: len(cell) // 2] for cell in cells[:: size + 1]]
    pairs = (f"{true}/{predicted}" for true in classes for predicted in classes)
    return classes if size**2 == len(cells) > 1 and all(map(str.__eq__, cells, pairs)) else []


def _extend(series: Series, step: int, value: Any) -> None:
    series["last"], points = [step, value], series["points"]
    if not (isinstance(value, (float, int)) and math.isfinite(value)):
        return
    if not points or value < series["lowest"][1]:
        series["lowest"] = series["last"]
    if not points or value > series["highest"][1]:
        series["highest"] = series["last"]
    if points and points[-1][0] < points[0][0]:  # Each point is the mean of as many lines as the first.
        points[-1] = _mean(points[-1], [1, step, value])
        return
    if len(points) == _MOST_POINTS:
        points[:] = map(_mean, points[::2], points[1::2])
    points.append([1, step, value])


def _mean(a: list[float], b: list[float]) -> list[float]:
    share = b[0] / (a[0] + b[0])
    return [a[0] + b[0], a[1] * (1 - share) + b[1] * share, a[2] * (1 - share) + b[2] * share]


class RunSummary:
    """One run, as read from its folder.

    Attributes:
        checkpoints: Each one's score, by step. `best_steps` lists those with a score, from the best to the worst.
        last: The newest record of an epoch or a validation, or else of some training steps.
        best: The record of the best checkpoint, or else `last`.
        numbers: Every series by its key. Logged numbers are among them, as "log/NAME" if a metric has their name.
        state: How the latest `fit` ended: "finished", "interrupted", "failed" with the error, or "unfinished".
    """

    def __init__(self, folder: Location, *, keep_overview: bool = False) -> None:
        self.folder, self.config = folder, read_config(folder)
        self.settings = flat(self.config["settings"], "") | flat(self.config.get("metadata") or {}, "metadata")
        if "optimizer" not in self.config["settings"]:
            self.settings |= _from_parts(self.config.get("contents", {}).get("optimizer", ()))
        self.versions = {f"{package} version": version for package, version in self.config["versions"].items()}
        self.weights = sum(map(math.prod, self.config["model"].values()))
        self.changes = [f"From step {x['step']:,}: {'; '.join(x['what'])}." for x in self.config["changes"]]

        self.overview = overview = Overview.of(folder, keep=keep_overview)
        self.last: Record = overview.last.get("epoch") or overview.last.get("train", {})
        self.numbers = overview.series["train"] | overview.series["epoch"]
        self.logged = {f"log/{key}" if key in self.numbers else key: x for key, x in overview.series["log"].items()}
        self.numbers |= self.logged

        catalog = Catalog(folder)
        self.checkpoints = catalog.scores()
        self.best_steps, self.best = ranked(self.checkpoints), self.last
        if self.best_steps and (manifest := catalog.manifest(self.best_steps[0])):
            self.best = json.loads(as_line("eval", manifest["progress"]["history"][-1]))
        self.steps = max([0, *self.checkpoints, *(record["step"] for record in overview.last.values())])

        self.seconds: dict[str, float] = {}
        self.state = "not recorded"
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):  # A kill may have left none.
            self.seconds = {phase: float(x) for phase, x in json.loads((folder / TIME_FILE).read()).items()}
        with contextlib.suppress(OSError):
            self.state = (folder / STATE_FILE).read().decode(errors="replace")

    def describe_score(self, step: int) -> str:
        if (score := self.checkpoints[step]) is None:
            return "not scored"
        return f"{score.metric} {score.value:.4g}{' of the averaged weights' * score.averaged}"

    def roles(self, step: int) -> list[str]:
        return ["best"] * (self.best_steps[:1] == [step]) + ["latest"] * (step == max(self.checkpoints))


def _from_parts(parts: list[str]) -> dict[str, Any]:
    """Runs of format 2 may have their optimizer only as the texts of `optim.parts_of`."""
    settings: dict[str, Any] = {}
    for name, _, numbers in (part.removesuffix(")").rpartition("(") for part in parts):
        key, text = (f"optimizer.{name}", numbers) if numbers else ("optimizer.parts", name)
        settings[key] = f"{settings[key]}; {text}" if key in settings else text
    if rate := re.fullmatch(r"step_size=-([\d.e-]+)", settings.get("optimizer.scale", "")):
        del settings["optimizer.scale"]
        settings["optimizer.learning_rate"] = float(rate[1])
    return settings


@dataclass
class Sweep:
    """One run or several. Once `rank` has been called, `runs` go from the best to the worst.

    Attributes:
        damaged: Why each of the other runs can't be read, by name.
        is_folder: Whether the runs were found in a folder, and not named one by one.
    """

    title: str
    runs: dict[str, RunSummary]
    damaged: dict[str, str]
    is_folder: bool = False
    metric: str | None = None
    higher_is_better: bool = False

    def rank(self, name: str | None, higher_is_better: bool | None) -> None:
        """Ranks the runs by the best value of a metric; by default of the one that chose their best checkpoints."""
        known = {key: None for run in self.runs.values() for key in run.numbers}
        scores = (run.checkpoints[step] for run in self.runs.values() for step in run.best_steps[:1])
        chosen = {(score.metric, score.higher_is_better) for score in scores if score and score.metric in known}
        if name is None and len(chosen) == 1:
            self.metric = next(iter(chosen))[0]
        elif name is None:
            with contextlib.suppress(InputError):  # Runs with no loss in common are still listed.
                self.metric = find_metric("loss", known)
        else:
            is_logged = any(name in run.logged for run in self.runs.values()) and f"val/{name}" not in known
            self.metric = name if is_logged else find_metric(name, known)
        if self.metric is None:
            return
        if higher_is_better is None and len(stated := [x for metric, x in chosen if metric == self.metric]) == 1:
            higher_is_better = stated[0]
        try:
            self.higher_is_better = is_higher_better(self.metric, higher_is_better)
        except InputError:
            raise InputError(f"Is a higher {self.metric!r} better? Add --best highest or --best lowest.") from None
        sign = -1 if self.higher_is_better else 1
        places = {name: (0, sign * best[1]) if (best := self._best(run)) else (1, 0) for name, run in self.runs.items()}
        self.runs = {name: self.runs[name] for name in sorted(places, key=places.__getitem__)}

    def _best(self, run: RunSummary) -> list[float]:
        series = run.numbers.get(self.metric or "")
        return [] if series is None else series["highest"] if self.higher_is_better else series["lowest"]

    def describe(self) -> str:
        order = f"ranked by the {'highest' if self.higher_is_better else 'lowest'} {self.metric} that each reached"
        return f"{len(self.runs) + len(self.damaged)} run(s), {order if self.metric else 'not ranked (see --by)'}."

    def rows(self) -> list[dict[str, Any]]:
        """For each run, what the ranking says of it. A value that it lacks is left out."""
        rows, differing = [], self._differing()
        for number, (name, run) in enumerate(self.runs.items(), 1):
            row = {"run": name, "last step": run.steps, "state": run.state}
            if best := self._best(run):
                row |= {"rank": number, "best": best[1], "at step": best[0]}
            if self.metric in run.numbers:
                row["last"] = run.numbers[self.metric]["last"][1]
            rows.append(row | {"settings": {key: run.settings[key] for key in differing if key in run.settings}})
        return rows + [{"run": name, "state": f"damaged: {why}", "settings": {}} for name, why in self.damaged.items()]

    def table(self) -> list[list[Any]]:
        """The `rows` under a header. Settings keep all their digits, and the state comes last, as it may be long."""
        first, differing = ["rank", "run", "best", "at step", "last", "last step"], self._differing()
        table: list[list[Any]] = [[*first, *differing, "state"]]
        for row in self.rows():
            settings = (row["settings"].get(key, "") for key in differing)
            exact = [f"{value:.10g}" if isinstance(value, float) else value for value in settings]
            table.append([*("nan" if (x := row.get(key, "")) is None else x for key in first), *exact, row["state"]])
        return table

    def _differing(self) -> list[str]:
        keys = dict.fromkeys(key for run in self.runs.values() for key in run.settings)
        shown: dict[str, list[str]] = {}
        for key in sorted(keys, key=lambda key: not key.endswith((".name", ".schedule"))):
            column = [repr(run.settings[key]) if key in run.settings else "" for run in self.runs.values()]
            # That only Adam's runs have its b1 says nothing new beside the optimizer's name.
            kinds = (x for other, x in shown.items() if other.endswith((".name", ".schedule")) and "optimizer." in key)
            follows = len(set(column)) == 2 and "" in column
            if follows and any(len(set(zip(kind, column, strict=True))) == len(set(kind)) for kind in kinds):
                continue
            if len(set(column)) > 1 and column != shown.get(key.removeprefix("metadata.")):
                shown[key] = column
        return [key for key in keys if key in shown]


def read_runs(folders: Sequence[PathLike | Location]) -> Sweep:
    """Reads runs, each named by its own folder or by a folder that holds several."""
    places = [Location.of(folder) for folder in folders]
    names = [place.name for place in places]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    sweep = Sweep(" and ".join(names) if len(names) < 4 else "Comparison", {}, {})
    for name, place in zip(names, places, strict=True):
        found: dict[Location, str] = {}
        for path, run in _runs_in(place, f"{name}/" * (len(places) > 1), _DEPTH):
            if (target := Location.of(str(run))) not in found or target == run:  # A link to a run is no other run.
                found[target] = path.removesuffix("/")
        if place in found or not found:
            sweep.runs[name] = RunSummary(place)
            continue
        sweep.is_folder = True
        for run, path in found.items():
            try:
                sweep.runs[path] = RunSummary(run)
            except BucketError:
                raise
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                why = str(error) if isinstance(error, InputError | OSError) else f"its files can't be read ({error!r})"
                sweep.damaged[path] = why.replace(f"{run}/", "").replace(f"The run folder {run}", "it").split(". ")[0]
    return sweep


def _runs_in(folder: Location, path: str, depth: int) -> Iterator[tuple[str, Location]]:
    """Yields each folder that looks like a run, with its path. A `config.json` alone may also be a sweep's own."""
    try:
        names = folder.names()
    except PermissionError:
        return
    has_results = METRICS in names or "checkpoints" in names
    inside = [name for name in names if depth and not has_results and not name.startswith(".")]
    if runs := [run for name in inside for run in _runs_in(folder / name, f"{path}{name}/", depth - 1)]:
        yield from runs
    elif has_results or "config.json" in names:
        yield path, folder
