"""One self-contained page about one run or several. It has no script, and all text from a run is escaped."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from jaxpar.report._chart import COLOURS, Curve, chart, confusion, legend, picture
from jaxpar.report._media import stored_image
from jaxpar.report._records import Record, cell_text, is_rate, split_metrics
from jaxpar.report._summary import RunSummary, Series, matrix_classes
from jaxpar.report._sweep import Sweep

GENERATOR = '<meta name="generator" content="jaxpar">'

Runs = Mapping[str, RunSummary]

_FEW_RUNS, _MOST_OPEN_ROWS, _MOST_CELLS, _MOST_SAMPLES, _MOST_MATRICES = 3, 40, 20_000, 120, 12
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def page(sweep: Sweep) -> str:
    """The ranking lists all runs. The rest of the page shows as many of the best as there are colours."""
    title, runs = escape(sweep.title), dict(itertools.islice(sweep.runs.items(), COLOURS))
    top = "".join(_headline(name, run, len(runs) > 1) for name, run in runs.items() if len(runs) <= _FEW_RUNS)
    if sweep.is_folder or len(runs) > 1:
        header, *rows = sweep.table()
        rest = f" The rest of this page shows the first {COLOURS}." * (len(sweep.runs) > COLOURS)
        top += f'<p>{escape(sweep.describe())}{rest}</p><div class="ranking">{_table(header, rows)}</div>'
    matrices, tables = _by_class(runs)
    html = (
        f'<!doctype html><html lang="en"><head><meta charset="utf-8">{GENERATOR}'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{title}</title><style>{Path(__file__).with_suffix('.css').read_text('utf-8')}</style></head><body>"
        f"<h1>{title}</h1>{top}"
        + _section("Curves", "".join(_charts(runs)), "charts")
        + _section("Images and text", "".join(_samples(runs)))
        + f'<div class="columns">{_results(runs)}{_checkpoints(runs)}{_time(runs)}</div>'
        + _section("Confusion matrices", matrices, "matrices")
        + _section("By class or part", tables)
        + _section("Changes on the way", "".join(_changes(runs)))
        + _section("Settings", _settings(runs))
        + "</body></html>\n"
    )
    return html.encode("utf-8", "replace").decode()


def _headline(name: str, run: RunSummary, named: bool) -> str:
    batch, devices, kind = map(run.settings.get, ("batch_size", "devices", "device_kind"))
    text = f"{run.steps:,} steps at batch {batch} on {devices} {kind} device(s); {run.weights:,} weights."
    return f"<p>{escape(f'{name}: {text}' if named else text)}</p>"


def _charts(runs: Runs) -> Iterator[str]:
    """A chart holds a metric's training and validation curves. With many runs, each of those has its own."""
    charts: dict[str, list[Curve]] = {}
    for number, (name, run) in enumerate(runs.items()):
        for metric, sources in _curves(run).items():
            for place, (source, series) in enumerate(sources.items()):
                points, title = sorted(point[1:] for point in series["points"]), metric
                if len(runs) > _FEW_RUNS:
                    curve, title = Curve(name, points, number), series["scope"] + metric
                elif len(runs) > 1:
                    curve = Curve(f"{name} {source}", points, number, source == "train" and len(sources) > 1)
                else:
                    curve = Curve(source, points, place % COLOURS)
                charts.setdefault(title, []).append(curve)
    if charts and len(runs) > _FEW_RUNS:
        yield legend([Curve(name, (), number) for number, name in enumerate(runs)])
    for title in sorted(charts, key=lambda x: (not x.endswith("loss"), is_rate(x) or x == "examples_per_second")):
        yield chart(title, charts[title], has_legend=len(runs) <= _FEW_RUNS)


def _curves(run: RunSummary) -> dict[str, dict[str, Series]]:
    """By metric and source. Training's come from the logged intervals or from the epochs, whichever are more."""
    train, epoch, own = (run.overview.series[kind] for kind in ("train", "epoch", "log"))
    counts = [sum(point[0] for point in each["loss"]["points"]) if "loss" in each else 0 for each in (train, epoch)]
    curves: dict[str, dict[str, Series]] = {}
    for plain, found in (("train", epoch | train if counts[0] > counts[1] else epoch), ("log", own)):
        for key, series in found.items():
            metric, source = key.removeprefix(series["scope"]), series["scope"][:-1]
            is_dull = plain == "train" and metric in ("skipped", "unreadable") and not any(series["highest"][1:])
            if series["points"] and not is_dull and (metric != "examples" or plain == "log"):
                sources = curves.setdefault(metric, {})
                sources[plain if source in sources else source or plain] = series
    return curves


