"""The pictures in a report: line charts and confusion matrices as inline SVG, and logged images."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
from PIL import Image

from jaxpar.report._media import png_of

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 220, 54, 18, 10, 34
_MOST_DOTS, _MOST_COUNTED, _MOST_NAMED, _LARGEST_PNG = 60, 20, 100, 40_000
COLOURS = 12  # As many as the style sheet has.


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
