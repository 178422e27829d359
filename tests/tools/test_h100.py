"""Train steps as XLA's real GPU compiler makes them, for H100s that aren't here."""

import dataclasses
import json
import math
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from benchmarks import compiled as benchmark
from benchmarks import large_models
from jaxpar.auto import _search
from jaxpar.backend._hardware import CHIPS, Gpu, Hardware, absent_devices
from jaxpar.tools.plan import _plan
from tests.experiments.cifar.files import write_folders
from tests.experiments.shared.commands import python, run
from tests.experiments.text.files import distilbert, reviews, write_tsv
from tests.parallel import models

pytestmark = pytest.mark.compiler

COLOURS = {"blue": (0, 0, 128), "red": (255, 0, 0)}
# How to write each one's data, its flags, and how many batch norms it has.
EXPERIMENTS = {
    "cifar": (lambda root: write_folders(root, COLOURS, 64), ["--arch", "resnet", "--depth", 20], 21),
    "imagenet": (lambda root: write_folders(root, COLOURS, 64), ["--arch", "resnet50"], 53),
    "text": (lambda root: write_tsv(root / "train.tsv", reviews(256)), ["--weights", "model"], 0),
}


def elements(traffic, kind):
    return sum(each.times * math.prod(shape) for each in traffic if each.kind == kind for _, shape in each.arrays)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_reduces_each_gradient_once_and_donates_its_state(name, tmp_path, capsys, monkeypatch):
    write, flags, batch_norms = EXPERIMENTS[name]
    monkeypatch.chdir(tmp_path)
    distilbert(tmp_path / "model", dropout=0.1)
    write(tmp_path / "data")
    steps, memory_of = [], _plan.memory_of
    monkeypatch.setattr(_search, "memory_of", lambda step: steps.append(step) or memory_of(step))

    flags = [*flags, "--data", "data", "--batch-size", 64, "--precision", "bfloat16", "--hardware", "h100:8"]
    found = run(capsys, name, "plan", *flags)

    (step,) = steps
    text, state = step.as_text(), step.args_info[0][0]
    mixes_images = name == "cifar"  # Its mixup takes each image's partner from another device.
    assert found["fits"] and set(found["collectives"]) == {"all-reduce", *["all-gather"] * mixes_images}
    # One for each batch norm and each direction, and a few for the row count, the metrics and all gradients.
    assert batch_norms <= found["collectives"]["all-reduce"] <= 2 * batch_norms + 8
    weights = sum(math.prod(weight.shape) for weight in state.params.values())
    traffic = _plan.collectives_in(text, 8)
    assert 0.85 < elements(traffic, "all-reduce") / weights < 1.05  # Positions that no text reaches aren't summed.
    assert elements(traffic, "all-gather") < 1.01 * 64 * 32 * 32 * 3
    reused = re.findall(r"\{\d+\}: \(\d+, \{\}, \w+-alias\)", text.partition("\n")[0])
    assert len(reused) == len(jax.tree.leaves(state))


LARGE = """
import json, resource, time
from benchmarks import compiled, large_models
start = time.process_time()
found = compiled.planned(large_models.LARGE, "%s")
gathered = [shape for each in found.traffic if each.kind == "all-gather" for _, shape in each.arrays]
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(json.dumps([found.memory_per_device, found.fits, found.collectives, gathered, peak, time.process_time() - start]))
"""


