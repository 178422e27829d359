"""Whole runs of the experiments' models, in processes that have just the devices that they use."""

import json
import os
import re
import sys

import jax
import optax
import pytest

import jaxpar
from jaxpar.runs import Snapshot
from tests import toy
from tests.cluster import jobs
from tests.data.files import write_jsonl
from tests.exact import program
from tests.experiments.cifar.files import write_folders
from tests.experiments.partseg.datasets import write_dataset

# Processes, the devices of each, and a strategy.
ALONE = (1, 1, "sharded")
SEVERAL = [(1, 3, "sharded"), (1, 8, "fsdp"), (2, 1, "fsdp"), (1, 4, "sharded"), (1, 2, "pmap")]

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_folders(folder / "cifar", {"blue": (0, 0, 128), "red": (255, 0, 0), "grey": (99, 99, 99)}, 19)
    write_dataset(folder / "partseg", splits=(22, 2, 3), points=20)
    (folder / "lm").mkdir()
    write_jsonl(folder / "lm/a.jsonl", [{"text": f"{n} squared is {n * n}. " * (1 + n % 3)} for n in range(60)])
    return folder


def launched(data, folder, topology, runs):
    """The job's exit status and output. It has XLA's usual compiler."""
    processes, devices, strategy = topology
    options = json.dumps({"data": str(data), "runs": [run | {"strategy": strategy} for run in runs]})
    start = jobs.launcher(processes, devices) if processes > 1 else [sys.executable]
    environment = {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": str(devices)}
    with jobs.Job([*start, "-m", "tests.exact.program", options], folder / "output.txt", environment) as job:
        return job.process.wait(), job.output


def results_of(run):
    return Snapshot(run, "latest").digest, run.with_suffix(".json").read_text()


def trained(data, folder, topology, names=tuple(program.SETTINGS), steps=100, lanes=(8, None)):
    """For each of `lanes`, the results by name."""
    runs = [
        {"name": name, "out": str(folder / f"{name}-{count}"), "steps": steps, "lanes": count}
        for count in lanes
        for name in names
    ]
    status, output = launched(data, folder, topology, runs)
    assert status == 0, output
    return [{name: results_of(folder / f"{name}-{count}") for name in names} for count in lanes]


@pytest.mark.slow
@pytest.mark.promise
def test_a_short_run_has_one_digest_on_one_device_and_on_two_processes(data, tmp_path_factory):
    (exact, usual), (other_exact, other_usual) = (
        trained(data, tmp_path_factory.mktemp("runs"), topology, ["lm"], 10) for topology in (ALONE, (2, 2, "fsdp"))
    )
    assert exact == other_exact and usual["lm"][0] != other_usual["lm"][0]


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    return trained(data, tmp_path_factory.mktemp("alone"), ALONE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("topology", SEVERAL, ids=lambda topology: "-".join(map(str, topology)))
def test_a_hundred_steps_have_one_digest_and_only_with_exact(topology, alone, data, tmp_path):
    exact, *usual = trained(data, tmp_path, topology, lanes=(8, None) if topology == SEVERAL[0] else (8,))

    assert exact == alone[0]
    assert [name for results in usual for name in results if results[name][0] == alone[1][name][0]] == []


@pytest.mark.exhaustive
def test_a_run_that_is_killed_five_times_ends_as_one_that_never_stopped(data, tmp_path):
    run = {"name": "digits", "steps": 100, "lanes": 8}
    status, output = launched(data, tmp_path, ALONE, [run | {"out": str(tmp_path / "whole")}])
    assert status == 0, output

    run |= {"out": str(tmp_path / "killed"), "save_every": 6}
    starts = []
    for topology, kill_at in zip((*SEVERAL, ALONE), (17, 33, 50, 65, 83, None), strict=True):
        status, output = launched(data, tmp_path, topology, [run | {"kill_at": kill_at}])
        assert bool(status) == bool(kill_at), output
        starts += map(int, re.findall(r"Resuming .* from step (\d+)", output)[:1])

    assert len(set(starts)) == 5
    assert results_of(tmp_path / "killed") == results_of(tmp_path / "whole")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", program.SETTINGS)
def test_in_float64_it_is_the_usual_training(name, data, monkeypatch):
    """Plain SGD, since Adam would hide a wrong factor."""
    # Both compute in float32 at any precision, and so round as the compiler likes.
    monkeypatch.setitem(program.SETTINGS["cifar"], "mix_alpha", 0.0)
    monkeypatch.setattr("experiments.cifar.experiment.normalise", lambda images: images.astype(float) / 64 - 2)
    if name == "partseg" and os.environ["XLA_FLAGS"]:
        pytest.skip("the quick compiler gets the gradient of its maximum wrong; set XLA_FLAGS=")
    experiment, model, examples = program.job(name, data)

    def results(devices, exact):
        options = {"batch_size": experiment.settings.batch_size, "precision": "float64", "exact": exact}
        trainer = toy.make_trainer(model, optax.sgd(1e-3), experiment.loss, devices=devices, **options)
        return trainer.fit(examples, steps=3), jax.device_get(trainer.state)

    with jax.enable_x64(True):
        toy.assert_close(results(3, jaxpar.Exact(8)), results(1, None), atol=1e-9)
