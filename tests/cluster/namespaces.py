"""Networks and a SLURM cluster of the tests' own, which nothing leaves."""

import os
import shutil

import pytest


def require(*programs):
    if missing := [program for program in ("ip", "unshare", *programs) if not shutil.which(program)]:
        pytest.skip(f"needs {missing}")
    if os.geteuid() != 0:
        pytest.skip("making namespaces needs root")


def offline(script, *arguments):
    """Runs a shell script with no network but a loopback of its own. Its daemons end with it."""
    isolate = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    return [*isolate, "bash", "-ec", f"ip link set lo up\n{script}", "bash", *map(str, arguments)]


SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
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
