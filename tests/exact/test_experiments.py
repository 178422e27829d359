"""A whole run of an experiment's model, in processes that have just the devices that they use."""

import sys

import pytest

from jaxpar.runs import Snapshot
from tests.cluster import jobs
from tests.data.files import write_jsonl


def trained(data, folder, processes, devices, strategy):
    """The digest and the logs of the exact run and of the usual one, with XLA's usual compiler."""
    start = jobs.launcher(processes, devices) if processes > 1 else [sys.executable]
    command = [*start, "-m", "tests.exact.program", str(data), str(folder), strategy]
    with jobs.Job(command, folder / "output.txt", {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": str(devices)}) as job:
        assert job.process.wait() == 0, job.output
    runs = folder / "exact", folder / "usual"
    return [(Snapshot(run, "latest").digest, run.with_suffix(".json").read_text()) for run in runs]


@pytest.mark.slow
@pytest.mark.promise
@pytest.mark.timeout(600)
def test_a_short_run_has_one_digest_on_one_device_and_on_two_processes(tmp_path, tmp_path_factory):
    write_jsonl(tmp_path / "a.jsonl", [{"text": f"{n} squared is {n * n}. " * (1 + n % 3)} for n in range(60)])
    (exact, usual), (other_exact, other_usual) = (
        trained(tmp_path, tmp_path_factory.mktemp("runs"), *topology)
        for topology in ((1, 1, "sharded"), (2, 2, "fsdp"))
    )
    assert exact == other_exact and usual[0] != other_usual[0]
