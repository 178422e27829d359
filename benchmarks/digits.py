"""The `digits` CNN at batch 64, on ten copies of its training images."""

import numpy as np
from flax import nnx

from benchmarks import training
from benchmarks.timing import Comparison
from benchmarks.workload import Workload
from experiments.digits.experiment import Net, digits


def workload() -> Workload:
    train = digits("train")
    rows = np.arange(200 * 64) % len(train["label"])
    data = {"x": train["image"][rows], "label": train["label"][rows]}
    return Workload("digits", Net(10, nnx.Rngs(0)), data, 64, loss_tolerance=0.05)


def run(rounds: int) -> list[Comparison]:
    counts = training.device_counts()
    return training.compare(workload(), counts, rounds, over_hand=1, over_peers=2)
