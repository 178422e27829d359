"""Costs that must not grow with a run's length, or faster than its model and its metrics."""

import functools
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxpar
from benchmarks.timing import Figures
from jaxpar.report import page, read_runs

ROWS, WIDTH = 8, 8
DATA = {"x": np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float32)}


def first_fit(arrays: int, optimizer: optax.GradientTransformation) -> dict[str, float]:
    """From nothing to the end of the first step of a deep, narrow network, against a hand-written step."""
    rng = np.random.default_rng(0)
    layers = [
        {"kernel": rng.normal(0, 0.01, (WIDTH, WIDTH)).astype(np.float32), "bias": np.zeros(WIDTH, np.float32)}
        for _ in range(arrays // 2)
    ]

    def loss(layers: Any, batch: Any) -> jax.Array:
        x = batch["x"]
        for layer in layers:
            x = jax.numpy.tanh(x @ layer["kernel"] + layer["bias"])
        return (x**2).sum(-1)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(layers: Any, state: Any, batch: Any) -> Any:
        value, gradients = jax.value_and_grad(lambda layers: loss(layers, batch).mean())(layers)
        updates, state = optimizer.update(gradients, state, layers)
        return optax.apply_updates(layers, updates), state, value

    start = time.process_time()
    jax.block_until_ready(step(jax.device_put(layers), optimizer.init(layers), DATA))
    by_hand, start = time.process_time() - start, time.process_time()
    jaxpar.Trainer(layers, optimizer, loss, batch_size=ROWS, devices=1, quiet=True).fit(DATA, steps=1)
    ours = time.process_time() - start
    return {"CPU seconds": ours, "by hand": by_hand, "ratio": ours / by_hand, "target below": 2}


def _trainer(
    out: Path, metrics: Callable[[jax.Array], dict[str, Any]] = lambda _: {}, **options: Any
) -> jaxpar.Trainer:
    def loss(weights: jax.Array, batch: Any) -> Any:
        error = (batch["x"] @ weights["w"]) ** 2
        return error, metrics(error)

    model = {"w": np.ones(WIDTH, np.float32)}
    return jaxpar.Trainer(model, optax.sgd(1e-3), loss, batch_size=ROWS, devices=1, out=out, quiet=True, **options)


def per_class(folder: Path, epochs: int, classes: int = 1000) -> dict[str, float]:
    """One-step epochs. The last five are each saved, resumed from and reported."""

    def metrics(error: jax.Array) -> dict[str, Any]:
        return {"recall": jaxpar.metrics.Sum(error[:, None] / np.arange(1, classes + 1))}

    trainer = _trainer(folder, metrics, checkpoints=jaxpar.Checkpoints(every_epochs=100))
    saves, resumes, reports = [], [], []
    for epoch in range(max(epochs - 4, 1), epochs + 1):
        trainer.fit(DATA, epochs=epoch)
        resumes.append(_cpu_seconds(trainer.restore))
        trainer.set_scalar("lr_scale", 1.0)
        saves.append(_cpu_seconds(trainer.save))
        reports.append(_cpu_seconds(lambda: page(read_runs([folder]))))
    times = {"save": saves, "resume": resumes, "report": reports}
    manifest = folder / "checkpoints" / str(epochs) / "checkpoint.json"
    return {f"{name} CPU seconds": statistics.median(each) for name, each in times.items()} | {
        "checkpoint.json MB": manifest.stat().st_size / 1e6
    }


def long_log(folder: Path, lines: int) -> dict[str, float]:
    """A resume, which ends with a report, on a log that no report has read yet; then another."""
    trainer = _trainer(folder)
    trainer.fit(DATA, steps=1)
    with (folder / "metrics.jsonl").open("w") as file:
        for line in range(lines):
            values = {"loss": 1 / (1 + line), "examples": 8.0, "skipped": 0.0, "grad_norm": 1.5}
            print(json.dumps({"kind": "train", "step": 1, "epoch": 1, **values}), file=file)

    def resume() -> None:
        trainer.restore()
        trainer.fit(DATA, steps=trainer.step + 1)

    return {"first CPU seconds": _cpu_seconds(resume), "next CPU seconds": _cpu_seconds(resume), "peak MB": _peak_mb()}


def confusion(folder: Path, classes: int, finish: Any) -> dict[str, float]:
    """Two epochs of four steps with a validation, and checkpoints inside and after each."""

    def metrics(error: jax.Array) -> dict[str, Any]:
        labels = (1000 * error).astype(int) % classes
        return {"confusion": jaxpar.metrics.confusion_matrix(labels, labels, classes, finish=finish)}

    data = {"x": np.tile(DATA["x"], (4, 1))}
    _trainer(folder / "plain").fit(data, epochs=1, val=data)
    before = _peak_mb()
    saves = jaxpar.Checkpoints(every_steps=3)
    _trainer(folder / "run", metrics, checkpoints=saves).fit(
        data, epochs=2 if finish else 1, val=data if finish else None
    )
    return {"more MB at the peak": _peak_mb() - before, "page MB": (folder / "run/report.html").stat().st_size / 1e6}


def _cpu_seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def _peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def apart(measure: Callable[..., dict[str, float]], *arguments: Any) -> dict[str, float]:
    """In a new folder and a new process, whose peak memory is its own."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as process:
        return process.submit(measure, Path(folder), *arguments).result()


def run(rounds: int) -> list[Figures]:
    found = [Figures(f"1,000 values by class, epoch {epochs}", apart(per_class, epochs)) for epochs in (5, 500)]
    found += [Figures(f"a log of {lines:,} lines", apart(long_log, lines)) for lines in (100_000, 1_000_000)]
    found.append(Figures("a confusion matrix of 3,000 classes", apart(confusion, 3000, np.trace)))
    found.append(Figures("a confusion matrix of 1,000 classes, with no finish", apart(confusion, 1000, None)))
    for name, optimizer in {"SGD": optax.sgd(1e-3), "Adam": optax.adam(1e-3)}.items():
        first_fit(2, optimizer)  # Imports are no part of it.
        found += [
            Figures(f"first fit, {arrays:,} arrays, {name}", first_fit(arrays, optimizer)) for arrays in (200, 2000)
        ]
    return found
