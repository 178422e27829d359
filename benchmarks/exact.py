"""What `exact=` costs in time: whole epochs with 8 lanes, against the same trainer without it."""

import functools

import jax
import numpy as np
from flax import nnx

import jaxpar
from benchmarks import resnet, training
from benchmarks.timing import Comparison, interleave
from benchmarks.workload import Workload
from jaxpar.models import Gpt2, Gpt2Config

LANES = 8


def transformer(steps: int) -> Workload:
    """A GPT-2 of 2 layers of width 256 on bytes, with 8 rows of 64 tokens in a lane."""
    batch_size, length = 8 * LANES, 64
    model = Gpt2(Gpt2Config(257, 256, length, layers=2, width=256, heads=4, feed_forward=1024), nnx.Rngs(0))
    tokens = np.random.default_rng(0).integers(256, size=(steps * batch_size, length + 1), dtype=np.int32)
    return Workload("transformer", model, {"x": tokens[:, :-1], "label": tokens[:, 1:]}, batch_size, 0.01)


def compare(work: Workload, devices: int, rounds: int, target: float) -> Comparison:
    losses: dict[jaxpar.Trainer, float] = {}

    def epoch(trainer: jaxpar.Trainer) -> int:
        losses.setdefault(trainer, trainer.fit(work.data, epochs=trainer.epoch + 1)[-1]["loss"])
        return len(work.data["label"])

    options = {"exact": jaxpar.Exact(LANES), "usual": None}
    runs = {name: functools.partial(epoch, training.trainer_for(work, devices, x)) for name, x in options.items()}
    found = interleave(f"exact {work.name}, {devices} device(s)", dict(runs), rounds=rounds, target=target)
    exact, usual = losses.values()
    if not abs(exact / usual - 1) <= work.loss_tolerance:
        raise RuntimeError(f"The first epoch's loss is {exact} with exact= and {usual} without, so they don't compare.")
    return found


def run(rounds: int) -> list[Comparison]:
    counts = sorted({min(count, LANES) for count in training.device_counts()})
    steps = 2 if jax.default_backend() == "cpu" else 50
    targets = ((transformer(steps), 0.9), (resnet.workload(steps), 0.75))
    return [compare(work, count, rounds, target) for work, target in targets for count in counts]
