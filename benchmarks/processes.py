"""Two processes of one core each against one, at 64 examples per process: ResNet-20 over Gloo on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.timing import Comparison, cores, interleave

BATCH_PER_PROCESS, STEPS = 64, 4

Process = subprocess.Popen[bytes]


def _serve(core: int, answers: int) -> None:
    """Trains an epoch for each line of standard input."""
    os.sched_setaffinity(0, {core})
    import jaxpar
    from benchmarks import resnet, training

    jaxpar.init(devices="cpu")
    work = resnet.workload(STEPS, BATCH_PER_PROCESS * jaxpar.cluster.world_size())
    trainer = training.trainer_for(work, None)
    for _ in sys.stdin:
        trainer.fit(work.data, epochs=trainer.epoch + 1)
        os.write(answers, b".")


@contextlib.contextmanager
def _job(on_cores: list[int]) -> Iterator[list[Process]]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        job = {"JAXPAR_WORLD_SIZE": str(len(on_cores)), "JAXPAR_COORDINATOR": f"127.0.0.1:{spare.getsockname()[1]}"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", __spec__.name, str(core)],
            env=os.environ | job | {"JAXPAR_RANK": str(rank)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for rank, core in enumerate(on_cores)
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:  # All inputs first, since the ranks leave together.
            assert rank.stdin is not None
            rank.stdin.close()
        for rank in ranks:
            rank.wait()


def _epoch(processes: list[Process]) -> int:
    for process in processes:
        assert process.stdin is not None
        os.write(process.stdin.fileno(), b"\n")
    if not all(process.stdout and process.stdout.read(1) for process in processes):
        raise RuntimeError("A training process failed.")
    return len(processes) * STEPS * BATCH_PER_PROCESS


def run(rounds: int) -> list[Comparison]:
    if len(cores()) < 2 or not hasattr(os, "sched_setaffinity"):
        print("processes: not run. It needs Linux and two cores.", file=sys.stderr)
        return []
    with _job(cores()[:2]) as pair, _job(cores()[:1]) as first, _job(cores()[1:2]) as second:
        runs = {
            "2 separate runs": lambda: _epoch(first + second),  # The most that these two cores allow.
            "2 processes": lambda: _epoch(pair),
            "1 process": lambda: _epoch(first),
        }
        every = interleave("processes", runs, rounds=rounds)
    return [
        every.between("2 processes", "1 process", "2 processes against 1", 1.8),
        every.between("2 separate runs", "1 process", "2 separate runs against 1", None),
    ]


if __name__ == "__main__":
    answers = os.dup(1)
    os.dup2(2, 1)  # Gloo prints to standard output.
    _serve(int(sys.argv[1]), answers)
