"""PointNet++ MSG's train step against PyTorch's: batch 4, 2,048 points, float32, Adam, every core for each."""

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


def run(rounds: int) -> list[Comparison]:
    from benchmarks.peers import pointnet2_torch

    jaxpar.init(cpu_devices=min(len(cores()), SHAPES))
    rng = np.random.default_rng(0)
    tables = [generate.table(rng, POINTS) for _ in range(SHAPES)]
    data = {
        "points": np.stack([normalised(table[:, :3]) for table in tables]),
        "labels": np.stack([table[:, -1] for table in tables]).astype(np.int32),
        "category": np.zeros(SHAPES, np.int32),
    }
    categories = [{"name": str(i), "labels": list(range(count))} for i, count in enumerate(PARTS_PER_CATEGORY)]
    experiment = Partseg(PartsegSettings(model="pointnet2-msg"), {"categories": categories})
    trainer = jaxpar.Trainer(
        experiment.model(nnx.Rngs(0)),
        experiment.optimizer(RunLength(steps=1000, steps_per_epoch=1000)),
        experiment.loss,
        batch_size=SHAPES,
        devices=jax.devices("cpu"),  # The peer runs on the CPU too.
    )
    (batch,) = trainer.batches(data)

    def step() -> int:
        trainer.state, _ = jax.block_until_ready(trainer.train_step(trainer.state, batch))
        return SHAPES

    runs = {"jaxpar": step, "PyTorch": pointnet2_torch.train_step(data, len(categories), sum(PARTS_PER_CATEGORY))}
    return [interleave("PointNet++ MSG train step", runs, rounds=rounds, target=2, unit="shapes/s")]
