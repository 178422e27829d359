import math
from dataclasses import dataclass
from typing import Literal

import jaxpar
from experiments.shared.settings import Optimizer, PathOrUrl, Recipe, VisionSettings


@dataclass(frozen=True, kw_only=True)
class ReidSettings(VisionSettings):
    RECIPE = Recipe(epochs=120, milestones=(40, 70), warmup_epochs=10)
    DATA = "Market-1501 or DukeMTMC-reID. `python -m experiments.reid.generate DIR` writes a synthetic set"

    data: PathOrUrl = None
    """A folder, an archive or a URL with bounding_box_train, query and bounding_box_test."""
    epochs: int | None = 120
    """The run's total length in passes over the data."""
    eval_every_epochs: int = 10
    """Epochs between rankings of the gallery."""
    log_every: int = 32
    """Steps between lines of metrics.jsonl."""
    optimizer: Optimizer = "adam"
    """The network's optimizer; sgd has momentum 0.9."""
    learning_rate: float | None = 3.5e-4
    """The network's rate after the warm-up."""
    weight_decay: float = 5e-4
    """L2 added to the gradient; for adamw, decoupled decay."""

    per_identity: int = 4
    """K: the images of each identity in a batch. P is --batch-size / K."""
    image_size: tuple[int, int] = (256, 128)
    """The height and width that images are scaled to."""
    last_stride: Literal[1, 2] = 1
    """The stride of the ResNet's last stage."""
    stem_relu: bool | None = None
    """A ReLU after the first convolution, which the original lacks. None is as in a re-ID run, else False."""
    erasing: float = 0.5
    """The chance that a random box of a training image is erased."""
    label_smoothing: float = 0.1
    """The share of each identity target that is spread over all identities."""
    identity_weight: float = 1.0
    """The weight of the identity loss."""
    margin: float = 0.3
    """The triplet loss's margin."""
    center_weight: float = 5e-4
    """The weight of the center loss; 0 turns it off."""
    center_rate: float = 0.5
    """The rate of the centres' own SGD, whatever --center-weight is."""
    matches: int = 10
    """How many gallery images predict lists and draws for each query."""

    def check(self) -> None:
        super().check()
        self.require_sides(*self.image_size)
        self.require_between(2, math.inf, "per_identity")
        self.require_between(1, 100, "matches")
        self.require_between(0, 1, "erasing", "label_smoothing")
        self.require_between(0, math.inf, "identity_weight", "margin", "center_weight", "center_rate")

    def identities_per_batch(self) -> int:
        identities, rest = divmod(self.batch_size, self.per_identity)
        if rest or identities < 2:
            raise jaxpar.InputError(
                f"--batch-size {self.batch_size} must hold two or more whole identities of {self.per_identity} images "
                "(--per-identity)."
            )
        return identities
