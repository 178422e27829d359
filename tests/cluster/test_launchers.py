"""Joining under each launcher's variables, and jaxpar's own launcher."""

import contextlib
import json
import re
import signal
import sys

import pytest

import jaxpar
from jaxpar.cluster._environment import detect, first_slurm_host
from tests.cluster import jobs

# These tables are only parsed; nothing connects to the hosts in them.
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
SLURM = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0", "SLURM_STEP_NODELIST": "n[07-09]"}
MPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
PADDLE = {"PADDLE_TRAINER_ID": "2", "PADDLE_TRAINERS_NUM": "3", "PADDLE_RANK_IN_NODE": "0"}
KUBEFLOW = {"JAX_PROCESS_ID": "3", "JAX_NUM_PROCESSES": "4", "JAX_COORDINATOR_ADDRESS": "job-node-0-0.job:6105"}
PMI = {"PMI_RANK": "2", "PMI_SIZE": "4"}


@pytest.mark.parametrize(
    ("environment", "place", "host", "port"),
    [
        (TORCHRUN, (5, 8, 1), "head", 29501),
        (SLURM | TORCHRUN, (5, 8, 1), "head", 29501),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "8"}, (5, 8, 1), "127.0.0.1", 29501),
        (TORCHRUN | {"JAXPAR_COORDINATOR": "[::1]:7"}, (5, 8, 1), "::1", 7),
        (TORCHRUN | {"TORCHELASTIC_RUN_ID": "a", "MASTER_PORT": "41235"}, (5, 8, 1), "head", None),
        (SLURM, (1, 2, 0), "n07", None),
        (SLURM | {"SLURM_STEP_NUM_NODES": "1"}, (1, 2, 0), "127.0.0.1", None),
        (SLURM | MPI | {"OMPI_MCA_orte_hnp_uri": "12.0;tcp://head,other:4711"}, (2, 4, 0), "head", None),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, (2, 4, 0), "127.0.0.1", None),
        (PADDLE | {"PADDLE_TRAINER_ENDPOINTS": "a:6170,a:6171,b:6170"}, (2, 3, 0), "a", 6170),
        ({"PADDLE_GLOBAL_RANK": "1", "PADDLE_GLOBAL_SIZE": "2", "PADDLE_MASTER": "a:80"}, (1, 2, None), "a", 81),
        ({"MS_NODE_ID": "1", "MS_WORKER_NUM": "2", "MS_SCHED_HOST": "a", "MS_SCHED_PORT": "8"}, (1, 2, None), "a", 9),
        (KUBEFLOW, (3, 4, None), "job-node-0-0.job", 6105),
        (SLURM | KUBEFLOW, (3, 4, None), "job-node-0-0.job", 6105),
        (PMI | {"MPI_LOCALRANKID": "2", "MPI_LOCALNRANKS": "4"}, (2, 4, 2), "127.0.0.1", None),
        (PMI | {"JAX_COORDINATOR_ADDRESS": "a:7"}, (2, 4, None), "a", 7),
        (SLURM | PMI | {"MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2"}, (2, 4, 0), "n07", None),
        (SLURM | {"PMI_RANK": "1", "PMI_SIZE": "2"}, (1, 2, 0), "n07", None),
    ],
)
def test_the_variables_of_each_launcher(environment, place, host, port):
    seat = detect(environment)
    assert (seat.rank, seat.size, seat.local_rank) == place
    found_host, found_port = seat.coordinator(environment)
    assert found_host == host and (found_port == port if port else found_port >= 61440)


def test_mindspores_rank_table(tmp_path):
    servers = [{"server_id": name, "device": [{"rank_id": rank}]} for name, rank in (("b", "1"), ("a", "0"))]
    (tmp_path / "table.json").write_text(json.dumps({"server_list": servers}))
    environment = {"RANK_ID": "1", "RANK_SIZE": "2", "DEVICE_ID": "0", "RANK_TABLE_FILE": str(tmp_path / "table.json")}
    assert detect(environment).coordinator(environment)[0] == "a"


