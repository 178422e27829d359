"""What an experiment tells the runner: its data, model, loss and optimizer.

A package `experiments/NAME/` needs a one-line docstring in `__init__.py`, a subclass of `Settings` in `settings.py`
and a subclass of `Experiment` in `experiment.py`. `experiments/digits` is the smallest example.
"""

import logging
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import optax
from flax import nnx

import jaxpar
from experiments.shared.export import Export
from experiments.shared.settings import Settings
from experiments.shared.weights import Weights, named_arrays, shapes_by_name

log = logging.getLogger("jaxpar.experiments")

S = TypeVar("S", bound=Settings)
# These facts describe the model. All others describe the data.
MODEL_FACTS = ("arch", "width", "encoder", "decoder", "pretrained", "layout", "view", "stem_relu", "shift_every")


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
        weights: What `--weights` names, if anything.
    """

    SCHEDULE_NEEDS_EPOCHS = True  # If not, a run of `--steps` never asks for the data's length.

    def __init__(self, settings: S, facts: dict[str, Any] | None = None, weights: Weights | None = None) -> None:
        self.settings = settings
        self.weights = weights or (Weights(settings.weights) if settings.weights else None)
        self.facts: dict[str, Any] = {}  # `find_facts` may look at them.
        self.facts = self.find_facts() if facts is None else facts

    @classmethod
    def settings_in(cls, weights: Weights, *, training: bool) -> dict[str, Any]:
        """The settings that a checkpoint from elsewhere implies, such as which model it is. Flags win over them."""
        return {}

    @property
    def origin(self) -> str | None:
        """The pretrained model that has the tokenizer: `--weights`, or the model that the run there started from.

        An experiment that needs it after training adds `origin_facts()` to its facts.
        """
        return self.facts.get("pretrained", self.weights.origin if self.weights else None)

    def origin_facts(self) -> dict[str, Any]:
        is_ours = self.weights and (self.weights.description or self.weights.has_our_names)
        return {"pretrained": self.origin} if is_ours else {}

    def find_facts(self) -> dict[str, Any]:
        """What the model needs to know of the training data, such as its class names, as JSON values.

        They are saved with the run, so `eval` and `predict` never call this, nor `train_data` or `val_data`.
        A run refuses to resume on data with other facts.
        """
        return {}

    def pretrained_facts(self) -> dict[str, Any]:
        """The facts for `eval` and `predict` with `--weights` and no run, which use `initial_model` as it is.

        `facts` is empty meanwhile. Weights that this experiment wrote bring their own, and then this is not asked.
        """
        raise jaxpar.InputError(
            f"--weights {self.weights} is no run or export of this experiment. Other weights need training first: "
            "train with them, then give that run as --out."
        )

    @abstractmethod
    def train_data(self) -> Any: ...

    def val_data(self) -> Any:
        """What `fit` is given as `val`: data, a function of the trainer, or None."""
        return None

    @abstractmethod
    def test_data(self) -> Any:
        """What `evaluate` is given, after training and by the `eval` command."""

    @abstractmethod
    def model(self, rngs: nnx.Rngs) -> nnx.Module:
        """A new model, built from `settings` and `facts` alone."""

    def initial_model(self, rngs: nnx.Rngs) -> nnx.Module:
        """The model that training starts from. Only this loads `--weights`, so a finished run doesn't need them."""
        if self.weights is None:
            return self.model(rngs)
        model = (self.warm_started if self.weights.has_our_names else self.pretrained_model)(self.weights, rngs)
        vars(self.weights).pop("tensors", None)  # They would take memory for the whole run.
        return model

    def pretrained_model(self, weights: Weights, rngs: nnx.Rngs) -> nnx.Module:
        """The model with the weights of an original's checkpoint, or of an export in that layout."""
        weights.tensors  # noqa: B018 (If it is absent or damaged, that is the better message.)
        raise jaxpar.InputError(f"--weights {weights} is neither a jaxpar run nor an export of one.")

    def warm_started(self, weights: Weights, rngs: nnx.Rngs) -> nnx.Module:
        """The model with all of an earlier run's weights, or with the part that doesn't depend on its classes."""
        model = self.model(rngs)
        if self.has_classes_of(weights, model):
            return weights.fill(model)
        log.info("%s was trained on other classes, so this run gets a new head.", weights)
        return weights.fill(model, self.is_for_any_classes)

    def has_classes_of(self, weights: Weights, model: nnx.Module) -> bool:
        """Whether `weights` were trained on this data's classes. If they hold no facts, their shapes decide."""
        if weights.facts:
            kept = [key for key in self.facts if key not in ("files", *MODEL_FACTS)]
            return all(weights.facts.get(key) == self.facts[key] for key in kept)
        return shapes_by_name(model) == {name: array.shape for name, array in weights.tensors.items()}

    def is_for_any_classes(self, name: str) -> bool:
        """Whether the array with this name is taken from a run on other classes."""
        return "head" not in name.split("/")

    def export(self, model: Any, to: Export) -> None:
        """Writes a trained model in its original's layout. This default is for a model that has no original."""
        to.write(named_arrays(model))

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
        """The `callbacks` of `jaxpar.Trainer`, and step options such as `trainable`. Every command passes them."""
        return {}

    def fit_options(self) -> dict[str, Any]:
        """Further arguments of `fit`, such as `drop_last` or `sampler`."""
        return {}

    def before_training(self, trainer: jaxpar.Trainer, test: Any) -> None:
        """Is called before a run's first step, with `test_data`. It isn't called when a run is resumed."""

    def generate(self, trainer: jaxpar.Trainer) -> dict[str, Any] | None:
        """The answer to a prompt among the flags. With None, the `generate` command does what `predict` does."""
        return None

    def evaluate(self, trainer: jaxpar.Trainer, data: Any) -> dict[str, float]:
        """The final metrics, on `test_data`."""
        return trainer.evaluate(data)

    @abstractmethod
    def predict(self, trainer: jaxpar.Trainer, folder: Path) -> dict[str, Any]:
        """Writes predictions for `settings.data` into `folder`, which exists. Returns a summary to print."""
