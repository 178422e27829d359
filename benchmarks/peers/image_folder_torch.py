"""ImageNet's training pipeline as torchvision runs it: Pillow in the worker processes of a `DataLoader`.

It stops at uint8 tensors, as jaxpar does. The usual conversion to normalised floats in the workers would slow it.
"""

import math
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image


def _crop_box(width: int, height: int) -> tuple[int, int, int, int]:
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), math.exp(random.uniform(-1, 1) * math.log(4 / 3))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down
    across, down = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def training_view(stored: Image.Image, size: int) -> torch.Tensor:
    image = stored if stored.mode == "RGB" else stored.convert("RGB")
    image = image.crop(_crop_box(*image.size)).resize((size, size), Image.Resampling.BILINEAR)
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return torch.from_numpy(np.array(image))


class ImageFolder(torch.utils.data.Dataset):
    def __init__(self, root: Path, size: int) -> None:
        self.size = size
        folders = enumerate(sorted(root.iterdir()))
        self.examples = [(str(path), label) for label, folder in folders for path in sorted(folder.iterdir())]

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.examples[index]
        with Image.open(path) as stored:
            return training_view(stored, self.size), label


def loader(root: Path, size: int, batch_size: int, workers: int) -> torch.utils.data.DataLoader:
    """The workers live on between epochs. They are spawned, since forking a process that runs JAX can deadlock."""
    return torch.utils.data.DataLoader(
        ImageFolder(root, size),
        batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context="spawn",
    )
