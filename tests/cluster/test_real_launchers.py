"""`digits` under the real mpirun and srun, and across network and mount namespaces. Nothing leaves the namespaces."""

import json
import socket
import sys

import pytest

from tests.cluster import jobs
from tests.cluster.namespaces import SLURM_CONF, START_SLURM, offline, require
from tests.experiments.shared.commands import python

pytestmark = pytest.mark.external

DIGITS = ["-m", "experiments", "digits", "--steps", "9", "--json"]


@pytest.fixture(scope="module")
def alone():
    return json.loads(python(*DIGITS, "--devices", 1).stdout)


def assert_one_result(job, run, alone, processes=2):
    assert job.finish() == 0, job.output
    [line] = [line for line in job.output.splitlines() if line.startswith("{")]
    assert json.loads(line) == pytest.approx(alone, abs=1e-5)
    assert json.loads((run / "config.json").read_text())["settings"]["processes"] == processes


@pytest.mark.parametrize("mpi", ["mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none", "mpirun.mpich"])
def test_mpirun(tmp_path, alone, mpi):
    require(mpi.split()[0])
    script = f'{mpi} -np 2 "$@"'
    with jobs.Job(offline(script, sys.executable, *DIGITS, "--out", tmp_path / "run"), tmp_path / "log") as job:
        assert_one_result(job, tmp_path / "run", alone)


def test_srun(tmp_path, alone):
    require("srun", "slurmctld", "slurmd", "munged")
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(host=socket.gethostname().split(".")[0], folder=tmp_path))
    command = offline(START_SLURM + 'srun --ntasks 2 "$@"', sys.executable, *DIGITS, "--out", tmp_path / "run")
    with jobs.Job(command, tmp_path / "log", {"SLURM_CONF": str(tmp_path / "slurm.conf")}) as job:
        assert_one_result(job, tmp_path / "run", alone)


def on_host(names, number, program, log, before=(), home=None):
    (home := home or log.parent).mkdir(exist_ok=True)
    flags = ["--machines", "2", "--machine-rank", str(number), "--coordinator", "192.0.2.1:7000"]
    launch = jobs.launcher(1, 2, *flags)
    command = ["ip", "netns", "exec", names[number], *before, *launch, *map(str, program)]
    return jobs.Job(command, log, {"HOME": str(home)})


def test_two_machines(tmp_path, two_hosts, alone):
    program = [*DIGITS, "--out", tmp_path / "run"]
    with (
        on_host(two_hosts, 0, program, tmp_path / "0") as first,
        on_host(two_hosts, 1, program, tmp_path / "1") as second,
    ):
        assert_one_result(first, tmp_path / "run", alone)
        assert second.finish() == 0, second.output


def test_machines_with_no_token_and_no_home_in_common_are_told_to_set_one(tmp_path, two_hosts):
    with (
        on_host(two_hosts, 0, DIGITS, tmp_path / "0") as first,
        on_host(two_hosts, 1, DIGITS, tmp_path / "1", home=tmp_path / "another home") as second,
    ):
        assert second.finish() == 2 and "JAXPAR_TOKEN" in second.output
        first.wait_until(lambda: "was turned away" in first.output)


def test_a_folder_that_only_looks_shared_is_refused_before_the_first_step(tmp_path, two_hosts):
    disk = tmp_path / "disk"
    disk.mkdir()
    program = [*DIGITS, "--out", disk / "run"]
    own_disk = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none "$0"; exec "$@"', str(disk)]
    with (
        on_host(two_hosts, 0, program, tmp_path / "0") as first,
        on_host(two_hosts, 1, program, tmp_path / "1", own_disk) as second,
    ):
        assert (first.finish(), second.finish()) == (2, 2), first.output
        assert "isn't shared: rank 1 can't see" in first.output and "Training on" not in first.output
