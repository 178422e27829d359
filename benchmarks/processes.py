"""Two processes of one core each against one, at 64 examples per process: ResNet-20 over Gloo on loopback."""

import os
import socket
import statistics
import subprocess
import sys
import time

from benchmarks.timing import Comparison, cores

BATCH_PER_PROCESS, STEPS, EPOCHS = 64, 4, 3
MOST_ROUNDS = 3  # Each starts new processes.


def _train(core: int) -> None:
    os.sched_setaffinity(0, {core})
    import jaxpar
    from benchmarks import resnet, training

    jaxpar.init(devices="cpu", compilation_cache=True)
    work = resnet.workload(STEPS, BATCH_PER_PROCESS * jaxpar.cluster.world_size())
    trainer, rates = training.trainer_for(work, None), []
    for epoch in range(1 + EPOCHS):
        start = time.perf_counter()
        trainer.fit(work.data, epochs=epoch + 1)
        rates.append(len(work.data["label"]) / (time.perf_counter() - start))
    print(statistics.median(rates[1:]))


def _rate(processes: int) -> float:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        job = {"JAXPAR_WORLD_SIZE": str(processes), "JAXPAR_COORDINATOR": f"127.0.0.1:{spare.getsockname()[1]}"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", __spec__.name, str(core)],
            env=os.environ | job | {"JAXPAR_RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank, core in enumerate(cores()[:processes])
    ]
    outputs = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        raise RuntimeError("A training process failed.")
    return float(outputs[0].splitlines()[-1])


def run(rounds: int) -> list[Comparison]:
    if len(cores()) < 2 or not hasattr(os, "sched_setaffinity"):
        print("processes: not run. It needs Linux and two cores.", file=sys.stderr)
        return []
    pairs = [(_rate(2), _rate(1)) for _ in range(min(rounds, MOST_ROUNDS))]
    rates = {"2 processes": [two for two, _ in pairs], "1 process": [one for _, one in pairs]}
    return [Comparison("2 processes against 1", "examples/s", rates, dict.fromkeys(rates, 0.0), 1.8)]


if __name__ == "__main__":
    _train(int(sys.argv[1]))
