"""One self-contained page about one run or several. It has no script, and all text from a run is escaped."""

import base64
import io
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxpar.report._records import Record, cell_text, is_rate, png_of, split_metrics, stored_image
from jaxpar.report._summary import RunSummary, Series, Sweep, matrix_classes

GENERATOR = '<meta name="generator" content="jaxpar">'

Runs = Mapping[str, RunSummary]

_FEW_RUNS, _MOST_OPEN_ROWS, _MOST_CELLS, _MOST_SAMPLES, _MOST_MATRICES = 3, 40, 20_000, 120, 12
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 220, 54, 18, 10, 34
_MOST_DOTS, _MOST_COUNTED, _MOST_NAMED, _LARGEST_PNG = 60, 20, 100, 40_000
_COLOURS = 12  # As many as the style sheet has.


def page(sweep: Sweep) -> str:
    """The ranking lists all runs. The rest of the page shows as many of the best as there are colours."""
    title, runs = escape(sweep.title), dict(itertools.islice(sweep.runs.items(), _COLOURS))
    top = "".join(f"<p>{escape(text)}</p>" for text in _headlines(runs))
    if sweep.is_folder or len(runs) > 1:
        header, *rows = sweep.table()
        rest = f" The rest of this page shows the first {_COLOURS}." * (len(sweep.runs) > _COLOURS)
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
        + f'<div class="columns">{_results(runs)}{(_checkpoints(runs) + _time(runs)) * (len(runs) <= _FEW_RUNS)}</div>'
        + _section("Confusion matrices", matrices, "matrices")
        + _section("By class or part", tables)
        + _section("Settings", _settings(runs))
        + "</body></html>\n"
    )
    return html.encode("utf-8", "replace").decode()


def _headlines(runs: Runs) -> Iterator[str]:
    for name, run in runs.items():
        batch, devices, kind = map(run.settings.get, ("batch_size", "devices", "device_kind"))
        size = f"{run.steps:,} steps at batch {batch} on {devices} {kind} device(s); {run.weights:,} weights."
        for text in [size] * (len(runs) <= _FEW_RUNS) + run.changes:
            yield f"{name}: {text}" if len(runs) > 1 else text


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
                    curve = Curve(source, points, place % _COLOURS)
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
    if len(runs) > _FEW_RUNS:  # Then each run gets a row.
        keys = dict.fromkeys(key for column in columns.values() for key in column)
        columns = {key: {title: column.get(key, "") for title, column in columns.items()} for key in keys}
    return _section("Results", _columns(columns))


def _checkpoints(runs: Runs) -> str:
    rows, is_named = [], len(runs) > 1
    for name, run in runs.items():
        for step in [*run.best_steps, *sorted(run.checkpoints.keys() - run.best_steps, reverse=True)]:
            rows.append([*[name] * is_named, step, run.describe_score(step), ", ".join(run.roles(step))])
    marked = ["best" in str(row[-1]) for row in rows]
    return _section("Checkpoints", _table([*["run"] * is_named, "step", "score", ""], rows, marked))


def _time(runs: Runs) -> str:
    columns = {name: {phase: f"{s:,.1f} s" for phase, s in run.seconds.items()} for name, run in runs.items()}
    return _section("Time of the latest fit", _columns(columns))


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


def _settings(runs: Runs) -> str:
    columns = {
        name: {key: f"{x:.10g}" if isinstance(x, float) else x for key, x in (run.settings | run.versions).items()}
        for name, run in runs.items()
    }
    return "<p>Those that differ are marked.</p>" * (len(runs) > 1) + _columns(columns, mark_differences=True)


def _section(title: str, body: str, style: str = "") -> str:
    return body and f'<section><h2>{title}</h2><div class="{style}">{body}</div></section>'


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


@dataclass(frozen=True)
class Curve:
    """One line of a chart. Its `points` are finite pairs of a step and a value, and there is at least one."""

    label: str
    points: Sequence[Sequence[float]]
    colour: int
    dashed: bool = False


def chart(title: str, curves: Sequence[Curve], *, has_legend: bool = True) -> str:
    lines = [np.array(curve.points, float).clip(-1e300, 1e300) for curve in curves]
    every = np.concatenate(lines)
    steps, values = _ticks(0, every[:, 0].max(), least=1), _ticks(every[:, 1].min(), every[:, 1].max())

    def x(step: float) -> float:
        return round(float(np.interp(step, steps[[0, -1]], (_LEFT, _WIDTH - _RIGHT))), 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, values[[0, -1]], (_HEIGHT - _BOTTOM, _TOP))), 1)

    shapes = [f'<text x="{x(steps.mean())}" y="{_HEIGHT - 3}" text-anchor="middle">step</text>']
    shapes += [f'<text x="{x(s)}" y="{_HEIGHT - 19}" text-anchor="middle">{s:,.0f}</text>' for s in steps]
    for value in values:
        shapes.append(f'<path class="grid" d="M{_LEFT} {y(value)}H{_WIDTH - _RIGHT}"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{value:.5g}</text>')
    for curve, line in zip(curves, lines, strict=True):
        style, label = f"c{curve.colour}{' dashed' * curve.dashed}", escape(curve.label)
        points = " ".join(f"{x(s)},{y(v)}" for s, v in line)
        shapes.append(f'<polyline class="{style}" points="{points}"><title>{label}</title></polyline>')
        shapes += [
            f'<circle class="{style}" cx="{x(s)}" cy="{y(v)}" r="2.5"><title>{label}, step {s:,.0f}: {v:.5g}</title>'
            "</circle>"
            for s, v in line[-1 if len(line) > _MOST_DOTS else 0 :]
        ]
    return (
        f'<figure><figcaption>{escape(title)}</figcaption><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(title)} by step">{"".join(shapes)}</svg>{legend(curves) * has_legend}</figure>'
    )


