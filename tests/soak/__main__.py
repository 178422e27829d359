"""`python -m tests.soak` disturbs small runs with random faults, and checks that none hangs or ends differently."""

import argparse
import contextlib
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxpar import InputError
from jaxpar.runs import Catalog
from jaxpar.storage import Location
from tests.soak.faults import SIDE_FILES, STEPS, UNSAVED, Fault
from tests.soak.program import lines_of
from tests.soak.starts import Failure, Start
from tests.storage import servers

TOPOLOGIES = [(1, 1), (1, 2), (1, 3), (1, 4), (2, 1), (2, 2), (3, 1)]  # Processes, and devices in each.
STRATEGIES = ["sharded", "pmap", "fsdp"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class Run:
    """Started again after each fault that ends it, on another topology, until it is finished."""

    def __init__(self, out, rng, count):
        self._out, self._rng, self._count, self.starts = out, rng, count, []
        self._store = "bucket" if "://" in out else "disk"
        self._safe_step, self._frozen = 0, None
        self._taken_until = 0  # Checkpoints up to this step may have been deleted or moved away by a fault.
        self._moved, self._behind_links = [], {}

    def finish(self, reference):
        topology = None
        while not self.starts or "struck" in self.starts[-1].events:
            if self.starts and not self._frozen:
                for _ in range(self._rng.randrange(1, 4)):
                    self._disturb_files()
            topology = self._rng.choice([each for each in TOPOLOGIES if each != topology])
            fault, strategy = Fault.draw(self._rng, topology[0]), self._rng.choice(STRATEGIES)
            # Deleting a file can't be told from taking the run over while its last holder may yet wake.
            for_files = [
                Fault.draw_for_files(self._rng, self._store == "disk") for _ in range(0 if self._frozen else 6)
            ]
            if fault.rank:  # Only rank 0 knows to wait until what was taken away has been saved again.
                for_files = [each for each in for_files if not each.is_destructive]
            self.starts.append(start := Start(self._out, *topology, strategy, fault, for_files))
            self._wake_the_frozen(start)
            start.wait(lambda: start.is_left_frozen)
            self._check(start)
            if not start.is_over:
                self._frozen = start
                if self._store == "disk" and fault.rank == 0:  # It holds the disk's lock for as long as it lives.
                    start.kill()
                    self._frozen = None
        self._compare(start.events["result"], reference)

    def _disturb_files(self):
        """Does to the files, between two starts, what a user might."""
        run, rng = Location.of(self._out), self._rng
        steps = sorted(Catalog(run).scores())
        kinds = ["delete a side file", "delete the newest checkpoint"]
        kind = rng.choice(kinds + ["move", "link the run", "link a checkpoint"] * (self._store == "disk"))
        elsewhere = f"{self._out}-{rng.randrange(10**6)}"
        if not steps:
            return
        if kind == "delete a side file":
            if not (target := run / rng.choice([x for x in SIDE_FILES if x != "config.json"])).exists():
                return
            target.delete()
        elif kind == "delete the newest checkpoint":
            if len(steps) < 2 or steps[-2] <= self._taken_until:
                return
            (run / f"checkpoints/{steps[-1]}").delete()
            self._safe_step = min(self._safe_step, steps[-2])
        elif kind == "link a checkpoint":
            folder = Path(self._out, "checkpoints", str(rng.choice([*steps, "frozen"])))
            if folder.is_symlink() or not folder.exists():
                return
            shutil.move(folder, elsewhere)
            folder.symlink_to(elsewhere)
            self._behind_links |= contents(elsewhere)
        else:
            if Path(self._out).is_symlink():
                return
            Path(self._out).rename(elsewhere)
            if kind == "move":
                self._out = elsewhere
            else:
                Path(self._out).symlink_to(elsewhere)
        self._count("fault", ("kind", kind), ("moment", "between starts"), ("store", self._store))

    def _compare(self, result, reference):
        if changed := [
            str(x) for x, content in self._behind_links.items() if not x.exists() or x.read_bytes() != content
        ]:
            raise Failure(f"Files behind a link have changed: {changed}.")
        if reference["best"][0] <= self._taken_until:
            result["best"] = reference["best"]
        if self._moved:  # The lines from before a move went with the folder.
            # A folder that was moved just after a resume still has the last line of the start before.
            moved = [line for folder in self._moved for line in lines_of(folder) if not line or line["kind"] != "end"]
            lines = [*moved, *result["metrics.jsonl"]]
            if all(line in reference["metrics.jsonl"] for line in lines):
                result["metrics.jsonl"] = [line for line in reference["metrics.jsonl"] if line in lines]
        if changed := [name for name, x in reference.items() if result[name] != x]:
            both = (f"{name}:\n{result[name]}\n{reference[name]}" for name in changed)
            raise Failure("\n".join([f"The result has changed in {changed}.", *both]))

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
        for each in start.disturbances:
            self._count("fault", ("kind", each["kind"]), ("moment", each["moment"]), ("store", self._store))
            if each["moved"]:
                self._moved.append(each["moved"])
                safe = each["step"] - UNSAVED  # The folder that was moved must be a whole run.
                if safe > self._taken_until and Catalog(Location.of(each["moved"])).choose("latest")["step"] < safe:
                    raise Failure(f"The run that was moved at step {each['step']} has lost a checkpoint.")
            if each["kind"] != "delete a side file":
                self._taken_until = max(self._taken_until, each["step"] + 1)
        if "struck" not in start.events:
            if any(start.statuses):
                raise Failure("A start failed with no fault.")
            return
        fault, step = start.fault, start.events["struck"]["step"]
        self._count("fault", ("kind", fault.kind), ("moment", fault.moment), ("store", self._store))
        if step and fault.kind == "sigterm":
            if step < STEPS and set(start.statuses) != {128 + signal.SIGTERM}:
                raise Failure("After SIGTERM, not all ranks left with status 143.")
            self._safe_step = step
        elif step:
            self._safe_step = max(resumed, step - UNSAVED)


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
                run.finish(reference.events["result"])
            except (Failure, InputError) as failure:
                count("failed")
                print(*run.starts, f"FAILED: run {number}. {failure}", sep="\n", flush=True)
            finally:
                for start in run.starts:
                    start.kill()
            count("run", *["start"] * len(run.starts))
            print(f"{counts['fault']} faults in {counts['run']} runs, {counts['failed']} failed", flush=True)

    with ThreadPoolExecutor(options.at_once) as pool:
        for future in [pool.submit(lane) for _ in range(options.at_once)]:
            future.result()
    return counts


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=500, help="begin no further run after this many faults")
    parser.add_argument("--failures", type=int, default=1, help="or after this many failed runs")
    parser.add_argument("--at-once", type=int, default=5, help="how many runs go on side by side")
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
        began = time.monotonic()
        counts = soak(options, folder)
    print(
        f"{counts['fault']} faults in {counts['start']} starts of {counts['run']} runs, in "
        f"{(time.monotonic() - began) / 60:.1f} minutes. {counts['failed']} runs failed. "
        f"{counts['woken']} frozen jobs were woken while their successors trained."
    )
    for group in ("kind", "moment", "store"):
        print(f"By {group}:", ", ".join(f"{key[1]} {n}" for key, n in counts.most_common() if key[0] == group))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
