"""A 784-256-10 MLP at batch 128: a step so short that the host's work decides."""

from flax import nnx

from benchmarks import training
from benchmarks.timing import Comparison
from benchmarks.workload import Workload, noisy_classes


def workload() -> Workload:
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(784, 256, rngs=rngs), nnx.relu, nnx.Linear(256, 10, rngs=rngs))
    return Workload("mlp", model, noisy_classes(400 * 128, (784,)), 128, loss_tolerance=0.05)


def run(rounds: int) -> list[Comparison]:
    counts = training.device_counts()
    return training.compare(workload(), counts, rounds, over_hand=1, over_peers=2)