def legend(curves: Sequence[Curve]) -> str:
    keys = (f'<span><i class="c{x.colour}{" dashed" * x.dashed}"></i>{escape(x.label)}</span>' for x in curves)
    return f'<p class="legend">{"".join(keys)}</p>'


def _ticks(low: float, high: float, least: float = 1e-30) -> np.ndarray:
    """About five round numbers that enclose the range, at least `least` apart."""
    if high - low <= 1e-4 * abs(high):
        margin = abs(high) / 10 or 1
        low, high = low - margin, high + margin
    rough = max((high - low) / 5, least)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return np.arange(first, max(math.ceil(high / gap), first + 1) + 1) * gap


def confusion(title: str, classes: Sequence[str], counts: np.ndarray) -> str:
    """Shades each cell by its share of the true class. With many classes, only some are named, and no cell is."""
    size, every = len(classes), math.ceil(len(classes) / _MOST_NAMED)
    cell = 40 if size <= 6 else 28 if size <= _MOST_COUNTED else 13 / every
    labels = [name if len(name) <= 22 else f"{name[:21]}…" for name in classes]
    margin, side = 28 + 7 * max(map(len, labels)), round(size * cell)
    shares = (counts / np.maximum(counts.sum(1, keepdims=True), 1e-30)).clip(0, 1)
    shades = Image.new("RGB", (size, size), "#2f7ed8")
    shades.putalpha(Image.fromarray(np.ceil(15 * shares).astype(np.uint8) * 12))
    shapes = [
        f'<image width="{side}" height="{side}" href="{_address(png_of(shades), "png")}"/>',
        f'<rect class="grid" width="{side}" height="{side}" fill="none"/>',
        f'<text x="{side / 2}" y="{14 - margin}" text-anchor="middle">predicted</text>',
        f'<text transform="rotate(-90)" x="{-side / 2}" y="{14 - margin}" text-anchor="middle">true</text>',
    ]
    for at in range(0, size, every):
        label, y = f"{escape(labels[at])}<title>{escape(classes[at])}</title>", round((at + 0.5) * cell + 4, 1)
        shapes.append(f'<text class="ink" x="-6" y="{y}" text-anchor="end">{label}</text>')
        shapes.append(f'<text class="ink" transform="rotate(-90)" x="6" y="{y}">{label}</text>')
    for (row, column), count in np.ndenumerate(counts if size <= _MOST_COUNTED else ()):
        text = f"{count:.3g}" if count < 1e3 else f"{count / 1e3:.0f}k" if count < 1e6 else f"{count / 1e6:.0f}M"
        place = f'x="{(column + 0.5) * cell}" y="{(row + 0.5) * cell + 4}" text-anchor="middle"'
        shapes.append(f'<text class="ink" {place}>{text}<title>{count:,.0f} in all</title></text>' * bool(count))
    errors = counts * (1 - np.eye(size))
    worst = zip(*np.unravel_index(np.argsort(-errors, None, "stable")[:3], errors.shape), strict=True)
    pairs = "; ".join(f"{classes[a]} taken for {classes[b]} ({errors[a, b]:,.0f})" for a, b in worst if errors[a, b])
    whole = margin + side + 1
    return (
        f'<figure style="width: {max(whole, 260)}px"><figcaption>{escape(title)}</figcaption><div class="scroll">'
        f'<svg width="{whole}" viewBox="{-margin} {-margin} {whole} {whole}" role="img" aria-label="{escape(title)}">'
        f"{''.join(shapes)}</svg></div>{pairs and f'<p>Commonest mistakes: {escape(pairs)}.</p>'}</figure>"
    )


def picture(png: bytes, label: str) -> str:
    """A logged image in a bounded size. A small one is enlarged, so that its pixels show."""
    image, kind = Image.open(io.BytesIO(png)), "png"
    if max(image.size) > 512 or len(png) > _LARGEST_PNG:
        image.thumbnail((512, 512))
        if len(png := png_of(image)) > _LARGEST_PNG:
            opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            opaque.convert("RGB").save(file := io.BytesIO(), kind := "jpeg", quality=70)
            png = file.getvalue()
    return f'<img class="{"small" * (image.width < 180)}" alt="{escape(label)}" src="{_address(png, kind)}">'


def _address(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
