"""Synthetic scenes of mixed sizes in PaddleSeg's layout: discs, squares and triangles on a cloudy background.

Colours are random, so only its outline tells a shape's class. No score on them says anything about real images.
"""

from pathlib import Path

import numpy as np
import tyro
from PIL import Image, ImageDraw

from experiments.shared.folders import make_empty_folder

CLASSES = ("background", "disc", "square", "triangle")
SPLITS = {"train": 200, "val": 20, "test": 20}
_CORNERS = (32, 4, 3)


def draw_scene(rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """An image and its mask. As in PASCAL VOC, each shape's outline has the ignore label."""
    size = int(rng.integers(140, 200)), int(rng.integers(120, 160))
    image = Image.fromarray(rng.integers(0, 130, (4, 5, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    mask = Image.new("L", size)
    for quarter in rng.permutation(4)[: rng.integers(2, 5)]:
        label = int(rng.integers(1, len(CLASSES)))
        x, y = (np.array(divmod(quarter, 2)) + rng.uniform(0.4, 0.6, 2)) / 2 * size
        shape = (x, y, rng.uniform(20, 32)), _CORNERS[label - 1], rng.uniform(0, 360)
        ImageDraw.Draw(image).regular_polygon(*shape, fill=tuple(rng.integers(110, 256, 3).tolist()))
        ImageDraw.Draw(mask).regular_polygon(*shape, fill=label, outline=255)
    return image, mask


def main(folder: Path, /) -> None:
    """Writes 240 synthetic images with their masks and lists into a new or empty folder."""
    make_empty_folder(folder)
    for part in ("images", "masks"):
        (folder / part).mkdir()
    rng = np.random.default_rng(0)
    for split, count in SPLITS.items():
        pairs = [(f"images/{split}_{n:03d}.jpg", f"masks/{split}_{n:03d}.png") for n in range(count)]
        for pair in pairs:
            for picture, name in zip(draw_scene(rng), pair, strict=True):
                picture.save(folder / name, quality=90)
        (folder / f"{split}_list.txt").write_text("".join(f"{image} {mask}\n" for image, mask in pairs))
    (folder / "labels.txt").write_text("\n".join(CLASSES) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
