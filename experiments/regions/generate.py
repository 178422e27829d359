"""`python -m experiments.regions.generate DIR`: synthetic scenes with regions and sentences.

A scene has twelve panels, each with its own colour and a rough place. Some panels bear a mark, which a sentence
describes. One scene in eight has only 0, 3, 5, 6 or 9 panels, and some have no sentence.
"""

import colorsys
import json
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from PIL import Image, ImageDraw

from experiments.regions.data.splits import NAMES_FILE
from experiments.shared.folders import make_empty_folder

SIDE, ROWS, COLUMNS = 96, 3, 4
NAMES = [f"{row}{column}" for row in "ABC" for column in range(1, COLUMNS + 1)]
FEW_PANELS = (3, 5, 6, 9, 0)
MARKED_SHARE = 0.35
INKS = ("black", "white")
# Strokes, from one point to another, in a square from -1 to 1; and the sentence.
MARKS: dict[str, tuple[list[tuple[float, ...]], str]] = {
    "bars": ([(-1, -0.6, 1, -0.6), (-1, 0.6, 1, 0.6)], "Two {ink} bars run across {name}."),
    "posts": ([(-0.6, -1, -0.6, 1), (0.6, -1, 0.6, 1)], "Upright {ink} posts stand in {name}."),
    "slash": ([(-1, 1, 1, -1)], "One {ink} slash cuts through {name}."),
    "cross": ([(-1, 0, 1, 0), (0, -1, 0, 1)], "A {ink} cross is drawn on {name}."),
    "ring": ([], "The {ink} ring lies within {name}."),
    "spot": ([], "Solid {ink} paint can be seen."),  # It names no panel, so reports have repeats to drop.
}
ABNORMAL = ("slash", "cross")
_FINE = 4  # Drawn this much larger, for smooth edges.

# A small model that learns these scenes on a CPU in minutes.
RECIPE = """\
# A reduced model for the synthetic scenes. Give it as --config.
image_size = 96
channels = 3
arch = "resnet18"
width = 16
stride = 8
anchor_sizes = [16, 22]
anchor_ratios = [1, 1.5]
proposals = [96, 96]
proposal_samples = 96
roi_size = 4
feature_width = 128
decoder = [2, 64, 4]
max_tokens = 12
slots = 16
batch_size = 16
accumulate = 1
steps = 1200
learning_rate = 3e-3
schedule = "cosine"
augment = false
eval_every_epochs = 4
"""


def scene(rng: np.random.Generator, panels: int) -> tuple[Image.Image, list[dict[str, Any]]]:
    image = Image.new("RGB", (SIDE * _FINE, SIDE * _FINE), tuple(rng.integers(100, 150, 3).tolist()))
    draw, regions = ImageDraw.Draw(image), []
    cell = np.array([SIDE / COLUMNS, SIDE / ROWS])
    drift = rng.uniform(-4, 4, 2)
    for place in sorted(rng.permutation(len(NAMES))[:panels].tolist()):
        sides = rng.uniform((15, 15), (22, 26))
        corner = (cell * divmod(place, COLUMNS)[::-1] + drift + rng.uniform(0, cell - sides)).clip(0, SIDE - sides)
        box = np.rint(np.concatenate([corner, corner + sides]) * _FINE)
        hue = 5 * place % len(NAMES) / len(NAMES)  # Neighbours get unlike hues.
        colour = colorsys.hsv_to_rgb(hue, 0.85, rng.uniform(0.75, 0.9))
        draw.rectangle((box - [0, 0, 1, 1]).tolist(), fill=tuple(round(255 * value) for value in colour))
        region: dict[str, Any] = {"name": NAMES[place], "box": (box / _FINE).tolist()}
        if rng.random() < MARKED_SHARE:
            mark, ink = str(rng.choice(list(MARKS))), str(rng.choice(INKS))
            _draw_mark(draw, mark, ink, (box[:2] + box[2:]) / 2)
            region |= {"sentence": MARKS[mark][1].format(ink=ink, name=NAMES[place]), "abnormal": mark in ABNORMAL}
        regions.append(region)
    noisy = np.asarray(image.reduce(_FINE)) + rng.normal(0, 4, (SIDE, SIDE, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), regions


def _draw_mark(draw: ImageDraw.ImageDraw, mark: str, ink: str, centre: np.ndarray) -> None:
    def placed(points: tuple[float, ...]) -> list[float]:
        return list(np.tile(centre, 2) + 5.5 * _FINE * np.array(points))

    for stroke in MARKS[mark][0]:
        draw.line(placed(stroke), fill=ink, width=5 * _FINE // 2)
    if mark in ("ring", "spot"):
        draw.ellipse(placed((-1, -1, 1, 1)), fill=ink if mark == "spot" else None, outline=ink, width=2 * _FINE)


def write_scenes(root: Path, counts: dict[str, int], seed: int = 0) -> None:
    """One table in the JSON Lines layout for each of `counts`. No two scenes share their random draws."""
    (root / "images").mkdir(parents=True)
    (root / NAMES_FILE).write_text("\n".join(NAMES) + "\n")
    (root / "recipe.toml").write_text(RECIPE)
    for stream, (split, count) in enumerate(counts.items()):
        lines = []
        for number in range(count):
            panels = len(NAMES) if number % 8 else FEW_PANELS[number // 8 % len(FEW_PANELS)]
            image, regions = scene(np.random.default_rng((seed, stream, number)), panels)
            name = f"images/synthetic-{split}-{number:05d}.png"
            image.save(root / name, compress_level=1)
            lines.append(json.dumps({"image": name, "synthetic": True, "regions": regions}) + "\n")
        (root / f"{split}.jsonl").write_text("".join(lines))


def main(folder: Path, /) -> None:
    """Writes 3,000 synthetic scenes to train on, 100 to validate on and 300 to test on, into a new or empty folder."""
    make_empty_folder(folder)
    write_scenes(folder, {"train": 3000, "valid": 100, "test": 300})


if __name__ == "__main__":
    tyro.cli(main)
