"""Two processes that share nothing but the bucket."""

import contextlib
import sys
import threading

import pytest

from jaxpar.storage._location import Location
from tests.cluster import jobs
from tests.storage import program
from tests.toy import assert_close

pytestmark = pytest.mark.external


@contextlib.contextmanager
def two_hosts(folder, run):
    """Each has a folder of its own for its work, its temporary files and its caches."""
    job = {"JAXPAR_WORLD_SIZE": "2", "JAXPAR_COORDINATOR": f"127.0.0.1:{jobs.free_port()}"}
    with contextlib.ExitStack() as stack:
        hosts = []
        for rank in "01":
            (own := folder / rank).mkdir(parents=True)
            variables = {"JAXPAR_RANK": rank, **job, **dict.fromkeys(("HOME", "TMPDIR", "JAXPAR_CACHE"), str(own))}
            command = ["env", "--chdir", str(own), sys.executable, "-m", "tests.storage.program", run]
            hosts.append(stack.enter_context(jobs.Job(command, own / "output.txt", variables)))
        yield hosts


def test_killed_during_a_save_they_resume_as_one_process(s3, relay, tmp_path):
    saving, killed = threading.Event(), threading.Event()

    def answer(method, path):
        if method == "PUT" and "/checkpoints/14/arrays-" in path and "/state-1/" in path and not killed.is_set():
            saving.set()
            killed.wait()
            return 500

    relay.answer = answer
    with two_hosts(tmp_path, s3) as hosts:
        hosts[0].wait_until(saving.is_set)
    killed.set()
    draft = (Location.of(s3) / "checkpoints" / "14").names()
    assert draft and "checkpoint.json" not in draft

    resumed, started_at, history = program.train(s3)
    undisturbed, _, expected = program.train(None)
    assert started_at == 7
    assert_close(resumed.model, undisturbed.model)
    assert_close(history, expected)
    assert not [name for name in (Location.of(s3) / "checkpoints").files() if name.endswith(".partial")]


def test_each_host_writes_and_checks_only_its_share(s3, relay, tmp_path):
    program.make_trainer(program.Net(width=64), program.MOMENTUM, out=s3).fit(program.make_data(), steps=1)
    stored = [name for name in (Location.of(s3) / "checkpoints" / "1").files() if name.endswith("/_METADATA")]
    relay.requests.clear()
    with two_hosts(tmp_path, s3) as hosts:
        assert [host.finish() for host in hosts] == [0, 0], hosts[0].output + hosts[1].output
    assert len(stored) == sum(method == "GET" and path.endswith("/_METADATA") for method, path in relay.requests) == 1
    last = (Location.of(s3) / "checkpoints" / "21").files()
    assert {name.split("/")[1] for name in last if name.startswith("arrays-")} == {"state", "state-1"}
