"""What support for padding costs on full batches: the train step against itself with the masks compiled away."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxpar
from benchmarks import resnet, training
from benchmarks.timing import Comparison, interleave


def run(rounds: int) -> list[Comparison]:
    devices, work = training.device_counts()[-1], resnet.workload(steps=1, depth=8)
    trainer = training.trainer_for(work, devices)
    (batch,) = trainer.batches(work.data)

    @jax.tree_util.register_dataclass
    class AllValid(jaxpar.data.Batch):
        @property
        def valid(self) -> Any:
            return np.ones(len(self._marks), bool)  # A constant, which XLA folds.

    def unmasked(state: Any, batch: jaxpar.data.Batch) -> Any:
        fields = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
        return trainer.train_step.__wrapped__(state, AllValid(**fields))  # type: ignore[attr-defined]

    def timed(step: Callable[..., Any]) -> Callable[[], int]:
        def once() -> int:
            trainer.state, _ = jax.block_until_ready(step(trainer.state, batch))
            return work.batch_size

        return once

    runs = {"with masks": timed(trainer.train_step), "without": timed(jax.jit(unmasked, donate_argnums=0))}
    # Many single steps, since the difference is smaller than a machine's drift.
    return [interleave("masks, ResNet-8", runs, rounds=12 * rounds, target=0.98)]
