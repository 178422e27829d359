import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

import jaxpar
from experiments.shared.settings import PathOrUrl, Settings

ModelName = Annotated[str | None, tyro.conf.arg(metavar="NAME|DIR")]


@dataclass(frozen=True, kw_only=True)
class LmSettings(Settings):
    PATHS = ("data", "val_data")
    PARTS_OF_DATA = ("val_data", "mix", "shares")
    MODEL = ("tokenizer",)

    data: PathOrUrl = None
    """Documents or tokens: a file, a folder, a glob or a URL. Parquet, JSON Lines, text and token arrays are read."""
    val_data: PathOrUrl = None
    """Validation documents. None takes those named val or dev in --data's folder, else holds some out."""
    mix: Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATH ...")] = ()
    """Further data to train on."""
    shares: tuple[float, ...] = ()
    """The weights of --data and of each of --mix, as shares of the rows. By default they are equal."""
    text_column: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """The column of the text or of its tokens. None takes one with a usual name, such as text or tokens."""
    length: int | None = None
    """The tokens in a row. None is 256, or the model's limit if that is lower."""
    pack: bool = True
    """Fill each row with several documents. Otherwise each has a row of its own, which it must fit."""
    batch_size: int = 8
    """Rows per step, over all devices."""
    epochs: int | None = None
    """The run's total length in passes over the data. None is one pass, unless --steps is given."""

    weights: ModelName = None
    """A pretrained GPT-2 with its tokenizer: a hub name, a folder, a run or an export. None starts from scratch."""
    tokenizer: ModelName = None
    """From scratch: the model whose tokenizer is used. None takes each byte for a token."""
    decoder: Annotated[tuple[int, int, int], tyro.conf.arg(metavar="LAYERS WIDTH HEADS")] = (12, 768, 12)
    """From scratch: the model's size."""
    lora: Annotated[int | None, tyro.conf.arg(metavar="RANK")] = None
    """Freeze --weights, and train matrices of this rank beside each layer's queries and values."""

    learning_rate: float | None = None
    """AdamW's rate after the warm-up; it then falls to a tenth. None is 5e-5 for --weights alone, else 6e-4."""
    warmup: float = 0.05
    """The share of the run over which the rate rises."""
    weight_decay: float = 0.1
    """AdamW's decay, which spares norms and biases."""

    def __post_init__(self) -> None:
        if self.epochs is None and self.steps is None and not self.mix:
            object.__setattr__(self, "epochs", 1)
        for name in ("weights", "tokenizer"):  # Not among PATHS, since a hub name must stay as it is.
            if getattr(self, name) and (folder := Path(getattr(self, name)).expanduser()).exists():
                object.__setattr__(self, name, str(folder.absolute()))

    def check(self) -> None:
        if self.mix and (self.epochs or not self.steps):
            raise jaxpar.InputError("A mixture has no epochs. Give the run's length as --steps.")
        super().check()
        if self.data is None:
            raise jaxpar.InputError("Give --data: Parquet, JSON Lines, text or token files, as a path, glob or URL.")
        if self.shares and len(self.shares) != 1 + len(self.mix):
            raise jaxpar.InputError(f"--shares needs {1 + len(self.mix)} numbers: for --data, and for each of --mix.")
        if self.lora and not self.weights:
            raise jaxpar.InputError("--lora would keep random weights. Give --weights too.")
        if min(self.decoder) < 1:
            raise jaxpar.InputError(f"--decoder needs three numbers above 0, not {self.decoder}.")
        self.require_positive("length", "lora", "learning_rate")
        self.require_between(0, 1, "warmup")
        self.require_between(0, math.inf, "weight_decay")
