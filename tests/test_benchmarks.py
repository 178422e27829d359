"""The benchmarks compare like with like, and their profile names the right operations."""

import dataclasses

import pytest
from flax import nnx

from benchmarks import mlp, profile, training
from benchmarks.peers import by_hand
from benchmarks.workload import noisy_classes


def small_mlp(**changes):
    return dataclasses.replace(mlp.workload(), **{"data": noisy_classes(6 * 128, (784,))} | changes)


@pytest.mark.external
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 2e-2)])
def test_jaxpar_the_hand_written_loop_and_pytorch_reach_one_loss(precision, tolerance):
    from benchmarks.peers import training_torch

    work = small_mlp(precision=precision)
    ours = training.trainer_for(work, 2).fit(work.data, epochs=1, shuffle=False)[-1]["loss"]

    assert by_hand.epochs(work, 2)(False) == pytest.approx(ours, rel=tolerance)
    assert training_torch.epochs(training_torch.Job.of(work), "cpu")(False) == pytest.approx(ours, rel=tolerance)


@pytest.mark.external
def test_the_ddp_peer_reaches_the_loss_of_one_process():
    from benchmarks.peers import training_ddp, training_torch

    job = training_torch.Job.of(small_mlp())
    one, two = training_torch.epochs(job, "cpu"), training_ddp.epochs(job, 2, on_gpu=False)

    assert [two(False), two(True)] == pytest.approx([one(False), one(True)], rel=1e-4)


def test_the_profile_finds_an_mlps_products_and_optimizer_and_no_convolution():
    work = small_mlp()
    found = profile.shares(training.trainer_for(work, 1), work.data, 3)

    assert found["matrix products"] > 0 and found["optimizer"] > 0 and "convolutions" not in found


def test_the_profile_counts_a_kernel_gradient_as_a_product():
    model = nnx.Sequential(nnx.Conv(32, 32, (3, 3), rngs=nnx.Rngs(0)), lambda x: x[:, 0, 0])
    work = small_mlp(model=model, data=noisy_classes(32, (16, 16, 32)), batch_size=32)
    found = profile.shares(training.trainer_for(work, 1), work.data, 1)

    assert found["matrix products"] > 0 and found["convolutions"] > 0
