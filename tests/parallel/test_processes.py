"""A model that is built, trained, saved and resumed in slices, by real processes."""

import json
import re

import pytest

from tests.experiments.shared.commands import python


def results(processes, folder, *arguments):
    launcher = ["-m", "jaxpar", "launch", "--processes", processes, "--"] if processes > 1 else []
    done = python(*launcher, "-m", "tests.parallel.program", folder / str(processes), *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(found) for found in re.findall(r'\{"peak.*\}', done.stdout)]


def assert_same_run(alone, together):
    for each in together:
        assert [each["loss"], each["norm"]] == pytest.approx([alone["loss"], alone["norm"]], rel=1e-4)


@pytest.mark.slow
def test_two_processes_agree_with_one(tmp_path):
    (alone,), together = (results(processes, tmp_path, "plain", 256, 2) for processes in (1, 2))

    assert len(together) == 2
    assert_same_run(alone, together)


@pytest.mark.slow
def test_two_processes_choose_alike_and_move_their_weights(tmp_path):
    (alone,), together = (
        results(count, tmp_path, "plain", 128, 8, size) for count, size in ((1, 10**9), (2, 22 * 10**6))
    )

    assert together[0]["settings"] == together[1]["settings"] and together[0]["settings"]["strategy"] == "fsdp"
    assert_same_run(alone, together)
