"""Which examples come next. To the loop, data is a position and a stream of batches, some of which end an epoch."""

import itertools
import logging
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from jaxpar._errors import InputError, check_count
from jaxpar.data._loader import Loaded, Loader
from jaxpar.data._samplers import Schedule

_log = logging.getLogger("jaxpar")


@dataclass(frozen=True)
class Limit:
    """Where a run ends: at whichever total comes first."""

    epochs: int | None
    steps: int | None

    def __post_init__(self) -> None:
        if self.epochs is None and self.steps is None:
            raise InputError("fit needs to know when to stop. Pass epochs=, steps= or both.")
        for name, total in vars(self).items():
            check_count(name, total, 0, optional=True)


class Feed:
    """The batches of one `fit`, from a given step to the run's limit.

    Attributes:
        epoch: How many epochs the batches given so far have finished.
        pause, name_of: The loader's.
        identity: What a run must keep in order to be continued, and what all hosts must agree on.
    """

    def __init__(self, schedule: Schedule, loader: Loader, limit: Limit, step: int) -> None:
        self._schedule, self._loader, self._limit = schedule, loader, limit
        self.pause, self.name_of = loader.pause, loader.name_of
        self._step, (self.epoch, self._number) = step, schedule.locate(step)
        self._epoch_steps = len(schedule.epoch(self.epoch))
        self.identity: dict[str, Any] = {
            "data_length": schedule.length,
            "epoch_steps": len(schedule.epoch(0)) if self.epoch else self._epoch_steps,
            "shuffle": schedule.shuffle,
            "drop_last": schedule.drop_last,
            **vars(limit),
        }

    def describe(self) -> str:
        return f"{self._schedule.length} examples"

    def follow(self, earlier: dict[str, Any]) -> None:
        """Warns if the steps taken under the `earlier` identity count as another number of epochs now."""
        if self._step and earlier["epoch_steps"] != self.identity["epoch_steps"]:
            _log.warning(
                "An epoch now has %d steps, not %d, so the %d steps taken count as %d epochs. To count from 0, make a "
                "new Trainer from trainer.model.",
                *(self.identity["epoch_steps"], earlier["epoch_steps"], self._step, self.epoch),
            )

    @property
    def steps_left(self) -> int:
        """An estimate if a sampler's epochs differ in length, but 0 exactly when the run is over."""
        epochs, steps = self._limit.epochs, self._limit.steps
        by_epochs = [] if epochs is None else [(epochs - self.epoch) * self._epoch_steps - self._number]
        return max(0, min(by_epochs + ([] if steps is None else [steps - self._step])))

    def batches(self) -> Generator[Loaded, None, None]:
        plans = self._schedule.plans(self.epoch, self._number, until_epoch=self._limit.epochs)
        loading = self._loader.batches(itertools.islice(plans, self._limit.steps and self._limit.steps - self._step))
        try:
            for loaded in loading:
                plan = loaded.plan
                self._step, self._epoch_steps = self._step + 1, plan.epoch_steps
                self.epoch, self._number = (plan.epoch + 1, 0) if plan.ends_epoch else (plan.epoch, plan.number + 1)
                yield loaded
        finally:
            loading.close()
