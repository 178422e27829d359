"""What `make test-gpu` adds to the promises. It uses all devices, be it one or many, so a CPU can rehearse it."""

import jax
import numpy as np
import pytest

import jaxpar
from tests.cluster import jobs, program
from tests.conftest import ON_GPU
from tests.experiments.cifar.files import write_batch
from tests.experiments.shared.commands import run
from tests.toy import assert_close, jitter, make_trainer

pytestmark = [pytest.mark.gpu, pytest.mark.exhaustive]


@pytest.fixture(scope="module")
def on_a_cpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    return jobs.run("whole_run", folder, processes=1)[0]


def test_training_resuming_and_predicting_give_a_cpus_result(tmp_path, on_a_cpu):
    assert_close(program.whole_run(tmp_path), on_a_cpu)


@pytest.mark.parametrize("strategy", ["sharded", "pmap", "fsdp"])
def test_a_stopped_run_continues_to_the_same_bits(tmp_path, strategy):
    whole = program.train(tmp_path, strategy, out="whole")
    stopped = make_trainer(optimizer=program.MOMENTUM, devices=None, strategy=strategy, out=tmp_path / "run")
    stopped.fit(jaxpar.data.map(program.Watched(103), jitter), steps=10, log_every=2)

    resumed = program.train(tmp_path, strategy)
    assert resumed["started_at"] == 10
    assert_close(resumed["weights"], whole["weights"], atol=0)


def test_two_processes_share_the_gpus(tmp_path, on_a_cpu):
    if not ON_GPU or jax.device_count() < 2:
        pytest.skip("needs two GPUs")
    jobs.run_apart(tmp_path, [jobs.arguments("whole_run", tmp_path)] * 2, [{"JAXPAR_DEVICES": "gpu:0,1"}] * 2)
    for rank in (0, 1):
        assert_close(jobs.result(tmp_path, rank), on_a_cpu)


def test_digits(tmp_path, capsys):
    assert run(capsys, "digits", "--out", tmp_path)["accuracy"] >= 0.97


def test_cifar_learns_in_its_own_precision(tmp_path, capsys):
    """The images are noise around one colour for each class, so that nothing has to be downloaded."""
    rng = np.random.default_rng(0)
    colours = rng.integers(40, 216, (10, 1, 1, 3))
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        labels = rng.integers(10, size=200)
        images = (colours[labels] + rng.integers(-40, 40, (200, 32, 32, 3))).astype(np.uint8)
        write_batch(tmp_path / f"{name}.bin", images, labels.tolist())

    small = [] if ON_GPU else ["--depth", 8, "--width", 8, "--precision", "float32"]
    flags = ["--epochs", 5, "--learning-rate", 0.01, "--augment", "light", *small]
    assert run(capsys, "cifar", "--data", tmp_path, *flags)["accuracy"] > 0.7
