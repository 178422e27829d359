"""Machines come and go under the real torchrun and SLURM, started as docs/cloud.md says. All is in namespaces."""

import json
import re
import sys
import time

import pytest
from flax import nnx

import jaxpar
from experiments.digits.experiment import Net
from tests.cluster import jobs
from tests.conftest import ROOT
from tests.experiments.shared.commands import python
from tests.toy import assert_close

pytestmark = pytest.mark.external

# In float64, since training amplifies float32's rounding.
SETTINGS = ["--precision", "float64", "--batch-size", "8", "--steps", "100", "--save-every-steps", "10", "--json"]


def in_the_manual(pattern):
    return re.search(pattern, (ROOT / "docs/cloud.md").read_text(), re.DOTALL)[0]


def paced_digits(folder):
    return ["-m", "tests.cluster.paced_digits", str(folder), *SETTINGS, "--out", str(folder / "run")]


def steps(folder):
    """The step, the number of processes and the time, for each step so far."""
    lines = (folder / "steps").read_text().split("\n")[:-1] if (folder / "steps").exists() else []
    return [tuple(map(float, line.split())) for line in lines]


@pytest.fixture(scope="module")
def assert_undisturbed(tmp_path_factory):
    alone = tmp_path_factory.mktemp("alone")
    scores = json.loads(python("-m", "experiments", "digits", *SETTINGS, "--devices", 1, "--out", alone).stdout)

    def check(output, run):
        [line] = [line for line in output.splitlines() if line.startswith("{")]
        assert json.loads(line) == pytest.approx(scores, abs=1e-9)
        assert_close(*(jaxpar.load_weights(Net(10, nnx.Rngs(0)), each, "latest") for each in (run, alone)), atol=1e-6)

    return check


@pytest.mark.timeout(600)
def test_under_torchrun_a_machine_is_lost_and_comes_back(tmp_path, two_hosts, assert_undisturbed):
    pytest.importorskip("torch")
    environment = {"JAXPAR_TOKEN": "ours", "JAXPAR_CPU_DEVICES": "1"}
    environment |= dict([in_the_manual(r"TORCH_DISABLE\w+=1").split("=")])

    def agent(number, log):
        flags = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-endpoint=192.0.2.1:29400"]
        flags += ["--rdzv-id=digits", f"--local-addr=192.0.2.{number + 1}"]
        flags += [f"--rdzv-conf={in_the_manual(r'last_call_timeout=[a-z_0-9=,]+')},is_host={int(number == 0)}"]
        command = [sys.executable, "-m", "torch.distributed.run", *flags, *paced_digits(tmp_path)]
        return jobs.Job(["ip", "netns", "exec", two_hosts[number], *command], tmp_path / log, environment)

    def steps_with(size, since, count):
        """Waits for that many steps of so many processes, and gives the time of the first."""

        def times():
            return [at for _, processes, at in steps(tmp_path) if processes == size and at > since]

        first.wait_until(lambda: len(times()) >= count)
        return times()[0]

    with agent(0, "first") as first:
        with agent(1, "second"):
            steps_with(2, 0, 12)
            lost_at = time.time()
        alone_at = steps_with(1, lost_at, 1)
        with agent(1, "again") as again:
            together_at = steps_with(2, alone_at, 1)
            (tmp_path / "hurry").touch()
            assert (first.finish(), again.finish()) == (0, 0), first.output

    assert_undisturbed(first.output, tmp_path / "run")
    assert "rank 1 died" in first.output
    last_alone = max(each for each in steps(tmp_path) if each[1] == 1)
    assert (last_alone[0] + 1, 2, together_at) in steps(tmp_path)  # Taking a machine in repeats no step.
    print(f"{alone_at - lost_at:.1f} s to the next step; rejoining took {together_at - last_alone[2]:.1f} s")
