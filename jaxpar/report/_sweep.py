"""Several runs side by side: ranked by one metric, with the settings in which they differ."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jaxpar._errors import InputError
from jaxpar.report._records import METRICS, find_metric
from jaxpar.report._summary import RunSummary
from jaxpar.runs import is_higher_better
from jaxpar.storage import BucketError, Location, PathLike

_DEPTH = 3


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
