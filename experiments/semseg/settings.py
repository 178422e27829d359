import re
from dataclasses import dataclass
from typing import Annotated, Literal

import tyro

import jaxpar
from experiments.shared.settings import ListSettings, PathOrUrl, Recipe, Schedule

MOST_CLASSES = 255
MASK_VALUES = 2**16
SMALLEST_SIDE = 16  # The UNet halves its input four times.


@dataclass(frozen=True, kw_only=True)
class SemsegSettings(ListSettings):
    RECIPE = Recipe(epochs=100, milestones=(60, 85))
    DATA = "a folder with train_list.txt. `python -m experiments.semseg.generate DIR` writes a synthetic one"

    data: PathOrUrl = None
    """A folder, an archive or a URL with lists of `IMAGE MASK` lines, or one list. For predict, any images too."""
    batch_size: int = 2
    """Examples per step, over all devices. The recipe has 2 for each device."""
    epochs: int | None = 100
    """The run's total length in passes over the data."""
    log_every: int = 10
    """Steps between lines of metrics.jsonl."""
    eval_every_epochs: int = 5
    """Epochs between validations."""
    save_every_epochs: int = 5
    """Epochs between checkpoints."""
    arch: Literal["unet", "resnet18", "resnet34", "resnet50", "resnet101", "resnet152"] | None = None  # type: ignore[assignment]
    """The UNet, or a ResNet under a feature pyramid. None is that of --weights, else unet."""
    weight_decay: float = 4e-5
    """L2 added to the gradient; for adamw, decoupled decay."""
    schedule: Schedule = "poly"
    """How the rate falls: to a tenth at each milestone, along a cosine, or as (1 - progress) ** 0.9."""

    image_size: tuple[int, int] = (512, 512)
    """The height and width that the network sees. Scores and predicted masks have each image's own size."""
    flip: bool = True
    """Mirror half of the training images."""
    classes: int | None = None
    """Masks hold the labels 0 to this - 1. None takes the classes from labels.txt, else from the training masks."""
    ignore_label: int = 255
    """The label that is left out of the loss and of every metric."""
    remap: Annotated[tuple[str, ...], tyro.conf.arg(metavar="FROM=TO ...")] = ()
    """Replaces values in the masks, before --ignore-label applies. Black-and-white masks need 255=1."""

    def check(self) -> None:
        super().check()
        self.require_sides(*self.image_size)
        if min(self.image_size) < SMALLEST_SIDE:
            raise jaxpar.InputError(f"--image-size needs sides of {SMALLEST_SIDE} or more, not {min(self.image_size)}.")
        self.require_between(2, MOST_CLASSES, "classes")
        self.require_between(0, MASK_VALUES - 1, "ignore_label")
        self.replacements()

    def replacements(self) -> dict[int, int]:
        pairs: dict[int, int] = {}
        for pair in filter(None, re.split(r"[\s,]+", " ".join(self.remap))):
            found = re.fullmatch(r"(\d{1,5})[=:](\d{1,5})", pair)
            if not found or max(map(int, found.groups())) >= MASK_VALUES:
                raise jaxpar.InputError(f"--remap takes pairs like 255=1, of values below {MASK_VALUES}, not {pair!r}.")
            if pairs.setdefault(int(found[1]), int(found[2])) != int(found[2]):
                raise jaxpar.InputError(f"--remap replaces {found[1]} twice. Keep one.")
        return pairs
