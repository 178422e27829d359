"""Running `program.py` in real processes on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import psutil

PROGRAM = ["-m", "tests.cluster.program"]


def free_port(count=1):
    """The first of so many free ports in a row."""
    while True:
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            first = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in range(first + 1, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def arguments(scenario, folder, **options):
    return [*PROGRAM, scenario, json.dumps({"folder": str(folder), **options})]


def launcher(processes, devices, *flags):
    """The job runs on CPUs, also where the tests' own process has GPUs."""
    counts = ["--processes", str(processes), "--cpu-devices", str(devices)]
    return [sys.executable, "-m", "jaxpar", "launch", *counts, *flags, "--"]


class Job:
    """A started command whose output goes to a file, and whose processes don't outlive the test."""

    def __init__(self, command, log, environment=None):
        self.log, self.seen = log, set()
        with log.open("wb") as file:
            self.process = psutil.Popen(command, stdout=file, stderr=file, env={**os.environ, **(environment or {})})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.survivors(), *([self.process] if self.process.poll() is None else [])]:
            process.kill()
        self.process.wait()

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.seen.update(self.process.children(recursive=True))
        return self.seen

    def survivors(self):
        return [process for process in self.descendants() if is_alive(process)]

    def rank(self, number):
        return next(p for p in self.survivors() if p.environ().get("JAXPAR_RANK") == str(number))

    def wait_until(self, condition, seconds=150):
        deadline = time.monotonic() + seconds
        while not condition():
            self.descendants()
            assert time.monotonic() < deadline, f"It hangs:\n{self.output}"
            assert self.process.poll() is None or condition(), f"It ended early:\n{self.output}"
            time.sleep(0.02)

    def finish(self, seconds=150):
        self.wait_until(lambda: self.process.poll() is not None, seconds)
        return self.process.returncode

    @property
    def output(self):
        return self.log.read_text()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def start(scenario, folder, processes=2, devices=1, flags=(), **options):
    return Job([*launcher(processes, devices, *flags), *arguments(scenario, folder, **options)], folder / "output.txt")


def run(scenario, folder, processes=2, devices=1, flags=(), **options):
    """Runs to a clean end, and returns each rank's result."""
    with start(scenario, folder, processes, devices, flags, **options) as job:
        assert job.finish() == 0, job.output
        assert not job.survivors()
    return [result(folder, rank) for rank in range(processes)]


def result(folder, rank):
    return np.load(folder / f"result-{rank}.npy", allow_pickle=True).item()


def start_by_hand(scenario, folder, rank, environment, prefix=(), **options):
    command = [*prefix, sys.executable, *arguments(scenario, folder, **options)]
    return Job(command, folder / f"output-{rank}.txt", environment)


def run_apart(folder, commands, environments):
    """Starts each rank with a command and variables of its own. Returns their output, after a clean end."""
    job = {"JAXPAR_WORLD_SIZE": str(len(commands)), "JAXPAR_COORDINATOR": f"127.0.0.1:{free_port()}"}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                Job([sys.executable, *command], folder / f"output-{rank}.txt", {"JAXPAR_RANK": str(rank), **job, **own})
            )
            for rank, (command, own) in enumerate(zip(commands, environments, strict=True))
        ]
        assert {rank.finish() for rank in ranks} == {0}, "\n".join(rank.output for rank in ranks)
        return [rank.output for rank in ranks]


def run_alone(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120, check=False)


def wait_for(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
