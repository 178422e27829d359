"""A failure ends every process soon, names its rank, and loses no more than the steps since the last checkpoint."""

import contextlib
import functools
import os
import random
import re
import shutil
import signal
import time

import pytest

import jaxpar
from tests.cluster import jobs, program
from tests.conftest import ON_GPU
from tests.toy import Net, assert_close

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def assert_same_run(result, undisturbed, atol=1e-5):
    assert_close((result["weights"], result["history"]), (undisturbed["weights"], undisturbed["history"]), atol)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.promise
def test_sigkill_in_mid_epoch_then_a_rerun(tmp_path, undisturbed):
    with jobs.start("train", tmp_path, 1, 1, pause=0.02, every_steps=3, every_epochs=None) as job:
        job.wait_until((tmp_path / "run" / "checkpoints" / "9" / "checkpoint.json").exists)
        job.rank(0).kill()
        assert job.finish() == 128 + signal.SIGKILL
    shutil.copytree(tmp_path / "run", tmp_path / "copy")

    [same] = jobs.run("train", tmp_path, 1, 1)
    assert same["started_at"] in (9, 12)
    assert_same_run(same, undisturbed, atol=1e-5 if ON_GPU else 0)  # The job ran on a CPU.
    assert_same_run(program.train(tmp_path, "pmap", devices=3, out="copy"), undisturbed)


@pytest.mark.parametrize(("number", "target"), [slow(signal.SIGTERM, 1), slow(signal.SIGINT, None)])
def test_a_signal_to_one_process_saves_all_at_one_step(tmp_path, undisturbed, number, target):
    with jobs.start("train", tmp_path, flags=["--max-restarts", "1"], pause=0.02, every_epochs=None) as job:
        job.wait_until(lambda: "step 8/21" in job.output)  # A signal at the end of step 7 may still make its vote.
        (job.process if target is None else job.rank(target)).send_signal(number)
        assert job.finish() == 128 + number, job.output
        assert "Traceback" not in job.output
        first, second = map(int, re.findall(r"ended at step (\d+)", job.output))

    resumed = program.train(tmp_path, devices=3)
    assert 7 < first == second == resumed["started_at"] < 21
    assert_same_run(resumed, undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "rank", "message"),
    [
        ("raise", 1, r"rank 1 raised KeyError while running an on_epoch callback: 'planted'"),
        slow("block", 1, r"rank 1 (has stalled: it has been|is) loading a batch.* after step \d+"),
        slow("SIGSTOP", 0, r"rank 0 has been silent for \d+ s"),
        slow("SIGKILL", 1, r"rank 1 died while \w+"),
        pytest.param("SIGKILL", 0, r"rank 0 died while \w+", marks=[pytest.mark.slow, pytest.mark.promise]),
        slow("exit", 1, r"rank 1 ended its program"),
        slow("unreadable", 1, r"rank 1 raised InputError.*Example \d+ \(photos/\d+\.jpg\)"),
    ],
)
def test_the_other_rank_exits_and_names_the_one_that_failed(tmp_path, how, rank, message):
    with jobs.start("fail", tmp_path, flags=["--timeout", "15"], how=how, rank=rank) as job:
        if how not in ("raise", "exit"):
            job.wait_until((tmp_path / "failing").exists)
        assert job.finish(90 if how in ("raise", "exit") else 40) != 0
        assert re.search(rf"\[rank {1 - rank}\] jaxpar: stopping, because .*{message}", job.output), job.output
        assert how != "raise" or "[rank 1] Traceback" in job.output
        assert not job.survivors()


def test_a_rank_that_never_starts_is_named(tmp_path):
    environment = {
        "JAXPAR_RANK": "0",
        "JAXPAR_WORLD_SIZE": "2",
        "JAXPAR_COORDINATOR": f"127.0.0.1:{jobs.free_port()}",
        "JAXPAR_TIMEOUT": "2",
    }
    with jobs.start_by_hand("join", tmp_path, 0, environment) as job:
        assert job.finish() == 1
        assert "rank 1 did not join within 2 s" in job.output


@pytest.mark.slow
@pytest.mark.promise
def test_max_restarts_continues_from_the_last_checkpoint(tmp_path, undisturbed):
    ranks = jobs.run("train", tmp_path, flags=["--max-restarts", "1"], crash_once_at=[0, 12], every_steps=5)
    assert "rank 0 was killed" in (tmp_path / "output.txt").read_text()
    assert ranks[0]["started_at"] in (7, 10)
    assert_same_run(ranks[1], undisturbed)


@pytest.mark.slow
def test_a_full_disk_leaves_the_earlier_checkpoints_whole(tmp_path):
    with jobs.start("full_disk", tmp_path, 1) as job:
        assert job.finish() == 1
        assert "checkpoint of step 4 couldn't be saved" in job.output
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir() if path.name.isdigit()] == ["2"]
    assert jaxpar.load_weights(Net(width=4096), tmp_path / "run").norm.mean[...].any()


@pytest.mark.slow
@pytest.mark.parametrize("trial", range(int(os.environ.get("JAXPAR_FAULT_TRIALS", 1))))
def test_random_kills_with_changing_topology(tmp_path, undisturbed, trial):
    """Three kills a trial: one at any moment of training, one inside a save, and one of either kind or at start-up."""
    rng = random.Random(trial)
    topologies = rng.sample([(1, 1), (1, 4), (2, 1), (2, 2), (3, 1), (4, 1)], 4)
    checkpoints = tmp_path / "run" / "checkpoints"
    for topology, moment in zip(
        topologies, ["training", "save", rng.choice(["training", "save", "start"])], strict=False
    ):
        strategy = rng.choice(["sharded", "pmap", "fsdp"])
        log = tmp_path / "output.txt"
        with jobs.start("train", tmp_path, *topology, strategy=strategy, pause=0.02, every_steps=1) as job:
            if moment == "start":
                job.wait_until(lambda: len(job.survivors()) == topology[0])  # noqa: B023
                time.sleep(rng.uniform(0.5, 3 * topology[0]))
            else:
                job.wait_until(lambda: "Training on" in log.read_text())  # noqa: B023
                job.wait_until(lambda: any(checkpoints.glob("*/*.partial")))
                time.sleep(rng.uniform(0, 1.5))
            if moment == "save":
                job.wait_until(lambda: any(checkpoints.glob("*/*.partial")))
            victim = rng.randrange(topology[0])
            job.rank(victim).kill()
            assert job.finish(30) != 0
            assert f"rank {victim} was killed" in job.output and not job.survivors(), job.output
        with contextlib.suppress(FileNotFoundError):
            left = sorted(path.name for path in checkpoints.iterdir())
            print(f"killed rank {victim} of {topology} in {moment}, leaving {left}")

    for result in jobs.run("train", tmp_path, *topologies[-1], strategy=rng.choice(["sharded", "pmap", "fsdp"])):
        assert_same_run(result, undisturbed)
    assert not (checkpoints / "set-aside").exists()
