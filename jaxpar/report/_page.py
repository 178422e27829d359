"""One self-contained page about one run or several. It has no script, and all text from a run is escaped."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from jaxpar.report._chart import Curve, chart
from jaxpar.report._records import split_metrics
from jaxpar.report._summary import RunSummary
from jaxpar.storage import Location, PathLike

GENERATOR = '<meta name="generator" content="jaxpar">'

Runs = Mapping[str, RunSummary]

_LONGEST_CELL, _MOST_OPEN_ROWS, _MOST_CELLS = 300, 40, 20_000


def read_runs(folders: Sequence[PathLike | Location]) -> dict[str, RunSummary]:
    names = [Location.of(folder).name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    return {name: RunSummary.read(folder) for name, folder in zip(names, folders, strict=True)}


def page(runs: Runs) -> str:
    title = escape(" and ".join(runs))
    html = (
        f'<!doctype html><html lang="en"><head><meta charset="utf-8">{GENERATOR}'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title}</title><style>{Path(__file__).with_suffix('.css').read_text('utf-8')}</style></head><body>"
        f"<h1>{title}</h1>{''.join(_headline(name, run, len(runs) > 1) for name, run in runs.items())}"
        + _section("Curves", "".join(_charts(runs)), "charts")
        + f'<div class="columns">{_results(runs)}{_checkpoints(runs)}{_time(runs)}</div>'
        + _section("By class or part", "".join(_by_class(runs)))
        + _section("Settings", _settings(runs))
        + "</body></html>\n"
    )
    return html.encode("utf-8", "replace").decode()


def _headline(name: str, run: RunSummary, named: bool) -> str:
    settings, weights = run.config["settings"], sum(map(math.prod, run.config["model"].values()))
    steps = max([*run.checkpoints, run.overview.last_step])
    text = (
        f"{steps:,} steps at batch {settings['batch_size']} on {settings['devices']} {settings['device_kind']} "
        f"device(s); {weights:,} weights."
    )
    return f"<p>{escape(f'{name}: {text}' if named else text)}</p>"


def _charts(runs: Runs) -> Iterator[str]:
    curves: dict[str, list[Curve]] = {}
    for number, (name, run) in enumerate(runs.items()):
        for metric, sources in _series(run).items():
            for place, (source, points) in enumerate(sources.items()):
                compared = Curve(f"{name} {source}", points, number, source == "train" and len(sources) > 1)
                curves.setdefault(metric, []).append(compared if len(runs) > 1 else Curve(source, points, place))
    for metric in sorted(curves, key=lambda name: (name != "loss", name in ("learning_rate", "examples_per_second"))):
        if metric != "examples" and any(value for curve in curves[metric] for _, value in curve.points):
            yield chart(metric, curves[metric])


def _series(run: RunSummary) -> dict[str, dict[str, list[tuple[float, float]]]]:
    """Points by metric and source. Training's come from the logged intervals or the epochs, whichever are more."""
    lines = run.overview.lines
    training_kind = "train" if lines.get("train", 0) > lines.get("epoch", 0) + lines.get("eval", 0) else "epoch"
    series: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for kind, curves in run.overview.curves().items():
        single, by_class = split_metrics(curves)
        named = [(*key.rpartition("/")[::2], points) for key, points in single.items()]
        for key, parts in by_class.items():
            source, _, family = key.rpartition("/")
            named += [(source, f"{family}/{name}", points) for name, points in parts.items()]
        for source, metric, points in named:
            if source.partition("/")[0] == "val" or kind in (training_kind, "log"):
                known = series.setdefault(metric, {}).setdefault(source or ("log" if kind == "log" else "train"), [])
                known[:] = sorted(known + points)
    return series


def _results(runs: Runs) -> str:
    columns = {}
    for name, run in runs.items():
        for label, record in (("best", run.best if run.best_steps else {}), ("last", run.last)):
            if record:
                columns[f"{name}, {label}" if len(runs) > 1 else label] = {
                    "step": record["step"],
                    **split_metrics(record)[0],
                }
    return _section("Results", _columns(columns))


def _checkpoints(runs: Runs) -> str:
    rows, marked = [], []
    for name, run in runs.items():
        best = run.best_steps
        for step in [*best, *sorted(run.checkpoints.keys() - best, reverse=True)]:
            score = run.checkpoints[step]
            roles = ["best"] * (best[:1] == [step]) + ["latest"] * (step == max(run.checkpoints))
            scored = f"{score.metric} {_text(score.value)}" if score else ""
            rows.append([*[name] * (len(runs) > 1), step, scored, ", ".join(roles)])
            marked.append("best" in roles)
    return _section("Checkpoints", _table([*["run"] * (len(runs) > 1), "step", "score", ""], rows, marked))


def _time(runs: Runs) -> str:
    columns = {name: {phase: f"{s:,.1f} s" for phase, s in run.seconds.items()} for name, run in runs.items()}
    return _section("Time of the latest fit", _columns(columns))


def _by_class(runs: Runs) -> Iterator[str]:
    """At the best checkpoint. Metrics of the same classes share a table."""
    tables: dict[tuple[str, ...], dict[str, Mapping[str, Any]]] = {}
    for name, run in runs.items():
        for metric, values in split_metrics(run.best)[1].items():
            title = f"{metric}, {name}" if len(runs) > 1 else metric
            tables.setdefault(tuple(values), {})[f"{title} at step {run.best['step']}"] = values
    for classes, columns in tables.items():
        state = " open" * (len(classes) <= _MOST_OPEN_ROWS)
        rows, label = classes[: _MOST_CELLS // len(tables) // (1 + len(columns))], f"{len(classes):,} rows"
        if len(rows) < len(classes):
            label = f"The first {len(rows):,} of {label}; metrics.jsonl has all"
        shown = {title: {name: values[name] for name in rows} for title, values in columns.items()}
        yield f"<details{state}><summary>{label}</summary>{_columns(shown)}</details>"


def _settings(runs: Runs) -> str:
    columns = {
        name: run.settings | {f"{package} version": version for package, version in run.config["versions"].items()}
        for name, run in runs.items()
    }
    return "<p>Those that differ are marked.</p>" * (len(runs) > 1) + _columns(columns, mark_differences=True)


def _section(title: str, body: str, style: str = "") -> str:
    return body and f'<section><h2>{title}</h2><div class="{style}">{body}</div></section>'


def _columns(columns: Mapping[str, Mapping[str, Any]], *, mark_differences: bool = False) -> str:
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    return _table(["", *columns], rows, [mark_differences and any(x != row[1] for x in row[1:]) for row in rows])


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]], marked: Sequence[bool]) -> str:
    def cells(tag: str, values: Iterable[Any]) -> str:
        return "".join(f"<{tag}>{escape(_text(value))}</{tag}>" for value in values)

    body = "".join(
        f'<tr class="{"marked" * mark}">{cells("td", row)}</tr>' for row, mark in zip(rows, marked, strict=True)
    )
    return body and f'<div class="scroll"><table><tr>{cells("th", header)}</tr>{body}</table></div>'


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.4g}"
    text = value if isinstance(value, str) else "none" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "…"
