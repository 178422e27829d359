"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 220, 54, 18, 10, 34
_MOST_DOTS = 60
COLOURS = 6  # As many as the style sheet has.


@dataclass(frozen=True)
class Curve:
    """`points` are finite (step, value) pairs, at least one."""

    label: str
    points: Sequence[tuple[float, float]]
    colour: int
    dashed: bool = False


def chart(title: str, curves: Sequence[Curve]) -> str:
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
        shapes.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{value:.6g}</text>')
    legend = []
    for curve, line in zip(curves, lines, strict=True):
        style, label = f"c{curve.colour % COLOURS}{' dashed' * curve.dashed}", escape(curve.label)
        legend.append(f'<span><i class="{style}"></i>{label}</span>')
        shapes.append(f'<polyline class="{style}" points="{" ".join(f"{x(s)},{y(v)}" for s, v in line)}"/>')
        shapes += [
            f'<circle class="{style}" cx="{x(s)}" cy="{y(v)}" r="2.5"><title>{label}, step {s:,.0f}: {v:.5g}</title>'
            "</circle>"
            for s, v in line[-1 if len(line) > _MOST_DOTS else 0 :]
        ]
    return (
        f'<figure><figcaption>{escape(title)}</figcaption><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(title)} by step">{"".join(shapes)}</svg><p class="legend">{"".join(legend)}</p></figure>'
    )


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
