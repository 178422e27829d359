from dataclasses import dataclass
from typing import Annotated, Literal

import tyro

from experiments.shared.settings import PathOrUrl, Recipe, VisionSettings


@dataclass(frozen=True, kw_only=True)
class ImagenetSettings(VisionSettings):
    RECIPE = Recipe(epochs=90, milestones=(30, 60, 80), warmup_epochs=5)
    DATA = "a folder or an archive with train/CLASS/IMAGE and val/CLASS/IMAGE, or just CLASS/IMAGE"
    PATHS = ("data", "val_data", "class_index")
    PARTS_OF_DATA = ("val_data",)

    data: PathOrUrl = None
    """Class folders, with or without train, val and test folders above them: a folder, an archive or a URL.
    Or shards, such as WebDataset's: a folder, a glob or an address in a bucket."""
    val_data: PathOrUrl = None
    """With shards: those to validate on. None takes the ones named val in --data's folder."""
    classes: int | None = None
    """With shards: the number of classes. None finds it in up to 20,000 examples, and is 1,000 for more."""
    batch_size: int = 256
    """Examples per step, over all devices."""
    epochs: int | None = 90
    """The run's total length in passes over the data."""
    learning_rate: float | None = None
    """The rate after the warm-up. None is 0.1 x batch size / 256 for sgd, and 0.001 for the Adams."""

    image_size: int = 224
    """The side of the square that the network sees. For eval and predict with no run, that of --weights."""
    smallest_crop: float = 0.08
    """The least share of an image's area that a training crop covers. Small images want 0.5 or more."""
    crop_fraction: float | None = None
    """The share of the short side that evaluation keeps. None is 0.875, or with no run, that of --weights."""
    class_index: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """With --weights and no run: the folder name of each output. None looks for imagenet_class_index.json."""
    layout: Literal["timm", "transformers"] | None = None
    """For export: which library loads the folder. None is that of the run's --weights, else timm at a width of 64."""

    def check(self) -> None:
        super().check()
        self.require_positive("classes")
        self.require_sides(self.image_size)
        self.require_between(0.001, 1, "smallest_crop")
        self.require_between(0.1, 1, "crop_fraction")

    def peak_rate(self) -> float:
        return self.learning_rate or (0.1 * self.batch_size / 256 if self.optimizer == "sgd" else 1e-3)
