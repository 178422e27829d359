"""PointNet++ MSG's train step against PyTorch's: batch 4, 2,048 points, float32, Adam, every core for each."""

from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

import jaxpar
from benchmarks.timing import Comparison, cores, interleave
from experiments.partseg import generate
from experiments.partseg.experiment import Partseg
from experiments.partseg.point_files import normalised
from experiments.partseg.settings import PartsegSettings
from experiments.shared.experiment import RunLength

SHAPES, POINTS = 4, 2048
PARTS_PER_CATEGORY = (4, 2, 2, 4, 4, 3, 3, 2, 4, 2, 6, 2, 3, 3, 3, 3)  # ShapeNet-part's 16 and 50.


def shapes() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    tables = [generate.table(rng, POINTS) for _ in range(SHAPES)]
    return {
        "points": np.stack([normalised(table[:, :3]) for table in tables]),
        "labels": np.stack([table[:, -1] for table in tables]).astype(np.int32),
        "category": np.zeros(SHAPES, np.int32),
    }


def trainer_on(devices: int) -> jaxpar.Trainer:
    categories = [{"name": str(i), "labels": list(range(count))} for i, count in enumerate(PARTS_PER_CATEGORY)]
    experiment = Partseg(PartsegSettings(model="pointnet2-msg"), {"categories": categories})
    return jaxpar.Trainer(
        experiment.model(nnx.Rngs(0)),
        experiment.optimizer(RunLength(steps=1000, steps_per_epoch=1000)),
        experiment.loss,
        batch_size=SHAPES,
        devices=jax.devices("cpu")[:devices],  # The peer runs on the CPU too.
    )


def _train_step(devices: int) -> Callable[[], int]:
    trainer = trainer_on(devices)
    (batch,) = trainer.batches(shapes())

    def step() -> int:
        trainer.state, _ = jax.block_until_ready(trainer.train_step(trainer.state, batch))
        return SHAPES

    return step


def run(rounds: int) -> list[Comparison]:
    from benchmarks.peers import pointnet2_torch

    most = min(len(cores()), SHAPES)
    jaxpar.init(cpu_devices=most)
    ours = {f"jaxpar, {count} device(s)": _train_step(count) for count in sorted({1, most})}
    theirs = pointnet2_torch.train_step(shapes(), len(PARTS_PER_CATEGORY), sum(PARTS_PER_CATEGORY))
    every = interleave("partseg", ours | {"PyTorch": theirs}, rounds=rounds, unit="shapes/s")
    return [every.between(every.fastest(ours), "PyTorch", "PointNet++ MSG train step", 2)]
