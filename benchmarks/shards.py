"""Resuming in the middle of 10 billion examples, in 100,000 sparse files that take no room on the disk."""

import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import jaxpar
from benchmarks.timing import Figures
from jaxpar.data import schedule_for

FILES, EXAMPLES_EACH, TOKENS, BATCH_SIZE = 100_000, 100_000, 64, 1024


def resume(folder: str) -> tuple[float, float]:
    """The seconds and the further megabytes from listing the files to having read a host's rows."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    source = jaxpar.data.shards(folder, length=TOKENS)
    schedule = schedule_for(source, BATCH_SIZE, seed=0, shuffle=True)
    pick = next(schedule.picks(*schedule.locate(len(source) // BATCH_SIZE // 2)))
    assert len(source) == FILES * EXAMPLES_EACH and source.files()
    assert all(len(source[index]["tokens"]) == TOKENS for index in pick.indices[: BATCH_SIZE // 8])  # One host of 8.
    return time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def run(rounds: int) -> list[Figures]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        os.environ["JAXPAR_CACHE"] = cache
        for number in range(FILES):
            with Path(folder, f"{number:06}.bin").open("wb") as file:
                file.truncate(2 * TOKENS * EXAMPLES_EACH)
        with ProcessPoolExecutor(1, mp_context=get_context("spawn"), max_tasks_per_child=1) as fresh:
            (indexing, _), *later = fresh.map(resume, [folder] * (1 + rounds))
    seconds, megabytes = map(statistics.median, zip(*later, strict=True))
    values = {"seconds to index": indexing, "seconds to resume": seconds, "MB": megabytes}
    return [Figures("10 billion examples in 100,000 shards", values)]
