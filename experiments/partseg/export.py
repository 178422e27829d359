"""Labelled clouds as coloured PLY files and PNG previews."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE = 256
# Turns about the y axis, which is up in ShapeNet, and then tilts: two oblique views and one from above.
VIEWS = ((0.7, 0.4), (2.6, -0.3), (0.0, np.pi / 2))


def palette(count: int) -> np.ndarray:
    """`[count, 3]` bytes. Hues a golden angle apart stay distinct however many there are."""
    colours = [colorsys.hsv_to_rgb((0.58 + 0.382 * i) % 1, 0.8, 0.9) for i in range(count)]
    return (255 * np.array(colours)).astype(np.uint8)


def write_ply(path: Path, xyz: np.ndarray, colours: np.ndarray, labels: np.ndarray) -> None:
    properties = ["double x", "double y", "double z", "uchar red", "uchar green", "uchar blue", "int label"]
    header = ["ply", "format ascii 1.0", f"element vertex {len(xyz)}", *(f"property {p}" for p in properties)]
    rows = np.column_stack([xyz, colours, labels])
    np.savetxt(path, rows, ["%.15g"] * 3 + ["%d"] * 4, header="\n".join([*header, "end_header"]), comments="")


def preview(xyz: np.ndarray, colours: np.ndarray, legend: dict[int, np.ndarray]) -> Image.Image:
    """Three views of points in the unit sphere, above each label in its colour."""
    image = Image.fromarray(np.concatenate([_view(xyz, colours, *angles) for angles in VIEWS], 1))
    draw = ImageDraw.Draw(image)
    left = 8.0
    for label, colour in legend.items():
        draw.rectangle((left, SIDE - 16, left + 10, SIDE - 6), fill=tuple(colour.tolist()))
        draw.text((left + 14, SIDE - 17), str(label), fill="black")
        left += 26 + draw.textlength(str(label))
    return image


def _view(xyz: np.ndarray, colours: np.ndarray, turn: float, tilt: float) -> np.ndarray:
    x, y, z = xyz.T
    right, ahead = x * np.cos(turn) + z * np.sin(turn), z * np.cos(turn) - x * np.sin(turn)
    up, near = y * np.cos(tilt) - ahead * np.sin(tilt), ahead * np.cos(tilt) + y * np.sin(tilt)
    far_first = np.argsort(near)
    rows, columns = (SIDE / 2 + 0.45 * SIDE * np.stack([-up, right])[:, far_first, None]).astype(int)
    shaded = colours[far_first] * (0.8 + 0.2 * near[far_first, None])
    pixels = np.full((SIDE, SIDE, 3), 255, np.uint8)
    pixels[rows + np.array([0, 0, 1, 1]), columns + np.array([0, 1, 0, 1])] = shaded[:, None]
    return pixels
