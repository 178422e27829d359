import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

import jaxpar
from experiments.shared.settings import PathOrUrl, Settings, flag

Column = Annotated[str | None, tyro.conf.arg(metavar="NAME|NUMBER")]


@dataclass(frozen=True, kw_only=True)
class TextSettings(Settings):
    PATHS = ("data", "val_data")
    PARTS_OF_DATA = ("val_data",)

    data: PathOrUrl = None
    """A TSV, CSV, JSON or Parquet file, or a folder, an archive or a URL with such files named train, dev and test.
    Or shards, such as Parquet: a folder, a glob or an address in a bucket."""
    val_data: PathOrUrl = None
    """With shards: those to validate on. None takes the ones named val or dev in --data's folder."""
    batch_size: int = 256
    """The most examples in a step, over all devices. --token-budget usually allows fewer."""
    epochs: int | None = 3
    """The run's total length in passes over the data."""

    weights: Annotated[str | None, tyro.conf.arg(metavar="NAME|DIR")] = None
    """A pretrained BERT or DistilBERT with its tokenizer: a hub name or a folder. Or a run, or an export of one."""
    text_column: Column = None
    """The column of the text, by its name or its number from 1. None takes one with a usual name, such as text."""
    pair_column: Column = None
    """The column of a pair's second text."""
    label_column: Column = None
    """The column of the label. None takes one with a usual name, such as label."""
    max_length: int | None = None
    """Longer examples are cut to this many tokens. None is 128, or the model's limit if that is lower."""

    token_budget: int = 1024
    """The most tokens in a step, over all devices, padding included."""
    buckets: int = 8
    """The most shapes that batches come in. More waste less on padding, but each is compiled once."""
    pool: int = 10_000
    """How many training examples are sorted by length together."""

    learning_rate: float = 5e-5
    """AdamW's rate after the warm-up. It then falls to 0 in a straight line."""
    warmup: float = 0.1
    """The share of the run over which the rate rises."""
    weight_decay: float = 0.01
    """AdamW's decay, which spares norms and biases."""

    def __post_init__(self) -> None:
        # Not one of PATHS, since a hub name must stay as it is.
        if self.weights and (folder := Path(self.weights).expanduser()).exists():
            object.__setattr__(self, "weights", str(folder.absolute()))

    def check(self) -> None:
        super().check()
        if self.data is None:
            raise jaxpar.InputError("Give --data: a TSV, CSV, JSON or Parquet file, or a folder with train and dev.")
        if not self.weights:
            raise jaxpar.InputError(
                "Give --weights: the folder or hub name of a BERT or DistilBERT, such as "
                "distilbert/distilbert-base-uncased."
            )
        self.require_positive("token_budget", "buckets", "pool", "learning_rate")
        self.require_between(5, math.inf, "max_length")  # A pair's three marks, and a token of each text.
        self.require_between(0, 1, "warmup")
        self.require_between(0, math.inf, "weight_decay")
        for name in ("text_column", "pair_column", "label_column"):
            if getattr(self, name) == "":
                raise jaxpar.InputError(f"{flag(name)} is empty. Give a name or a number, or leave the flag out.")
