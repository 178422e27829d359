import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

import jaxpar
from experiments.shared.settings import PathOrUrl, Settings, flag

NameOrPath = Annotated[str | None, tyro.conf.arg(metavar="NAME|PATH")]
_MODELS = ("weights", "tokenizer", "backbone_weights", "similarity_weights")
REQUESTS = ("regions", "boxes", "boxes_from_data")


@dataclass(frozen=True, kw_only=True)
class RegionsSettings(Settings):
    PATHS = (*Settings.PATHS, "cider_frequencies")
    NOT_SAVED = (*Settings.NOT_SAVED, "shuffle_features", *REQUESTS)
    MODEL = (
        *("image_size", "channels", "stride", "anchor_sizes", "anchor_ratios", "proposals", "proposal_samples"),
        *("roi_size", "feature_width", "decoder", "max_tokens", "tokenizer", "as_original"),
    )

    data: PathOrUrl = None
    """A folder, archive or URL with train, valid and test tables, or one table. predict also takes images."""
    accumulate: int = 4
    """Cut each batch into this many microbatches, to save memory."""
    epochs: int | None = 20
    """The length of all three stages together, in passes over the data."""
    weights: NameOrPath = None
    """RGRG's checkpoint, a run or an export; or a GPT-2 alone, kept frozen. None learns a decoder and its tokenizer."""
    tokenizer: NameOrPath = None
    """The pretrained decoder's tokenizer, if it isn't with --weights."""
    as_original: bool = False
    """Take on RGRG's quirks, so that an export gives the same results in its code. Its checkpoints imply this."""
    backbone_weights: NameOrPath = None
    """A pretrained ResNet to start from."""

    detector_steps: int | None = None
    """The length of the first stage, the detector alone. None is 30% of the run, or 0 from a whole model."""
    classifier_steps: int | None = None
    """The length of the second stage, which adds the classifiers. None is 10% of the run, or 0 likewise."""
    learning_rate: float = 5e-5
    """AdamW's rate."""
    weight_decay: float = 0.01
    """AdamW's decoupled decay."""
    schedule: Literal["plateau", "cosine"] = "plateau"
    """Halve the rate when the validation loss stalls; or warm up, then fall along a cosine."""
    augment: bool = True
    """Shift training images by up to 2% and turn them by up to 2 degrees."""

    image_size: int = 512
    """The side of the square that images are scaled and padded to."""
    channels: Literal[1, 3] = 1
    """1 reads images as grey, 3 in colour."""
    arch: Literal["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"] | None = None
    """The ResNet. None is that of --backbone-weights, else resnet50."""
    width: int | None = None
    """Channels of its first stage. None is that of --backbone-weights, else 64."""
    stride: Literal[8, 16, 32] = 32
    """Pixels per cell of the feature map. 16 and 8 leave out the ResNet's last stage, or last two."""
    anchor_sizes: tuple[float, ...] = (20, 40, 60, 80, 100, 120, 140, 160, 180, 300)
    """The square roots of the anchors' areas, in pixels."""
    anchor_ratios: tuple[float, ...] = (0.2, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.3, 1.5, 2.1, 2.6, 3, 5, 8)
    """The anchors' heights over their widths."""
    proposals: tuple[int, int] = (2000, 1000)
    """Proposals per image before suppression, in training and in evaluation."""
    proposal_samples: int = 512
    """How many of them a training step learns from."""
    roi_size: int = 8
    """The bins on each side of a pooled proposal."""
    feature_width: int = 1024
    """The width of the box head and of a region's feature."""
    decoder: tuple[int, int, int] = (24, 1024, 16)
    """The layers, width and heads of a decoder that is learned without --weights, or is in RGRG's checkpoint."""

    beams: int = 4
    """The beams of the search; 1 is greedy."""
    max_tokens: int = 300
    """The most tokens in a region's text, with its end token. Longer training texts are cut."""
    slots: int = 32
    """How many regions a device searches at a time. Fewer need less memory."""
    similarity_weights: NameOrPath = None
    """A BERT by which reports also lose near repeats (BERTScore above 0.9). None drops exact repeats only."""
    shuffle_features: bool = False
    """For eval, a control: the decoder gets each region's feature from the next image of the microbatch."""
    cider_frequencies: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """For original/cider: the original's .bin.gz, or a table of reports. None weighs all n-grams alike."""
    meteor: bool = True
    """Score with METEOR too, if Java and the meteor extra are installed."""

    regions: tuple[str, ...] = ()
    """For predict: describe these regions, instead of those that the model selects."""
    boxes: Annotated[tuple[float, ...], tyro.conf.arg(metavar="X1 Y1 X2 Y2 ...")] = ()
    """For predict: describe these boxes, in each image's own pixels, instead of detected regions."""
    boxes_from_data: bool = False
    """For predict: describe the boxes that the table in --data gives each image."""

    def __post_init__(self) -> None:
        for name in _MODELS:  # Not among PATHS, since a hub name must stay as it is.
            if getattr(self, name) and (path := Path(getattr(self, name)).expanduser()).exists():
                object.__setattr__(self, name, str(path.absolute()))

    def check(self) -> None:
        super().check()
        if self.data is None and self.to is None:
            raise jaxpar.InputError(
                "Give --data: a folder with train and test tables. "
                "`python -m experiments.regions.generate DIR` writes synthetic scenes."
            )
        for name in _MODELS:
            if getattr(self, name) == "":
                raise jaxpar.InputError(f"{flag(name)} is empty. Give a hub name or a path, or leave the flag out.")
        self.require_positive("learning_rate", "width", "roi_size", "feature_width", "beams", "max_tokens", "slots")
        self.require_between(0, math.inf, "weight_decay", "detector_steps", "classifier_steps")
        self.require_between(4, math.inf, "proposal_samples")
        self.require_between(1 + self.as_original, math.inf, "max_tokens")
        self.require_between(self.stride, 4096, "image_size")
        for name in ("anchor_sizes", "anchor_ratios", "proposals", "decoder"):
            values = getattr(self, name)
            if not values or not all(0 < value < math.inf for value in values):
                given = " ".join(map(str, values)) or "none"
                raise jaxpar.InputError(f"{flag(name)} needs values greater than 0, not {given}.")
        if len(asked := [flag(name) for name in REQUESTS if getattr(self, name)]) > 1:
            raise jaxpar.InputError(f"{asked[0]} and {asked[1]} each say what to describe. Give one of them.")
        for start in range(0, len(self.boxes), 4):
            box = self.boxes[start : start + 4]
            if len(box) < 4 or not (math.isfinite(sum(box)) and box[0] < box[2] and box[1] < box[3]):
                given = " ".join(f"{value:g}" for value in box)
                raise jaxpar.InputError(f"A box of --boxes is X1 Y1 X2 Y2, with X1 < X2 and Y1 < Y2, not {given}.")
        if self.decoder[1] % self.decoder[2]:
            raise jaxpar.InputError(f"--decoder: {self.decoder[2]} heads can't share a width of {self.decoder[1]}.")
