"""`launch` goes on without what is gone, and a job admits only its own processes."""

import contextlib
import re
import socket

import pytest

import jaxpar
from jaxpar.cluster import _wire
from jaxpar.cluster._environment import job_token
from tests.cluster import jobs

# The last rank is killed, unless it is alone.
LOSES_ONE = """
import os, signal
rank, size = int(os.environ["JAXPAR_RANK"]), int(os.environ["JAXPAR_WORLD_SIZE"])
print("size", size, "token", os.environ["JAXPAR_TOKEN"])
if rank == size - 1 > 0:
    os.kill(os.getpid(), signal.SIGKILL)
"""
# Runs until the file appears, and then exits with the status in it. After the restart it is done at once.
UNTIL_TOLD = """
import os, pathlib, sys, time
told = pathlib.Path(sys.argv[1])
print("rank", os.environ["JAXPAR_RANK"], "of", os.environ["JAXPAR_WORLD_SIZE"])
if os.environ["JAXPAR_WORLD_SIZE"] == "6":
    while not told.exists() or not told.read_text():
        time.sleep(0.05)
    sys.exit(int(told.read_text()))
"""


@pytest.mark.parametrize(("least", "sizes", "status"), [(1, "321", 0), (2, "322", 137)])
def test_one_machine_restarts_with_the_processes_that_are_left(tmp_path, least, sizes, status):
    command = [*jobs.launcher(3, 1, "--max-restarts", "2", "--min-processes", str(least)), "-c", LOSES_ONE]
    with jobs.Job(command, tmp_path / "log") as job:
        assert job.finish() == status
    assert "".join(re.findall(r"\[rank 0\] size (\d)", job.output)) == sizes
    assert len(set(re.findall(r"token (\w{32})", job.output))) == 3


def machines(stack, folder, count, least, program, processes=1):
    flags = ["--machines", count, "--min-machines", least, "--max-restarts", 1]
    flags += ["--coordinator", f"127.0.0.1:{jobs.free_port(2)}"]
    commands = [jobs.launcher(processes, 1, *map(str, flags), "--machine-rank", str(rank)) for rank in range(count)]
    environment = {"JAXPAR_TOKEN": "ours", "JAXPAR_START_TIMEOUT": "12" if count == 3 else "100"}
    return [
        stack.enter_context(jobs.Job([*command, *program], folder / f"machine-{rank}", environment))
        for rank, command in enumerate(commands)
    ]


@pytest.mark.slow
def test_several_machines_restart_with_those_that_are_left(tmp_path):
    with contextlib.ExitStack() as stack:
        launchers = machines(stack, tmp_path, 3, 2, ["-c", UNTIL_TOLD, str(tmp_path / "told")], processes=2)
        jobs.wait_for(lambda: all(launcher.output.count("of 6") == 2 for launcher in launchers))
        first, gone, last = launchers
        gone.process.kill()
        (tmp_path / "told").write_text("143")
        assert (first.finish(), last.finish()) == (0, 0), first.output
        assert "going on with 2 of 3 machines" in first.output and "rank 3 of 4" in last.output


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "message"), [(0, "--min-machines is 2"), (1, "machine 0 is gone")])
def test_a_launcher_that_stays_alone_gives_up(tmp_path, rank, message):
    flags = ["--machines", "2", "--min-machines", "2", "--max-restarts", "1", "--machine-rank", str(rank)]
    command = [*jobs.launcher(1, 1, *flags, "--coordinator", f"127.0.0.1:{jobs.free_port(2)}"), "-c", "pass"]
    with jobs.Job(command, tmp_path / "log", {"JAXPAR_START_TIMEOUT": "2"}) as job:
        assert job.finish() == 1 and message in job.output


def test_the_token_is_the_users_or_else_the_launchers():
    torchrun = {"RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "job-7"}
    mpi = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_MCA_orte_precondition_transports": "9f-3"}
    assert job_token(torchrun) == b"job-7" and job_token(mpi) == b"9f-3" and job_token({}) == b""
    assert job_token(torchrun | {"JAXPAR_TOKEN": "secret\n"}) == b"secret"
    assert job_token(torchrun | {"TORCHELASTIC_RUN_ID": "none"}) == b""  # torchrun's default, which everyone knows.


@pytest.mark.slow
def test_processes_without_the_token_are_turned_away_and_the_job_goes_on(tmp_path):
    address = "127.0.0.1", jobs.free_port()
    job = {"JAXPAR_WORLD_SIZE": "2", "JAXPAR_COORDINATOR": "{}:{}".format(*address), "JAXPAR_TOKEN": "ours"}
    with jobs.start_by_hand("join", tmp_path, 0, job | {"JAXPAR_RANK": "0"}) as first:
        for token in (b"", b"theirs"):
            with pytest.raises(jaxpar.InputError, match=r"another token .* JAXPAR_TOKEN"):
                _wire.connect(address, token, 100)
        # A health check that connects and says nothing doesn't hold the job up either.
        with (
            socket.create_connection(address),
            jobs.start_by_hand("join", tmp_path, 1, job | {"JAXPAR_RANK": "1"}) as second,
        ):
            assert (first.finish(), second.finish()) == (0, 0), first.output
    assert first.output.count("was turned away") == 1
    assert jobs.result(tmp_path, 1)["devices"] == 2
