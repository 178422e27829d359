"""`digits` under the real mpirun and srun, and across network and mount namespaces. Nothing leaves the namespaces."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests.cluster import jobs
from tests.experiments.shared.commands import python

pytestmark = pytest.mark.external

DIGITS = ["-m", "experiments", "digits", "--steps", "9", "--json"]


def require(*programs):
    if missing := [program for program in ("ip", "unshare", *programs) if not shutil.which(program)]:
        pytest.skip(f"needs {missing}")
    if os.geteuid() != 0:
        pytest.skip("making namespaces needs root")


def offline(script, *arguments):
    """Runs a shell script with no network but a loopback of its own. Its daemons end with it."""
    isolate = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    return [*isolate, "bash", "-ec", f"ip link set lo up\n{script}", "bash", *map(str, arguments)]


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


SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
CommunicationParameters=NoInAddrAny
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""

START_SLURM = """
ip link add spare type veth peer name spare-peer  # SLURM resolves no address on a host that has only loopback.
ip address add 192.0.2.1/24 dev spare
cd "$(dirname "$SLURM_CONF")"
head -c 128 /dev/urandom > munge.key
munged --force --key-file munge.key --socket "$PWD/munge.socket" --pid-file munge.pid --log-file munge.log \\
    --seed-file munge.seed
slurmctld -D > slurmctld.log 2>&1 &
slurmd -D > slurmd.log 2>&1 &
"""


def test_srun(tmp_path, alone):
    require("srun", "slurmctld", "slurmd", "munged")
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(host=socket.gethostname().split(".")[0], folder=tmp_path))
    command = offline(START_SLURM + 'srun --ntasks 2 "$@"', sys.executable, *DIGITS, "--out", tmp_path / "run")
    with jobs.Job(command, tmp_path / "log", {"SLURM_CONF": str(tmp_path / "slurm.conf")}) as job:
        assert_one_result(job, tmp_path / "run", alone)


@pytest.fixture
def two_hosts():
    """Two network namespaces joined by one cable, at 192.0.2.1 and 192.0.2.2."""
    require()
    names = [f"jaxpar-{os.getpid()}-{number}" for number in range(2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    with contextlib.ExitStack() as cleanup:
        for name in names:
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, start=1):
            for command in (f"address add 192.0.2.{number}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield names


def on_host(names, number, program, log, before=()):
    flags = ["--machines", "2", "--machine-rank", str(number), "--coordinator", "192.0.2.1:7000"]
    launch = jobs.launcher(1, 2, *flags)
    return jobs.Job(["ip", "netns", "exec", names[number], *before, *launch, *map(str, program)], log)


def test_two_machines(tmp_path, two_hosts, alone):
    program = [*DIGITS, "--out", tmp_path / "run"]
    with (
        on_host(two_hosts, 0, program, tmp_path / "0") as first,
        on_host(two_hosts, 1, program, tmp_path / "1") as second,
    ):
        assert_one_result(first, tmp_path / "run", alone)
        assert second.finish() == 0, second.output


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