def test_what_is_no_launch_and_what_is_a_broken_one():
    assert detect({"RANK": "3"}) is None
    assert detect({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}) is None
    assert detect(SLURM | {"SLURM_STEP_ID": "4294967290"}) is None
    assert first_slurm_host("rack[1-2]n[001,007-015],host2") == "rack1n001"
    with pytest.raises(jaxpar.InputError, match="JAXPAR_COORDINATOR"):
        detect(MPI).coordinator(MPI)
    with pytest.raises(jaxpar.InputError, match=r"MPICH started 4 .* JAXPAR_COORDINATOR"):
        detect(PMI).coordinator(PMI)
    with pytest.raises(jaxpar.InputError, match="rank 8 of 8"):
        detect(TORCHRUN | {"RANK": "8"})
    with pytest.raises(jaxpar.InputError, match="WORLD_SIZE must be a whole number"):
        detect(TORCHRUN | {"WORLD_SIZE": "two"})


VARIABLES = {
    "torchrun": lambda r, port: {"RANK": r, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": port - 1},
    "paddle": lambda r, port: {
        "PADDLE_TRAINER_ID": r,
        "PADDLE_TRAINERS_NUM": 2,
        "PADDLE_TRAINER_ENDPOINTS": f"127.0.0.1:{port},127.0.0.1:1",
    },
    "mindspore": lambda r, port: {
        "MS_NODE_ID": r,
        "MS_WORKER_NUM": 2,
        "MS_SCHED_HOST": "127.0.0.1",
        "MS_SCHED_PORT": port - 1,
    },
    "kubeflow": lambda r, port: {
        "JAX_PROCESS_ID": r,
        "JAX_NUM_PROCESSES": 2,
        "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{port}",
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", VARIABLES)
def test_real_processes_join_by_those_variables(tmp_path, launcher):
    port = jobs.free_port()
    with contextlib.ExitStack() as stack:
        environments = [
            {name: str(value) for name, value in VARIABLES[launcher](rank, port).items()} for rank in (0, 1)
        ]
        ranks = [stack.enter_context(jobs.start_by_hand("join", tmp_path, *each)) for each in enumerate(environments)]
        assert [job.finish() for job in ranks] == [0, 0], ranks[0].output
    assert jobs.result(tmp_path, 1) == {"ranks": [(0, 0), (1, 1)], "devices": 2}


SPAWNS_A_CHILD = """
import os, subprocess, sys, time
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
print("ready")
time.sleep(1 if os.environ["JAXPAR_RANK"] == "1" else 300)
sys.exit(7)
"""


@pytest.mark.slow
def test_the_launcher_restarts_and_leaves_no_orphans(tmp_path):
    with jobs.Job([*jobs.launcher(2, 1, "--max-restarts", "1"), "-c", SPAWNS_A_CHILD], tmp_path / "log") as job:
        assert job.finish() == 7
        assert len(re.findall("rank 1 exited with status 7", job.output)) == 2
        assert len(job.seen) == 8 and not job.survivors()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a child's life to its parent's")
def test_ranks_die_with_a_killed_launcher(tmp_path):
    with jobs.Job(
        [*jobs.launcher(2, 1), "-c", "import time; print('ready'); time.sleep(300)"], tmp_path / "log"
    ) as job:
        job.wait_until(lambda: job.output.count("ready") == 2)
        ranks = job.survivors()
        job.process.send_signal(signal.SIGKILL)
        job.process.wait()
        jobs.wait_for(lambda: not any(map(jobs.is_alive, ranks)))
        assert len(ranks) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lunch", "Did you mean 'launch'"),
        ("launch --processes 2", "Name the program"),
        ("launch --processes 0 -- -m x", "at least 1"),
        ("launch --processes 2 -- absent.py", "no script absent.py"),
        ("launch --processes 1 --machines 2 -- -m x", "need --coordinator"),
        ("launch --processes 2 --min-processes 1 -- -m x", "takes effect at a restart"),
        ("launch --processes 2 --min-machines 2 --max-restarts 1 -- -m x", "from 1 to --machines"),
    ],
)
def test_a_bad_command_line_gets_one_message(arguments, message):
    outcome = jobs.run_alone("-m", "jaxpar", *arguments.split())
    assert outcome.returncode == 2 and message in outcome.stderr and "Traceback" not in outcome.stderr
