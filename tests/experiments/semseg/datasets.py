"""Tiny segmentation sets of mixed sizes. A pixel's class is its brightest channel."""

import numpy as np
from PIL import Image

from experiments.semseg.experiment import Semseg
from experiments.semseg.settings import SemsegSettings

SIZES = [(20, 28), (45, 33), (9, 70), (32, 32), (61, 50)]


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)


def write_set(root, counts, values=(0, 1, 2)):
    rng = np.random.default_rng(0)
    for split, count in counts.items():
        lines = []
        for number in range(count):
            height, width = SIZES[number % len(SIZES)]
            blocks = rng.permutation(np.arange(4) % len(values)).reshape(2, 2)
            classes = blocks[np.arange(height) * 2 // height][:, np.arange(width) * 2 // width]
            mask = np.array(values)[classes]
            mask[: number % 4] = 255
            name = f"{split} é/写真 {number}.png"
            save(root / "images" / name, 200 * np.eye(3)[classes] + rng.integers(0, 50, (height, width, 3)))
            save(root / "masks" / name, mask)
            lines.append(f"images/{name} masks/{name}\n")
        (root / f"{split}_list.txt").write_text("".join(lines), encoding="utf-8")
    return root


def mask_path(root, split, number):
    return root / "masks" / f"{split} é" / f"写真 {number}.png"


def experiment(root, **settings):
    return Semseg(SemsegSettings(**{"data": str(root), "image_size": (18, 16), "width": 2, **settings}))
