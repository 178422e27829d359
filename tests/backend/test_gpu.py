"""Further tests for JAXPAR_TEST_DEVICES=gpu. `python -m jaxpar selftest` has the rest."""

import jax
import numpy as np
import pytest

from tests.cluster import jobs
from tests.conftest import ON_GPU
from tests.experiments.cifar.files import write_batch
from tests.experiments.shared.commands import run
from tests.toy import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not ON_GPU, reason="needs JAXPAR_TEST_DEVICES=gpu")]


def test_two_processes_share_the_gpus(tmp_path, tmp_path_factory):
    if jax.device_count() < 2:
        pytest.skip("needs two GPUs")
    [on_a_cpu] = jobs.run("whole_run", tmp_path_factory.mktemp("cpu"), processes=1)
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

    flags = ["--epochs", 5, "--learning-rate", 0.01, "--augment", "light"]
    assert run(capsys, "cifar", "--data", tmp_path, *flags)["accuracy"] > 0.7
