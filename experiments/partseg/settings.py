import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import jaxpar
from experiments.shared.settings import PathOrUrl, Settings


@dataclass(frozen=True, kw_only=True)
class PartsegSettings(Settings):
    NOT_SAVED: ClassVar[tuple[str, ...]] = (*Settings.NOT_SAVED, "category")
    MODEL = ("model", "normals")

    weights: PathOrUrl = None
    """The original's checkpoint, a run or an export. It decides --model and --normals."""
    batch_size: int = 16
    """Shapes per step, over all devices."""
    epochs: int | None = 251
    """The run's total length in passes over the data."""
    model: Literal["pointnet", "pointnet2-ssg", "pointnet2-msg"] = "pointnet2-msg"
    """PointNet, or PointNet++ with single- or multi-scale grouping."""
    points: int = 2048
    """Points drawn from each shape, with replacement."""
    normals: bool = False
    """Give the model each point's normal too."""
    most_parts: int = 8
    """A column that no header names as the label is taken for it only if a shape has at most this many values there."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """SGD has momentum 0.9."""
    learning_rate: float = 1e-3
    """The first rate."""
    learning_rate_decay: float = 0.5
    """Multiplies the rate every --decay-every-epochs."""
    min_learning_rate: float = 1e-5
    """The rate decays no further than this."""
    weight_decay: float | None = None
    """An L2 term in the gradient; None is 1e-4 for Adam and 0 for SGD."""
    bn_momentum: float = 0.1
    """The first weight of a new batch in batch norm's running statistics, as in PyTorch."""
    bn_momentum_decay: float = 0.5
    """Multiplies that weight every --decay-every-epochs."""
    min_bn_momentum: float = 0.01
    """That weight decays no further than this."""
    decay_every_epochs: int = 20
    """Epochs between steps of the rate and of the batch-norm momentum."""
    transform_penalty: float = 0.001
    """The weight of the regulariser on PointNet's feature transform."""
    scale: tuple[float, float] = (0.8, 1.25)
    """The range of a training shape's random scale."""
    shift: float = 0.1
    """The largest random shift of a training shape along each axis."""
    train_on_val: bool = True
    """Train on the val shapes too."""
    best_on: Literal["val", "test"] = "val"
    """The shapes whose instance mIoU picks the best checkpoint. With test, the test score is biased upward."""
    votes: int = 3
    """Passes of PointNet++, each with other centres, that evaluation and prediction average."""
    category: str | None = None
    """For predict: the shapes' category. None takes the run's only one, or that of each file's folder."""

    def check(self) -> None:
        super().check()
        self.require_positive("points", "learning_rate", "learning_rate_decay", "decay_every_epochs", "votes")
        self.require_positive("bn_momentum", "bn_momentum_decay", "most_parts")
        self.require_between(0, 1, "learning_rate_decay", "bn_momentum", "bn_momentum_decay", "min_bn_momentum")
        self.require_between(0, math.inf, "min_learning_rate", "weight_decay", "transform_penalty", "shift")
        if not 0 < self.scale[0] <= self.scale[1] < math.inf:
            raise jaxpar.InputError(f"--scale takes a low and a high factor above 0, like 0.8 1.25, not {self.scale}.")
        if self.data is None:
            raise jaxpar.InputError(
                "partseg needs --data: a folder or archive in the ShapeNet-part layout. "
                "`python -m experiments.partseg.generate DIR` writes a small one to try."
            )
