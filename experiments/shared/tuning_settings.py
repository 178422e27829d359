"""The flags that `sft`, `dpo` and `grpo` share."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

import jaxpar
from experiments.shared.settings import File, PathOrUrl, Settings, Switch


@dataclass(frozen=True, kw_only=True)
class TuningSettings(Settings):
    PATHS = ("data", "val_data")
    PARTS_OF_DATA = ("val_data",)
    NOT_SAVED = (*Settings.NOT_SAVED, "chat_template", "prompt", "temperature", "adapter", "dtype")

    data: PathOrUrl = None
    """Records as TRL takes them, in JSON Lines or Parquet: a file, a folder, a glob or a URL."""
    val_data: PathOrUrl = None
    """Validation records. None takes those named val or dev in --data's folder, else holds some out."""
    weights: Annotated[str | None, tyro.conf.arg(metavar="NAME|DIR")] = None
    """A Llama, Mistral, Qwen or Gemma: a hub name, a folder, a PEFT adapter, or a run of sft, dpo or grpo."""
    chat_template: File = None
    """A Jinja file to use instead of the model's chat template. The run keeps its text."""
    length: int = 1024
    """The most tokens in a row. A longer example is an error."""
    batch_size: int = 8
    """Rows per step, over all devices."""
    epochs: int | None = None
    """The run's total length in passes over the data. None is one pass, unless --steps is given."""

    lora: Annotated[int | None, tyro.conf.arg(metavar="RANK")] = None
    """Freeze the model, and train adapters of this rank. None trains all weights."""
    lora_alpha: float | None = None
    """An adapter's output is multiplied by this over its rank. None is the rank."""
    lora_targets: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME ...")] = ()
    """The layers that get adapters, such as q_proj v_proj. By default all linear layers of the blocks do."""
    learning_rate: float | None = None
    """AdamW's rate after the warm-up; it then falls to zero. None is the recipe's, and ten times that with --lora."""
    warmup: float = 0.05
    """The share of the run over which the rate rises."""
    weight_decay: float = 0.0
    """AdamW's decay, which spares norms and biases."""

    prompt: Annotated[str | None, tyro.conf.arg(metavar="TEXT")] = None
    """For generate: a user's message to answer, instead of the prompts in --data."""
    max_tokens: int = 256
    """The most tokens that are generated for a prompt."""
    temperature: float = 0.0
    """For generate: 0 takes the likeliest token each time, and above 0 tokens are drawn."""
    adapter: Switch = False
    """For export: write the adapters alone, for PEFT, and not the merged model."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """For export: the type to round the merged model to. None rounds nothing."""

    def __post_init__(self) -> None:
        if self.epochs is None and self.steps is None:
            object.__setattr__(self, "epochs", 1)
        if self.weights and (folder := Path(self.weights).expanduser()).exists():  # A hub name must stay as it is.
            object.__setattr__(self, "weights", str(folder.absolute()))

    def check(self) -> None:
        super().check()
        if not self.weights:
            raise jaxpar.InputError("Give --weights: a language model, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
        if (self.lora_alpha or self.lora_targets) and not self.lora:
            raise jaxpar.InputError("--lora-alpha and --lora-targets describe adapters. Give their rank as --lora.")
        self.require_positive("length", "lora", "lora_alpha", "learning_rate", "max_tokens")
        self.require_between(0, 1, "warmup")
        self.require_between(0, math.inf, "weight_decay", "temperature")
