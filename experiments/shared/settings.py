"""The flags that every experiment has, and those of the experiments that are built on the shared ResNet.

An experiment subclasses `Settings` in its own `settings.py`, which must import no JAX. Fields are flat and hold
what JSON can: bool, int, float, str, a `Literal`, a tuple of those, or None.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import tyro

import jaxpar

PathOrUrl = Annotated[str | None, tyro.conf.arg(metavar="PATH")]
Folder = Annotated[str | None, tyro.conf.arg(metavar="DIR")]
File = Annotated[str | None, tyro.conf.arg(metavar="FILE")]
Switch = Annotated[bool, tyro.conf.FlagCreatePairsOff]
Precision = Literal["float32", "bfloat16", "float16", "float64"]
Optimizer = Literal["sgd", "adam", "adamw"]
Schedule = Literal["step", "cosine", "poly"]

_OF_THE_MACHINE = ("devices", "memory", "fsdp_group", "hardware", "workers", "worker_processes", "cloud_tpu")
_OF_THE_COMMAND = ("start_from", "checkpoint", "config", "track", "profile", "compilation_cache")
_OF_THE_OUTPUT = ("out", "predictions", "to", "overwrite", "json")


def flag(field: str) -> str:
    """Spells a field's name as it is written on the command line."""
    return "--" + field.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Flags common to all experiments."""

    # Saved as absolute paths, so that `eval` works from any folder.
    PATHS: ClassVar[tuple[str, ...]] = ("data",)
    # These name files of the run's own `--data`, so they don't apply to another.
    PARTS_OF_DATA: ClassVar[tuple[str, ...]] = ()
    # These decide which model is built, so training takes them from a run or an export that is given as `--weights`.
    MODEL: ClassVar[tuple[str, ...]] = ()
    # `eval` and `predict` don't inherit these from the run.
    NOT_SAVED: ClassVar[tuple[str, ...]] = (*_OF_THE_MACHINE, *_OF_THE_COMMAND, *_OF_THE_OUTPUT)

    data: PathOrUrl = None
    """The data: a file, a folder, an archive or a URL."""
    encoding: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """The encoding of the data's tables and lists, such as cp1252 or utf-16; None is UTF-8."""
    out: Folder = None
    """The run folder, or an s3:// or gs:// address. Training resumes from it; without one, nothing is saved."""
    start_from: Folder = None
    """Another run, or its checkpoints/STEP, whose weights and optimizer state a new run starts with."""
    weights: PathOrUrl = None
    """An earlier run or an export of one, to start from, or to evaluate and predict with."""
    devices: int | None = None
    """How many devices, over all processes; None uses all. With no accelerator, CPU devices are emulated."""
    strategy: Literal["auto", "sharded", "pmap", "fsdp"] = "auto"
    """How work is split over the devices. The result is the same. auto takes the cheapest way that fits."""
    memory: Annotated[float | None, tyro.conf.arg(metavar="BYTES")] = None
    """What a step may use of one device, such as 40e9. None is the device's own limit."""
    fsdp_group: int | None = None
    """For fsdp: split the weights within groups of this many devices, and replicate them across the groups."""
    exact: Annotated[int | None, tyro.conf.arg(metavar="LANES")] = None
    """Get the same bits on any number of devices up to LANES. Give the same LANES whenever the run goes on."""
    hardware: str | None = None
    """For plan: what to compile for, such as h100:8, a100:1024 or v5e:16."""
    batch_size: int = 64
    """Examples per step, over all devices."""
    accumulate: int | None = None
    """Cut each batch into this many microbatches, to save memory. None leaves it to --strategy auto."""
    epochs: int | None = 10
    """The run's total length in passes over the data."""
    steps: int | None = None
    """The run's total length in steps. Given with --epochs, it only stops that run early."""
    seed: int = 0
    """Decides the initial weights, the order of the examples and every random draw."""
    precision: Precision = "float32"
    """The type that layers compute in. Weights stay at least float32."""
    matmul_precision: Literal["default", "high", "highest"] | None = None
    """How many bits a GPU or a TPU keeps in products of float32. None leaves JAX's setting."""
    remat: tuple[str, ...] = ()
    """Recompute the activations of these modules instead of keeping them, such as 'blocks/*'."""
    remat_level: Literal["light", "full", "host"] | None = None
    """What recomputed blocks keep. Without --remat, it has the model's blocks found."""
    workers: int | None = None
    """Threads that load examples; None chooses."""
    worker_processes: bool = False
    """Make the workers processes, for examples that are slow in Python itself."""
    skip_unreadable: int = 0
    """Leave out, and list, up to this many examples that can't be read."""
    non_finite_steps: int = 1
    """Stop at this many steps in a row that give a NaN or an infinity, and skip fewer."""
    log_every: int = 50
    """Steps between lines of metrics.jsonl."""
    track: Literal["wandb", "mlflow"] | None = None
    """Also send those lines to this tracker. Its own environment variables name the server and the project."""
    eval_every_epochs: int = 1
    """Epochs between validations."""
    eval_every_steps: int | None = None
    """Steps between validations, instead of --eval-every-epochs."""
    save_every_epochs: int = 1
    """Epochs between checkpoints."""
    save_every_steps: int | None = None
    """Also save a checkpoint every so many steps."""
    save_every_minutes: float | None = None
    """Also save a checkpoint every so many minutes (default: 10)."""
    checkpoint: Annotated[str | None, tyro.conf.arg(metavar="{best,latest,STEP}")] = None
    """The checkpoint for eval, predict and export; None takes the best, else the latest."""
    predictions: Folder = None
    """Where predict writes, on a disk or in a bucket. None is OUT-predictions beside a local run, or ./predictions."""
    to: PathOrUrl = None
    """Where export writes: a folder or a .safetensors file, on a disk or in a bucket."""
    overwrite: Switch = False
    """Let export replace what is there."""
    profile: Annotated[tuple[int, int] | None, tyro.conf.arg(metavar="FIRST LAST")] = None
    """Trace these steps with JAX's profiler, into tensorboard/ in the run folder."""
    compilation_cache: bool = True
    """Keep compiled steps in the cache folder, so that the next start is quick."""
    cloud_tpu: Switch = False
    """Find the other hosts of a TPU slice by asking the cloud's metadata server. Run the command on each."""
    config: File = None
    """A TOML, YAML or JSON file of these settings. Flags win over it."""
    json: Switch = False
    """Print the final metrics as one line of JSON, the last on standard output."""

    @property
    def local_out(self) -> Path | None:
        """The run folder as an absolute path, or None if there is none or it is in a bucket."""
        return None if self.out is None or "://" in self.out else Path(self.out).expanduser().resolve()

    @property
    def predicts_to_bucket(self) -> bool:
        return "://" in (self.predictions or "")

    def check(self) -> None:
        """Raises `InputError` for a value that can't work. Subclasses extend this, calling `super().check()`."""
        self.require_positive("devices", "exact", "batch_size", "accumulate", "epochs", "steps", "log_every")
        self.require_positive("eval_every_epochs", "eval_every_steps", "non_finite_steps")
        self.require_positive("save_every_epochs", "save_every_steps", "save_every_minutes")
        self.require_between(0, math.inf, "workers", "skip_unreadable")
        self.require_between(0, 2**32 - 1, "seed")
        if self.profile and not (self.out and 1 <= self.profile[0] <= self.profile[1]):
            raise jaxpar.InputError("--profile takes a first and a last step from 1 on, like 10 12, and needs --out.")
        if self.epochs is None and self.steps is None:
            raise jaxpar.InputError("The run has no length. Give --epochs or --steps.")
        if self.checkpoint not in (None, "best", "latest") and not str(self.checkpoint).isdecimal():
            raise jaxpar.InputError(f"--checkpoint must be best, latest or a step number, not {self.checkpoint!r}.")
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise jaxpar.InputError(f"--encoding {self.encoding!r} is unknown. Give one like cp1252 or gbk.") from None
        for name in (*self.PATHS, "out", "start_from", "predictions"):
            if getattr(self, name) == "":
                raise jaxpar.InputError(f"{flag(name)} is empty. Give a path, or leave the flag out.")

    def require_positive(self, *fields: str) -> None:
        """Refuses zero, negative and non-finite values; None passes."""
        for name in fields:
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise jaxpar.InputError(f"{flag(name)} must be greater than 0, not {value}.")

    def require_between(self, low: float, high: float, *fields: str) -> None:
        """Refuses values outside `low` to `high`, both included, and non-finite ones; None passes."""
        for name in fields:
            value = getattr(self, name)
            if value is not None and not (low <= value <= high and value < math.inf):
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise jaxpar.InputError(f"{flag(name)} must be {allowed}, not {value}.")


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
    """The ResNet. None takes it from --weights, else resnet50."""
    width: int | None = None
    """Channels of the first stage. None takes it from --weights, else 64."""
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
    """The flags of an experiment whose examples are named in list files."""

    PARTS_OF_DATA = ("train_list", "val_list", "test_list")

    train_list: File = None
    """The list to train on, absolute or inside --data. None finds it by its name."""
    val_list: File = None
    """Likewise, the list to validate on."""
    test_list: File = None
    """Likewise, the list for the final metrics, eval and predict."""