def _samples(runs: Runs) -> Iterator[str]:
    """Each logged text or image: at a few steps of a single run, or at the last step of each of several."""
    names, room = dict.fromkeys(name for run in runs.values() for name in run.overview.samples), _MOST_SAMPLES
    for number, key in enumerate(names):
        figures = []
        for name, run in runs.items():
            for step, value in run.overview.samples.get(key, [])[-1 if len(runs) > 1 or len(names) > 20 else 0 :]:
                label = f"{name}, " * (len(runs) > 1) + f"step {step:,}"
                if isinstance(value, str):
                    body = f"<pre>\n{escape(value)}</pre>"
                else:
                    png = stored_image(run.folder, value)
                    body = picture(png, f"{key}, {label}") if png else "<p>Its file is missing or damaged.</p>"
                figures.append(f"<figure><figcaption>{escape(label)}</figcaption>{body}</figure>")
        is_wide = '<img class="small"' not in figures[-1]
        yield f'<h3>{escape(key)}</h3><div class="samples{" wide" * is_wide}">{"".join(figures)}</div>'
        if (room := room - len(figures)) <= 0 and number + 1 < len(names):
            yield f"<p>TensorBoard has these and {len(names) - number - 1} more.</p>"
            return


def _results(runs: Runs) -> str:
    def numbers(record: Record) -> dict[str, Any]:
        return {"step": record["step"], **{key: record[key] for key in split_metrics(record)[0]}} if record else {}

    columns = {}
    for name, run in runs.items():
        prefix = f"{name}, " * (len(runs) > 1)
        if run.best_steps and len(runs) <= _FEW_RUNS:
            columns[f"{prefix}best"] = numbers(run.best)
        columns[f"{prefix}last"] = numbers(run.last) | {key: series["last"][1] for key, series in run.logged.items()}
    return _section("Results", _columns(_turned(columns) if len(runs) > _FEW_RUNS else columns))


def _checkpoints(runs: Runs) -> str:
    rows, is_named = [], len(runs) > 1
    for name, run in runs.items():
        steps = [*run.best_steps, *sorted(run.checkpoints.keys() - run.best_steps, reverse=True)]
        for step in steps[: 1 if len(runs) > _FEW_RUNS else None]:
            rows.append([*[name] * is_named, step, run.describe_score(step), ", ".join(run.roles(step))])
    marked = ["best" in str(row[-1]) and len(runs) <= _FEW_RUNS for row in rows]
    return _section("Checkpoints", _table([*["run"] * is_named, "step", "score", ""], rows, marked))


def _time(runs: Runs) -> str:
    columns = {name: {phase: f"{s:,.1f} s" for phase, s in run.seconds.items()} for name, run in runs.items()}
    return _section("Time of the latest fit", _columns(_turned(columns) if len(runs) > _FEW_RUNS else columns))


def _by_class(runs: Runs) -> tuple[str, str]:
    """The confusion matrices and the other tables, at the best checkpoint. Metrics of the same classes share one."""
    matrices: list[str] = []
    tables: dict[tuple[str, ...], dict[str, Record]] = {}
    for name, run in runs.items():
        metrics = split_metrics(run.best)[1]
        for metric, values in metrics.items():
            title = f"{metric}{f', {name}' * (len(runs) > 1)} at step {run.best['step']}"
            if len(runs) > _FEW_RUNS and f"val/{metric}" in metrics:
                continue
            if not (classes := matrix_classes(list(values))):
                tables.setdefault(tuple(values), {})[title] = values
            elif len(matrices) < _MOST_MATRICES:
                counts = np.nan_to_num(np.array(list(values.values()), float)).reshape(len(classes), -1)
                matrices.append(confusion(title, classes, counts))
    parts = []
    for names, columns in tables.items():
        state = " open" * (len(names) <= _MOST_OPEN_ROWS)
        rows, label = names[: _MOST_CELLS // len(tables) // (1 + len(columns))], f"{len(names):,} rows"
        if len(rows) < len(names):
            label = f"The first {len(rows):,} of {label}; metrics.jsonl has all"
        shown = {title: {name: values[name] for name in rows} for title, values in columns.items()}
        parts.append(f"<details{state}><summary>{label}</summary>{_columns(shown)}</details>")
    return "".join(matrices), "".join(parts)


def _changes(runs: Runs) -> Iterator[str]:
    for name, run in runs.items():
        yield from (f"<p>{escape(f'{name}. ' * (len(runs) > 1) + change)}</p>" for change in run.changes)


def _settings(runs: Runs) -> str:
    columns = {
        name: {key: f"{x:.10g}" if isinstance(x, float) else x for key, x in (run.settings | run.versions).items()}
        for name, run in runs.items()
    }
    return "<p>Those that differ are marked.</p>" * (len(runs) > 1) + _columns(columns, mark_differences=True)


def _section(title: str, body: str, style: str = "") -> str:
    return body and f'<section><h2>{title}</h2><div class="{style}">{body}</div></section>'


def _turned(columns: Mapping[str, Record]) -> dict[str, Record]:
    names = dict.fromkeys(name for column in columns.values() for name in column)
    return {name: {title: column.get(name, "") for title, column in columns.items()} for name in names}


def _columns(columns: Mapping[str, Record], *, mark_differences: bool = False) -> str:
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    return _table(["", *columns], rows, [mark_differences and any(x != row[1] for x in row[1:]) for row in rows])


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]], marked: Sequence[bool] = ()) -> str:
    head = "".join(f"<th>{escape(cell_text(name))}</th>" for name in header)
    body = "".join(
        f'<tr class="{"marked" * mark}">{"".join(f"<td>{escape(cell_text(value))}</td>" for value in row)}</tr>'
        for row, mark in zip(rows, marked or [False] * len(rows), strict=True)
    )
    return body and f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'
