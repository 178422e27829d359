"""The three stages of training in one run: the detector; with the classifiers; with the writer."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import optax

import jaxpar
from experiments.regions.settings import RegionsSettings

log = logging.getLogger("jaxpar.experiments")

# The loss terms that each stage adds, and what the log calls it.
TERMS = (("objectness", "proposal_box", "region_class", "region_box"), ("selection", "abnormality"), ("language",))
_PARTS = ("the detector", "the detector and the classifiers", "the whole model")
_WARMUP_SHARE = 0.05


@dataclass(frozen=True)
class Stages:
    """The steps at which the second and the third stage start."""

    classifiers: int
    language: int

    @classmethod
    def of_run(cls, settings: RegionsSettings, steps: int, *, all_trained: bool = False) -> "Stages":
        """With `all_trained`, every part has learned before, so by default none has to wait."""
        usual = (0, 0) if all_trained else (3 * steps // 10, steps // 10)
        first = usual[0] if settings.detector_steps is None else settings.detector_steps
        second = usual[1] if settings.classifier_steps is None else settings.classifier_steps
        if first + second >= steps:
            log.warning("The run's %d steps end before its third stage, so it learns no sentences.", steps)
        return cls(first, first + second)

    def number(self, step: int) -> int:
        """From 0, for the step that follows `step` others."""
        return (step >= self.classifiers) + (step >= self.language)

    def optimizer(self, settings: RegionsSettings, steps: int) -> optax.GradientTransformation:
        """Until its stage starts, a part isn't decayed, and neither its moments nor its schedule move."""

        def starting_at(start: int) -> optax.GradientTransformation:
            rate: Any = settings.learning_rate
            if settings.schedule == "cosine":
                length = max(steps - start, 1)
                rate = jaxpar.optim.warmup(jaxpar.optim.cosine(rate, length), int(_WARMUP_SHARE * length))
            adamw = jaxpar.optim.optimizer("adamw", rate, weight_decay=settings.weight_decay)
            return optax.conditionally_mask(adamw, lambda step: step >= start)

        later = {"classifiers": starting_at(self.classifiers), "writer": starting_at(self.language)}
        return jaxpar.optim.groups(later, default=starting_at(0))

    def announce(self) -> None:
        starts = zip((0, self.classifiers, self.language), _PARTS, strict=True)
        log.info("Stages: %s.", "; ".join(f"{part} from step {start}" for start, part in starts))


class Plateau(jaxpar.Callback):
    """PyTorch's `ReduceLROnPlateau` on the validation loss of the current stage. Each stage starts at the full rate."""

    FACTOR, PATIENCE, COOLDOWN, THRESHOLD = 0.5, 10, 5, 1e-3

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._start(0)

    def _start(self, stage: int) -> None:
        self._state: dict[str, Any] = {"stage": stage, "best": math.inf, "waited": 0, "cooling": 0}

    def on_step(self, trainer: Any, logs: Any) -> None:
        if (stage := self._stages.number(trainer.step)) != self._state["stage"]:
            self._start(stage)
            trainer.set_scalar("lr_scale", 1.0)

    def on_eval(self, trainer: Any, logs: Any) -> None:
        state = self._state
        loss = sum(logs[f"val/{term}"] for terms in TERMS[: state["stage"] + 1] for term in terms)
        if loss < state["best"] * (1 - self.THRESHOLD):
            state.update(best=loss, waited=0)
        else:
            state["waited"] += 1
        if state["cooling"]:
            state.update(cooling=state["cooling"] - 1, waited=0)
        if state["waited"] > self.PATIENCE:
            state.update(cooling=self.COOLDOWN, waited=0)
            trainer.set_scalar("lr_scale", trainer.scalars["lr_scale"] * self.FACTOR)
            log.info("The validation loss has stalled, so the learning rate is halved.")

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = dict(state)
