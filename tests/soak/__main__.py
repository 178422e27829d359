"""`python -m tests.soak` disturbs small runs with random faults, and checks that none hangs or ends differently."""

import argparse
import contextlib
import itertools
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.soak.faults import Fault
from tests.soak.program import SAVE_EVERY, STEPS
from tests.soak.starts import Failure, Start
from tests.storage import servers

TOPOLOGIES = [(1, 1), (1, 2), (1, 3), (1, 4), (2, 1), (2, 2), (3, 1)]  # Processes, and devices in each.
STRATEGIES = ["sharded", "pmap", "fsdp"]


class Run:
    """Started again after each fault, on another topology, until it ends."""

    def __init__(self, out, rng, count):
        self._out, self._rng, self._count, self.starts = out, rng, count, []
        self._safe_step, self._frozen = 0, None

    def finish(self):
        topology = None
        while not self.starts or "struck" in self.starts[-1].events:
            topology = self._rng.choice([each for each in TOPOLOGIES if each != topology])
            fault = Fault.draw(self._rng, topology[0])
            self.starts.append(start := Start(self._out, *topology, self._rng.choice(STRATEGIES), fault))
            self._wake_the_frozen(start)
            start.wait(lambda: start.is_left_frozen)
            self._check(start)
            if not start.is_over:
                self._frozen = start
                if "://" not in self._out and fault.rank == 0:  # It holds the disk's lock for as long as it lives.
                    start.kill()
        return start.events["result"]

    def _wake_the_frozen(self, successor):
        """A process that was given up may wake while its successor trains. It must end, and harm nothing."""
        frozen, self._frozen = self._frozen, None
        if frozen and not frozen.is_over:
            successor.wait(lambda: successor.events.keys() & {"stepped", "struck"})
            if "stepped" not in successor.events:
                return frozen.kill()
            time.sleep(self._rng.uniform(0, 1))
            frozen.signal(signal.SIGCONT)
            frozen.wait()
            self._count("woken")

    def _check(self, start):
        resumed = start.events.get("resumed", {}).get("step", self._safe_step)
        if resumed < self._safe_step:
            raise Failure(f"It resumed from step {resumed}, though step {self._safe_step} was safe.")
        self._safe_step = resumed
        if "struck" not in start.events:
            if any(start.statuses):
                raise Failure("A start failed with no fault.")
            return
        fault, step = start.fault, start.events["struck"]["step"]
        self._count("fault", fault.kind, fault.moment, "bucket" if "://" in self._out else "disk")
        if step and fault.kind == "sigterm":
            if step < STEPS and set(start.statuses) != {128 + signal.SIGTERM}:
                raise Failure("After SIGTERM, not all ranks left with status 143.")
            self._safe_step = step
        elif step:  # One save may be on its way, and the next about to start. Rank 0 may be a step behind.
            self._safe_step = max(resumed, step - 2 * SAVE_EVERY - 1)


def soak(options, folder):
    reference = Start(str(folder / "undisturbed"), 1, 1, "sharded", None)
    reference.wait()
    if "result" not in reference.events:
        sys.exit(str(reference))
    counts, numbers, lock = Counter(), itertools.count(), threading.Lock()

    def count(*names):
        with lock:
            counts.update(names)

    def lane():
        while counts["fault"] < options.faults and counts["failed"] < options.failures:
            number = next(numbers)
            out = f"s3://{servers.BUCKET}/{number}" if number % 2 else str(folder / str(number))
            run = Run(out, random.Random(f"{options.seed}/{number}"), count)
            try:
                result = run.finish()
                if changed := [name for name, x in reference.events["result"].items() if result[name] != x]:
                    both = (f"{name}:\n{result[name]}\n{reference.events['result'][name]}" for name in changed)
                    raise Failure("\n".join([f"The result has changed in {changed}.", *both]))
            except Failure as failure:
                count("failed")
                print(*run.starts, f"FAILED: run {number}. {failure}", sep="\n", flush=True)
            finally:
                for start in run.starts:
                    start.kill()
            count("run")
            print(f"{counts['fault']} faults in {counts['run']} runs, {counts['failed']} failed", flush=True)

    with ThreadPoolExecutor(options.at_once) as pool:
        for future in [pool.submit(lane) for _ in range(options.at_once)]:
            future.result()
    return counts


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=300, help="begin no further run after this many faults")
    parser.add_argument("--failures", type=int, default=1, help="or after this many failed runs")
    parser.add_argument("--at-once", type=int, default=3, help="how many runs go on side by side")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not servers.WEED:
        sys.exit("The soak needs SeaweedFS's `weed` on the PATH, for its S3 server.")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxpar-soak-"))).resolve()
        os.environ.update(servers.s3_environment(stack.enter_context(servers.seaweedfs())))
        os.environ.update(JAX_PLATFORMS="cpu", JAXPAR_CACHE=str(folder / "cache"), OPENBLAS_NUM_THREADS="1")
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder / "compiled"))
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        counts = soak(options, folder)
    print(dict(sorted(counts.items())))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
