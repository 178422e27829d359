"""The flags of the experiments that are built on the shared ResNet."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import tyro

import jaxpar
from experiments.shared.settings import Settings

Optimizer = Literal["sgd", "adam", "adamw"]
Schedule = Literal["step", "cosine", "poly"]
ListFile = Annotated[str | None, tyro.conf.arg(metavar="FILE")]


@dataclass(frozen=True)
class Recipe:
    """A published schedule, in epochs."""

    epochs: int
    milestones: tuple[int, ...]
    warmup_epochs: int = 0


@dataclass(frozen=True, kw_only=True)
class VisionSettings(Settings):
    RECIPE: ClassVar[Recipe]
    DATA: ClassVar[str]  # What --data must be, for the message when it is missing.

    weights: Annotated[str | None, tyro.conf.arg(metavar="NAME|PATH")] = None
    """A pretrained ResNet (a hub name, a folder or a file), the original's checkpoint, a run or an export."""
    arch: Literal["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"] | None = None
    """The ResNet. None is that of --weights, else resnet50."""
    width: int | None = None
    """Channels of the first stage. None is that of --weights, else 64."""
    freeze: int = 0
    """Keep the stem and this many of the ResNet's four stages as they are, batch statistics included."""

    optimizer: Optimizer = "sgd"
    """The optimizer; sgd has momentum 0.9."""
    learning_rate: float | None = None
    """The rate after the warm-up. None is 0.01 for sgd, and 0.001 for the Adams."""
    weight_decay: float = 1e-4
    """L2 added to the gradient; for adamw, decoupled decay."""
    schedule: Schedule = "step"
    """How the rate falls: to a tenth at each milestone, along a cosine, or as (1 - progress) ** 0.9."""
    milestones: tuple[int, ...] | None = None
    """The epochs at which the step schedule falls. None is the recipe's, stretched to the run's length."""
    warmup_epochs: float | None = None
    """How long the rate rises at first. None is the recipe's, stretched to the run's length."""

    def check(self) -> None:
        super().check()
        if self.data is None:
            raise jaxpar.InputError(f"Give --data: {self.DATA}.")
        if self.weights == "":
            raise jaxpar.InputError("--weights is empty. Give a hub name or a path, or leave the flag out.")
        self.require_positive("width", "learning_rate")
        self.require_between(0, 4, "freeze")
        self.require_between(0, math.inf, "weight_decay", "warmup_epochs")
        if self.milestones and min(self.milestones) < 1:
            raise jaxpar.InputError(f"--milestones are epochs from 1 on, not {min(self.milestones)}.")

    def peak_rate(self) -> float:
        return self.learning_rate or (0.01 if self.optimizer == "sgd" else 1e-3)

    def require_sides(self, *sides: int) -> None:
        if not all(1 <= side <= 8192 for side in sides):
            raise jaxpar.InputError(f"--image-size must be from 1 to 8192, not {' '.join(map(str, sides))}.")


@dataclass(frozen=True, kw_only=True)
class ListSettings(VisionSettings):
    """For data that list files describe."""

    PARTS_OF_DATA = ("train_list", "val_list", "test_list")

    train_list: ListFile = None
    """The list to train on, absolute or inside --data. None finds it by its name."""
    val_list: ListFile = None
    """Likewise, the list to validate on."""
    test_list: ListFile = None
    """Likewise, the list for the final metrics, eval and predict."""