@pytest.mark.parametrize(("hardware", "most"), [("h100:8", 21e9), ("h100:1024", 5e9)])
def test_six_billion_weights_fit_and_no_activation_is_gathered(hardware, most):
    done = python("-c", LARGE % hardware)
    assert done.returncode == 0, done.stderr
    memory, fits, collectives, gathered, peak, seconds = json.loads(done.stdout)

    assert fits and memory <= most and peak < 4e9 and seconds < 60
    assert set(collectives) == {"all-gather", "reduce-scatter", "all-reduce"}
    # A kernel or a bias of one block, alone or joined for one transfer.
    assert {math.prod(shape) // 24576 for shape in gathered} <= {1, 4096, 4097, 8192, 8193}


def mlp(**options):
    def build():
        return models.listed(512, 2)

    options = {"batch_size": 256, "hardware": "h100:8", "precision": "bfloat16"} | options
    return jaxpar.plan(build, optax.adam(1e-3), models.loss, models.rows(1, 512), **options)


KERNELS = 2 * 2 * 512 * 2048


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("strategy", ["sharded", "pmap"])
def test_gradients_cross_devices_once_and_in_the_compute_type(strategy, accumulate):
    traffic = mlp(strategy=strategy, accumulate=accumulate).traffic

    assert 1 <= elements(traffic, "all-reduce") / KERNELS < 1.01
    assert 1 <= sum(each.size * each.times for each in traffic) / (2 * KERNELS) < 1.02


def test_groups_gather_on_their_host_and_only_their_slices_cross_hosts():
    found = mlp(strategy="fsdp", fsdp_group=8, hardware="h100:32")
    large = [each for each in found.traffic if each.size > 1e5]

    assert {(each.kind, each.group) for each in large} == {("all-gather", 8), ("reduce-scatter", 8), ("all-reduce", 4)}
    assert {dtype for each in large for dtype, _ in each.arrays} == {"bf16"}
    assert elements(large, "all-reduce") == pytest.approx(KERNELS / 8, rel=0.02)
    assert found.memory["weights"] == pytest.approx(4 * KERNELS / 8, rel=0.02)


def test_a_frozen_base_is_gathered_again_for_the_backward_pass():
    def build():
        return nnx.Sequential(nnx.Linear(1024, 1024, rngs=nnx.Rngs(0)), models.scanned(1024, 32))

    options = {"batch_size": 8, "hardware": "h100:8", "strategy": "fsdp", "trainable": "layers/0"}
    found = jaxpar.plan(build, optax.adam(1e-3), models.loss, models.rows(1, 1024), **options)

    assert found.memory_per_device < 0.4 * 8 * found.memory["frozen weights"]


def test_on_1024_gpus_the_gradients_of_a_list_do_not_wait_for_each_other():
    job = dataclasses.replace(
        large_models.LARGE, build=lambda: models.listed(4096, 4), data={"input": np.ones((1, 8, 4096), "f")}
    )
    scattered = [each.size for each in benchmark.planned(job, "h100:1024").traffic if each.kind == "reduce-scatter"]

    assert len(scattered) >= 4 and max(scattered) <= 2 * 2 * 4096 * 16384


def test_a_plan_makes_no_weight_reads_one_example_and_says_what_does_not_fit():
    reads = []

    class Source:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            reads.append(index)
            return {"x": np.zeros(2**17), "y": np.zeros(2**17)}

    def build():
        return nnx.Linear(2**17, 2**17, use_bias=False, rngs=nnx.Rngs(0))

    found = jaxpar.plan(
        build, optax.sgd(1), models.loss, Source(), batch_size=8, hardware="a100-40gb:2", strategy="sharded"
    )

    assert reads == [0] and not found.fits and found.memory["weights"] == 2**36
    assert re.search(r"weights +68.72 GB", str(found)) and re.search("It doesn't fit.*: weights 68.72 GB", str(found))


def test_a_plan_counts_the_short_batch_of_a_loss_that_crosses_rows(monkeypatch):
    sizes, memory_of = [], _plan.memory_of
    for module in (_plan, _search):
        monkeypatch.setattr(module, "memory_of", lambda step: sizes.append(memory_of(step)) or sizes[-1])

    def loss(params, x):
        h = jax.nn.tanh(x @ params["w"])
        return ((h - h.mean(0)) ** 2).mean()

    params, x = {"w": np.ones((8, 512), np.float32)}, np.ones((31, 1024, 8), np.float32)
    found = jaxpar.plan(params, optax.sgd(0.1), loss, x, batch_size=16, hardware="h100:4")
    assert len(sizes) == 2 and max(sizes) <= found.memory_per_device < 1.001 * max(sizes) < 2 * min(sizes)


def test_every_gpu_can_be_described():
    for name, chip in CHIPS.items():
        if isinstance(chip, Gpu):
            assert [device.device_kind for device in absent_devices(Hardware(name, 2))] == [chip.kind] * 2


def test_the_step_is_as_small_as_an_experts():
    figures = benchmark.compared(large_models.COMPARED["GPT-2"], "h100:8")

    assert figures["memory ratio"] <= 1.1 and figures["bytes sent ratio"] <= 1.02


@pytest.mark.parametrize("strategy", ["sharded", "fsdp"])
def test_an_exact_step_moves_the_usual_bytes_and_lets_no_collective_add_floats(strategy):
    exact, usual = (mlp(strategy=strategy, exact=exact).traffic for exact in (jaxpar.Exact(8), None))

    for_the_norm = 4 * KERNELS * 7 / 8 if strategy == "fsdp" else 0  # Split gradients are gathered for it, in float32.
    assert sum(each.sent for each in exact) <= 1.1 * sum(each.sent for each in usual) + for_the_norm
    summed = {dtype for each in exact if "reduce" in each.kind for dtype, _ in each.arrays}
    assert not summed & {"f32", "bf16"}
