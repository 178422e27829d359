"""From `python -m experiments cifar` to its first step, with an empty compilation cache and with a filled one."""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import Figures

MOST_ROUNDS = 3


def _write_cifar(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for name, count in (("data_batch_1", 640), ("test_batch", 64)):
        batch = {
            "data": rng.integers(256, size=(count, 3072), dtype=np.uint8),
            "labels": [i % 10 for i in range(count)],
        }
        (folder / name).write_bytes(pickle.dumps(batch))


def _seconds_to_first_step(data: Path, cache: Path) -> float:
    flags = ["--data", str(data), "--precision", "float32", "--log-every", "1"]
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    start, seen = time.perf_counter(), []
    with subprocess.Popen(
        [sys.executable, "-m", "experiments", "cifar", *flags],
        env=environment | {"JAXPAR_CACHE": str(cache)},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        for line in process.stderr or ():
            seen.append(line)
            if line.startswith("train  step 1/"):
                process.kill()
                return time.perf_counter() - start
    raise RuntimeError(f"cifar took no step:\n{''.join(seen)}")


def run(rounds: int) -> list[Figures]:
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as caches:
        _write_cifar(Path(data))
        pairs = [
            [_seconds_to_first_step(Path(data), Path(caches, str(number))) for _ in range(2)]
            for number in range(min(rounds, MOST_ROUNDS))
        ]
    shares = [second / first for first, second in pairs]
    first, second = map(statistics.median, zip(*pairs, strict=True))
    values = {"first seconds": first, "second seconds": second, "ratio": statistics.median(shares)}
    return [
        Figures("second start of cifar", values | {"lowest": min(shares), "highest": max(shares), "target below": 0.5})
    ]
