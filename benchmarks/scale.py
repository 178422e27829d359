"""What grows with the device count, read from compiled steps on emulated devices."""

import time
import tracemalloc
from typing import Any

import jaxpar
from benchmarks import resnet, training
from benchmarks.timing import Figures
from jaxpar.backend import collectives_in
from jaxpar.data import Loader, schedule_for
from jaxpar.parallel import Placement

COUNTS, ROWS_PER_DEVICE, DEVICES_PER_HOST = (8, 64, 256), 8, 8


def compiled_step(devices: int, depth: int = 8) -> dict[str, Any]:
    work = resnet.workload(1, ROWS_PER_DEVICE * devices, depth)
    trainer = training.trainer_for(work, devices)
    lowered = trainer.train_step.lower(trainer.state, next(trainer.batches(work.data)))  # type: ignore[attr-defined]
    start = time.perf_counter()
    compiled = lowered.compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    found = collectives_in(compiled.as_text(), devices)
    return {
        "all-reduces": sum(each.kind == "all-reduce" for each in found),
        "other collectives": sum(each.kind != "all-reduce" for each in found),
        "bytes reduced": sum(each.size for each in found),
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
    next(loader.batches(schedule_for(source, batch_size, seed=0, shuffle=True).picks(0, 0)))
    return source.reads


def sampler_start(examples: int) -> dict[str, Any]:
    """Resumes in the middle of the third shuffled epoch."""
    tracemalloc.start()
    start = time.perf_counter()
    schedule = schedule_for(range(examples), 8192, seed=0, shuffle=True)
    next(schedule.picks(*schedule.locate(5 * examples // (2 * 8192))))
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"seconds": seconds, "peak bytes": peak}


def run(rounds: int) -> list[Figures]:
    jaxpar.init(cpu_devices=max(COUNTS), devices="cpu")
    results = [Figures(f"ResNet-8 on {count} devices", compiled_step(count)) for count in COUNTS]
    return [*results, Figures("sampler for 100 million examples", sampler_start(10**8))]
