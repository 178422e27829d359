import math
from dataclasses import dataclass
from typing import Annotated, Literal

import tyro

import jaxpar
from experiments.shared.settings import PathOrUrl, Precision, Settings

BUILT_IN_TREES = ("cifar10", "tens", "superclasses")


@dataclass(frozen=True, kw_only=True)
class CifarSettings(Settings):
    MODEL = ("arch", "width", "depth", "tree")

    data: PathOrUrl = None
    """CIFAR-10 or -100 as distributed, class folders or IDX files (a folder, an archive or a URL), or tfds:NAME."""
    epochs: int | None = 300
    """The run's total length in passes over the data."""
    precision: Precision = "float16"
    """The type that layers compute in. Weights stay at least float32. On a CPU, float32 is the fastest."""
    log_every: int = 10
    """Steps between lines of metrics.jsonl."""

    arch: Literal["resnet", "convmixer"] = "resnet"
    """The network; with --tree, the network at each node."""
    width: int | None = None
    """Channels, in a ResNet those of the first stage. None is 16 for a ResNet and 256 for a ConvMixer."""
    depth: int | None = None
    """A ResNet's layers (8, 14, 20, ...) or a ConvMixer's blocks. None is 20 and 8."""
    tree: Annotated[str | None, tyro.conf.arg(metavar="{cifar10,tens,superclasses,FILE}")] = None
    """A tree of networks: CIFAR-10's eight nodes, groups of ten classes, CIFAR-100's superclasses, or a JSON file's."""
    image_size: int = 32
    """The side of the square that images are scaled to."""

    optimizer: Literal["adamw", "adam", "sgd", "lamb", "lion"] = "adamw"
    """The optimizer."""
    learning_rate: float = 5e-4
    """The peak of the one-cycle schedule."""
    weight_decay: float = 1e-3
    """Applied to every parameter."""
    clip_norm: float | None = 1.0
    """The limit on the gradient's global norm; None for no clipping."""

    augment: Literal["full", "light", "none"] = "full"
    """light is a random crop and a flip; full adds RandAugment and random erasing."""
    mix_alpha: float = 0.5
    """Mixup and cutmix draw their share from Beta(alpha, alpha). 0 turns both off."""
    label_smoothing: float = 0.1
    """The share of each training target that is spread over all classes."""
    val_fraction: float = 0.1
    """The share of the training images held out to rank checkpoints, if the data has no validation split."""
    keep_best: int | None = None
    """How many of the checkpoints with the best validation accuracy to keep (default: as the run did, else 10)."""

    def check(self) -> None:
        super().check()
        if self.data is None:
            raise jaxpar.InputError(
                "cifar needs --data: CIFAR-10 or -100, class folders, IDX files or tfds:NAME. For CIFAR-10, give "
                "--data https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
            )
        self.require_positive("width", "depth", "image_size", "learning_rate", "clip_norm", "keep_best")
        self.require_between(0, math.inf, "weight_decay", "mix_alpha")
        self.require_between(0, 1, "label_smoothing")
        self.require_between(0, 0.9, "val_fraction")
        if self.arch == "resnet" and self.depth is not None and (self.depth < 8 or self.depth % 6 != 2):
            raise jaxpar.InputError(f"A ResNet's --depth must be 6n + 2 (8, 14, 20, 32, ...), not {self.depth}.")
