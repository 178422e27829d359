"""`cifar`'s ResNet-20 at batch 128."""

from flax import nnx

from benchmarks import training
from benchmarks.timing import Comparison
from benchmarks.workload import Workload, noisy_classes
from experiments.cifar.resnet import ResNet


def workload(steps: int, batch_size: int = 128, depth: int = 20) -> Workload:
    model, data = ResNet(10, depth=depth, rngs=nnx.Rngs(0)), noisy_classes(steps * batch_size, (32, 32, 3))
    return Workload("resnet", model, data, batch_size, loss_tolerance=0.01)


def run(rounds: int) -> list[Comparison]:
    counts = training.device_counts()
    return training.compare(workload(steps=3), counts, rounds, over_hand=0.98, over_peers=1.2)
