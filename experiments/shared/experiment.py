"""What an experiment tells the runner: its data, model, loss and optimizer.

A package `experiments/NAME/` needs a one-line docstring in `__init__.py`, a subclass of `Settings` in `settings.py`
and a subclass of `Experiment` in `experiment.py`. `experiments/digits` is the smallest example.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import optax
from flax import nnx

import jaxpar
from experiments.shared.settings import Settings

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class RunLength:
    """The length that a schedule should span: `--epochs` if given, else `--steps`."""

    steps: int
    steps_per_epoch: int

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.steps_per_epoch)


class Experiment(ABC, Generic[S]):
    """One training system. Every method runs on every process; only rank 0 may write files.

    Attributes:
        settings: For `eval` and `predict`, the run's saved settings under the flags of this command.
        facts: What `find_facts` returned when the run was trained, after a trip through JSON; with no run,
            what `pretrained_facts` returns.
    """

    def __init__(self, settings: S, facts: dict[str, Any] | None = None) -> None:
        self.settings = settings
        self.facts = self.find_facts() if facts is None else facts

    def find_facts(self) -> dict[str, Any]:
        """What the model needs to know of the training data, such as its class names, as JSON values.

        They are saved with the run, so `eval` and `predict` never call this, nor `train_data` or `val_data`.
        A run refuses to resume on data with other facts.
        """
        return {}

    def pretrained_facts(self) -> dict[str, Any]:
        """The facts for `eval` and `predict` with `--weights` and no run, which use `initial_model` as it is.

        Only an experiment whose settings have a `weights` field is asked. `facts` is empty meanwhile.
        """
        raise jaxpar.InputError("These weights need training first. Train with them, then give that run as --out.")

    @abstractmethod
    def train_data(self) -> Any: ...

    def val_data(self) -> Any:
        """`fit`'s `val`: data, a function of the trainer, or None."""
        return None

    @abstractmethod
    def test_data(self) -> Any:
        """What `evaluate` is given, after training and by the `eval` command."""

    @abstractmethod
    def model(self, rngs: nnx.Rngs) -> nnx.Module:
        """A new model, built from `settings` and `facts` alone."""

    def initial_model(self, rngs: nnx.Rngs) -> nnx.Module:
        """The model that training starts from. Load `--weights` here, so that a finished run doesn't need them."""
        return self.model(rngs)

    @abstractmethod
    def loss(self, model: Any, batch: Any, ctx: jaxpar.Context) -> Any:
        """The trainer's loss function."""

    @abstractmethod
    def optimizer(self, length: RunLength) -> optax.GradientTransformation: ...

    def default_workers(self) -> int | None:
        """The loader's threads when `--workers` is not given; None leaves the choice to the trainer."""
        return None

    def checkpoint_options(self) -> dict[str, Any]:
        """Further arguments of `jaxpar.Checkpoints`, such as `best_by` and `keep_best`."""
        return {}

    def trainer_options(self) -> dict[str, Any]:
        """Further arguments of `jaxpar.Trainer`, such as `callbacks`; `eval` and `predict` pass them too."""
        return {}

    def fit_options(self) -> dict[str, Any]:
        """Further arguments of `fit`, such as `drop_last` or `sampler`."""
        return {}

    def evaluate(self, trainer: jaxpar.Trainer, data: Any) -> dict[str, float]:
        """The final metrics, on `test_data`."""
        return trainer.evaluate(data)

    @abstractmethod
    def predict(self, trainer: jaxpar.Trainer, folder: Path) -> dict[str, Any]:
        """Writes predictions for `settings.data` into `folder`, which exists. Returns a summary to print."""
