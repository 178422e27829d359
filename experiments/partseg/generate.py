"""`python -m experiments.partseg.generate DIR` writes tables and lamps in the ShapeNet-part layout, with normals."""

import json
from pathlib import Path

import numpy as np
import tyro

from experiments.partseg.layout import CATEGORY_TABLE
from experiments.shared.folders import make_empty_folder

SPLITS = {"train": 24, "val": 4, "test": 4}


def _box(rng: np.random.Generator, count: int, centre: tuple[float, ...], half: tuple[float, ...]) -> np.ndarray:
    areas = 1 / np.array(half)
    normals = np.eye(3)[rng.choice(3, count, p=areas / areas.sum())] * rng.choice([-1, 1], (count, 1))
    return np.hstack([np.where(normals == 0, rng.uniform(-1, 1, (count, 3)), normals) * half + centre, normals])


def _cone(rng: np.random.Generator, count: int, heights: tuple[float, float], radii: tuple[float, float]) -> np.ndarray:
    angle, along = rng.uniform(0, 2 * np.pi, count), rng.uniform(size=count)
    radius, rise = np.interp(along, (0, 1), radii), heights[1] - heights[0]
    normals = np.column_stack([rise * np.cos(angle), np.full(count, radii[0] - radii[1]), rise * np.sin(angle)])
    xyz = np.column_stack([radius * np.cos(angle), np.interp(along, (0, 1), heights), radius * np.sin(angle)])
    return np.hstack([xyz, normals / np.linalg.norm(normals, axis=1, keepdims=True)])


def _labelled(pieces: list[tuple[np.ndarray, int]], rng: np.random.Generator) -> np.ndarray:
    return rng.permutation(np.vstack([np.column_stack([piece, np.full(len(piece), label)]) for piece, label in pieces]))


def table(rng: np.random.Generator, points: int = 2560) -> np.ndarray:
    """Rows of `x y z nx ny nz label`: a top (0) on four legs (1)."""
    width, depth, height = rng.uniform((0.6, 0.3, 0.5), (1.0, 0.6, 1.0))
    leg, inset = points // 10, rng.uniform(0.7, 0.9)
    corners = [(x * inset * width, height / 2, z * inset * depth) for x in (-1, 1) for z in (-1, 1)]
    legs = [(_box(rng, leg, corner, (0.04, height / 2, 0.04)), 1) for corner in corners]
    return _labelled([(_box(rng, points - 4 * leg, (0, height + 0.03, 0), (width, 0.03, depth)), 0), *legs], rng)


def lamp(rng: np.random.Generator, points: int = 2560) -> np.ndarray:
    """Rows of `x y z nx ny nz label`: a base (2), a pole (3) and a shade (4)."""
    foot, height, rim, shade = rng.uniform((0.2, 0.7, 0.3, 0.3), (0.4, 1.3, 0.5, 0.5))
    quarter = points // 4
    pieces = [
        (_cone(rng, quarter, (0, 0.08), (foot, 0.03)), 2),
        (_cone(rng, quarter, (0.08, height), (0.03, 0.03)), 3),
        (_cone(rng, points - 2 * quarter, (height, height + shade), (rim, rim / 2)), 4),
    ]
    return _labelled(pieces, rng)


def main(folder: Path, /) -> None:
    """Writes 64 generated shapes into a new or empty folder."""
    make_empty_folder(folder)
    rng = np.random.default_rng(0)
    makers = {"tables": table, "lamps": lamp}
    for name in (*makers, "train_test_split"):
        (folder / name).mkdir(parents=True)
    (folder / CATEGORY_TABLE).write_text("Table\ttables\nLamp\tlamps\n")
    for split, count in SPLITS.items():
        entries = []
        for name, make in makers.items():
            for number in range(count):
                np.savetxt(folder / name / f"{split}_{number}.txt", make(rng), "%.6f")
                entries.append(f"shape_data/{name}/{split}_{number}")
        (folder / "train_test_split" / f"shuffled_{split}_file_list.json").write_text(json.dumps(entries, indent=0))


if __name__ == "__main__":
    tyro.cli(main)
