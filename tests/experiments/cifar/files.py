"""Writes small data sets in each format, from the formats' descriptions."""

import gzip
import pickle
import struct

import numpy as np
from PIL import Image


def random_images(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 32, 32, 3), np.uint8)


def write_batch(path, images, labels, coarse=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    planes = [b"".join(image[:, :, colour].tobytes() for colour in range(3)) for image in images]
    if path.suffix == ".bin":
        heads = zip(labels, strict=True) if coarse is None else zip(coarse, labels, strict=True)
        path.write_bytes(b"".join(bytes(head) + plane for head, plane in zip(heads, planes, strict=True)))
    else:
        batch = {b"labels": labels} if coarse is None else {"fine_labels": labels, "coarse_labels": coarse}
        path.write_bytes(pickle.dumps(batch | {"data": np.array([list(plane) for plane in planes], np.uint8)}, 2))


def write_idx(path, array, compress=False):
    content = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype("u1").tobytes()
    path.write_bytes(gzip.compress(content) if compress else content)


def write_folders(root, colours, count):
    """`count` noisy 8 x 8 pictures of each colour, in a folder named by its key."""
    rng = np.random.default_rng(count)
    for name, colour in colours.items():
        (root / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.clip(rng.normal(colour, 20, (8, 8, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{number}.png")
