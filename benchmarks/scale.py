"""What grows with the device count, read from compiled steps on emulated devices; and a projection to 1,024 GPUs."""

import math
import re
import time
import tracemalloc
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxpar
from benchmarks import resnet, training
from benchmarks.timing import Figures
from experiments.shared.resnet import ResNet
from jaxpar.data._loader import Loader
from jaxpar.data._schedules import schedule_for
from jaxpar.parallel._placement import Placement

COUNTS, ROWS_PER_DEVICE, DEVICES_PER_HOST = (8, 64, 256), 8, 8
_COLLECTIVE = re.compile(r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")

# The projection's inputs. The link speeds are NVIDIA's for a DGX H100; the other two are assumptions.
NVLINK_BYTES_PER_SECOND, NETWORK_BYTES_PER_SECOND = 450e9, 50e9  # For each GPU, in one direction.
HOP_SECONDS, STEP_SECONDS = 5e-6, 0.1


def compiled_step(devices: int, depth: int = 8) -> dict[str, Any]:
    work = resnet.workload(1, ROWS_PER_DEVICE * devices, depth)
    trainer = training.trainer_for(work, devices)
    lowered = trainer.train_step.lower(trainer.state, next(trainer.batches(work.data)))  # type: ignore[attr-defined]
    start = time.perf_counter()
    compiled = lowered.compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    found = _COLLECTIVE.findall(compiled.as_text())
    sizes = (re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", shapes) for shapes, _ in found)
    return {
        "all-reduces": sum(kind == "all-reduce" for _, kind in found),
        "other collectives": sum(kind != "all-reduce" for _, kind in found),
        "bytes reduced": sum(
            int(b) // 8 * math.prod(map(int, filter(None, d.split(",")))) for s in sizes for b, d in s
        ),
        "bytes of weights": sum(weight.nbytes for weight in trainer.state.params.values()),
        "bytes per device": memory.argument_size_in_bytes + memory.temp_size_in_bytes,
        "rows per host": _rows_read_by_first_host(work.batch_size, devices),
        "compile seconds": seconds,
    }


class _CountedRows:
    def __init__(self, length: int) -> None:
        self.length, self.reads = length, 0

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, int]:
        self.reads += 1
        return {"index": index}


def _rows_read_by_first_host(batch_size: int, devices: int) -> int:
    """Runs the loader for one batch, told that its process holds only the first host's devices."""
    source, placement = _CountedRows(batch_size), Placement("sharded", devices, batch_size, 1)
    placement.host_devices = range(DEVICES_PER_HOST)
    loader = Loader(source, placement, seed=0, workers=0, collate=None, one_shape=True, skip_limit=0)
    next(loader.batches(schedule_for(source, batch_size, seed=0, shuffle=True).plans(0, 0)))
    return source.reads


def sampler_start(examples: int) -> dict[str, Any]:
    """Resumes in the middle of the third shuffled epoch."""
    tracemalloc.start()
    start = time.perf_counter()
    schedule = schedule_for(range(examples), 8192, seed=0, shuffle=True)
    next(schedule.plans(*schedule.locate(5 * examples // (2 * 8192))))
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"seconds": seconds, "peak bytes": peak}


def projected_efficiency(gpus: int, gradient_bytes: int, all_reduces: int) -> float:
    """With no overlap of compute and communication: a ring within each host, then among hosts for an eighth each."""
    hosts = gpus // DEVICES_PER_HOST
    within = 2 * (1 - 1 / DEVICES_PER_HOST) * gradient_bytes / NVLINK_BYTES_PER_SECOND
    among = 2 * (1 - 1 / hosts) * gradient_bytes / DEVICES_PER_HOST / NETWORK_BYTES_PER_SECOND
    latency = all_reduces * 2 * (1 + math.log2(hosts)) * HOP_SECONDS
    return STEP_SECONDS / (STEP_SECONDS + within + among + latency)


def run(rounds: int) -> list[Figures]:
    jaxpar.init(cpu_devices=max(COUNTS), devices="cpu")
    results = [Figures(f"ResNet-8 on {count} devices", compiled_step(count)) for count in COUNTS]
    results.append(Figures("sampler for 100 million examples", sampler_start(10**8)))

    backbone = ResNet("resnet50", rngs=nnx.Rngs(0))
    weights = sum(np.prod(w.shape) for w in jax.tree.leaves(nnx.state(backbone, nnx.Param))) + 2049 * 1000
    all_reduces = 2 * sum(isinstance(layer, nnx.BatchNorm) for _, layer in nnx.iter_modules(backbone)) + 2
    values: dict[str, Any] = {"gradient bytes": 4 * int(weights), "all-reduces": all_reduces}
    values |= {f"{gpus} GPUs": projected_efficiency(gpus, 4 * int(weights), all_reduces) for gpus in (8, 64, 256, 1024)}
    return [*results, Figures("PROJECTION, not measured: ResNet-50's efficiency", values)]
