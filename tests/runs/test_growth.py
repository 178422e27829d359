"""Costs that must not grow with a run's length. `benchmarks/growth.py` has the large sizes, and the times."""

import json
import tracemalloc

import jax
import numpy as np
import optax
import pytest

import jaxpar
from benchmarks import growth
from jaxpar.runs import _history
from tests.runs.test_reruns import ONES, line
from tests.toy import SKIPPING, make_trainer


def test_a_resume_at_epoch_100_asks_the_sampler_for_two_epochs(tmp_path):
    asked = []

    def sampler(seed, epoch):
        asked.append(epoch)
        return [np.arange(4)] * (1 + epoch % 2)

    line(out=tmp_path, checkpoints=jaxpar.Checkpoints(every_epochs=100)).fit(ONES, epochs=100, sampler=sampler)
    asked.clear()
    resumed = line(out=tmp_path)
    resumed.fit(ONES, epochs=101, sampler=sampler)
    assert (resumed.step, resumed.epoch) == (151, 101) and sorted(asked) == [0, 100]


def test_a_checkpoint_names_the_old_history_and_does_not_hold_it(tmp_path, monkeypatch):
    def loss(params, batch):
        return params["w"] * batch["x"], {"recall": jaxpar.metrics.Sum(batch["x"][:, None] / np.arange(1, 101))}

    def trainer():
        policy = jaxpar.Checkpoints(every_epochs=10)
        return make_trainer({"w": np.float32(0)}, loss=loss, batch_size=8, out=tmp_path, checkpoints=policy)

    monkeypatch.setattr(_history, "_RECENT_BYTES", 10_000)
    sizes = []
    for epochs in (10, 60):
        history = trainer().fit(ONES, epochs=epochs)
        sizes.append((tmp_path / f"checkpoints/{epochs}/checkpoint.json").stat().st_size)
    assert sizes[1] < 1.1 * sizes[0]
    assert [(record["epoch"], record["recall/3"]) for record in history] == [(n, 2) for n in range(1, 61)]


@pytest.mark.slow
def test_a_resume_and_a_report_never_hold_the_whole_log(tmp_path):
    def peak(lines):
        tracemalloc.start()
        try:
            growth.long_log(tmp_path / str(lines), lines)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(40_000) < 12e6  # Its records would take 25 MB.


@pytest.mark.slow
def test_a_large_confusion_matrix_takes_a_few_copies_and_a_small_page(tmp_path):
    tracemalloc.start()
    try:
        growth.confusion(tmp_path / "finished", 1500, np.trace)
        copies = tracemalloc.get_traced_memory()[1] / (4 * 1500**2)
    finally:
        tracemalloc.stop()
    assert copies < 20
    assert growth.confusion(tmp_path / "raw", 350, None)["page MB"] < 2


def test_a_large_matrix_goes_on_from_a_checkpoint_inside_an_epoch(tmp_path):
    def loss(params, batch):
        matrix = jaxpar.metrics.confusion_matrix(batch["x"], batch["x"], 70, finish=np.max)
        return params["w"] * batch["x"], {"most": matrix}

    for steps in (1, 2):
        trainer = make_trainer({"w": np.float32(0)}, loss=loss, batch_size=200, out=tmp_path)
        history = trainer.fit({"x": np.full(400, 69)}, steps=steps)
    assert list(tmp_path.glob("checkpoints/1/progress-*/*.npy")) and history[-1]["most"] == 400


def test_the_norm_and_the_check_for_nan_cover_each_of_many_small_arrays(tmp_path):
    model = [np.full(3, n, np.float32) for n in range(70)]

    def loss(model, batch):
        return batch["x"] * sum(0.5 * (each**2).sum() for each in model) + jax.numpy.sqrt(model[69][0] * batch["x"])

    make_trainer(model, optax.sgd(0.0), loss, batch_size=1, out=tmp_path, tolerance=SKIPPING).fit(
        {"x": np.float32([1, 0])}, epochs=1, shuffle=False, log_every=1
    )
    first, second, _ = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    gradients = np.array(model)
    gradients[69, 0] += 0.5 / np.sqrt(69)
    assert first["grad_norm"] == pytest.approx(np.linalg.norm(gradients)) and second["skipped"] == 1
