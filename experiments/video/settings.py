from dataclasses import dataclass

import jaxpar
from experiments.shared.settings import ListSettings, PathOrUrl, Recipe


@dataclass(frozen=True, kw_only=True)
class VideoSettings(ListSettings):
    RECIPE = Recipe(epochs=70, milestones=(40, 60))
    DATA = "a folder or an archive with a training list, or with a folder of videos for each class"

    data: PathOrUrl = None
    """A folder, an archive or a URL with lists or class folders, or one list. For predict, any clips too."""
    batch_size: int = 16
    """Clips per step, over all devices."""
    epochs: int | None = 70
    """The run's total length in passes over the data."""
    log_every: int = 10
    """Steps between lines of metrics.jsonl."""

    frames: int = 8
    """A clip is cut into this many segments, and the network sees one frame of each."""
    image_size: int = 224
    """The side of the square that the network sees."""
    crop_fraction: float = 1.0
    """The share of the short side that evaluation keeps. For the authors' checkpoints with no run, their 0.875."""
    flip: bool = True
    """Mirror half of the training clips. Turn it off if classes depend on left and right."""
    shift: bool = True
    """Shift channels along time. Without it, the order of the frames makes no difference."""
    dropout: float = 0.5
    """The share of each frame's features that is dropped in training."""

    def check(self) -> None:
        super().check()
        self.require_sides(self.image_size)
        self.require_between(0.1, 1, "crop_fraction")
        self.require_between(1, 1024, "frames")
        if not 0 <= self.dropout < 1:
            raise jaxpar.InputError(f"--dropout must be at least 0 and below 1, not {self.dropout}.")
