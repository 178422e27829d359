"""The loop around the steps: compilations, validation, callbacks and what is reported."""

import contextlib
import gc
import json
import os
import pty
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import pytest

import jaxpar
from jaxpar.steps._dispatch import is_short
from tests.toy import as_list, assert_close, logits_of, make_data, make_trainer, weights

DATA = make_data()


class Recorder(jaxpar.Callback):
    def __init__(self):
        self.events = []

    def on_step(self, trainer, logs):
        self.events.append(("step", trainer.step, dict(logs)))

    def on_eval(self, trainer, logs):
        self.events.append(("eval", trainer.step, logs))

    def on_epoch(self, trainer, logs):
        self.events.append(("epoch", trainer.step, logs))


class Halving(jaxpar.Callback):
    def on_epoch(self, trainer, logs):
        trainer.set_scalar("lr_scale", trainer.scalars["lr_scale"] / 2)


@pytest.mark.parametrize(("strategy", "precision"), [("sharded", "float16"), ("pmap", "float64"), ("fsdp", "float32")])
@pytest.mark.parametrize(
    ("data", "tuning", "train_step"),
    [(DATA, "on", "train_steps"), (as_list(DATA), "off", "train_step")],
    ids=["on", "off"],
)
def test_each_step_is_compiled_once(strategy, precision, data, tuning, train_step, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("JAXPAR_TUNING", tuning)
    optimizer = jaxpar.optim.optimizer("adam", 0.01)
    options = {"devices": 4, "callbacks": [Halving()], "ema": jaxpar.Ema(), "out": tmp_path}
    trainer = make_trainer(optimizer=optimizer, strategy=strategy, precision=precision, **options)
    with jax.log_compiles():
        trainer.fit(data, epochs=2, val=make_data(21))
        trainer.restore(7)
        trainer.fit(data, epochs=3, val=make_data(5))
        trainer.evaluate(DATA)
        for length in (103, 3):
            trainer.predict(make_data(length), logits_of)
    compiled = re.findall(r"Finished XLA compilation of jit\((\w+)\)", caplog.text)
    assert sorted(name for name in compiled if "_step" in name) == ["eval_step", "predict_step", train_step]


@pytest.mark.slow
def test_steps_taken_many_to_a_dispatch_are_logged_saved_and_validated_as_if_taken_singly(tmp_path, monkeypatch):
    def run(name, data, **options):
        policy = jaxpar.Checkpoints(every_steps=19, keep_latest=9)
        trainer = make_trainer(batch_size=2, devices=3, out=tmp_path / name, checkpoints=policy, **options)
        trainer.fit(data, steps=60, val=DATA, val_every_steps=23, log_every=5)
        lines = [json.loads(line) for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()]
        saved = sorted(int(path.name) for path in (tmp_path / name / "checkpoints").iterdir())
        return weights(trainer.model), [{**line, "kind": None, "examples_per_second": None} for line in lines], saved

    many = run("many", DATA, precision="float64")
    assert_close(many, run("watched", DATA, precision="float64", callbacks=[Recorder()]), atol=0)
    monkeypatch.setenv("JAXPAR_TUNING", "off")
    assert_close(many, run("singly", DATA, precision="float64"), atol=1e-9)
    assert {19, 38, 52, 57, 60} <= set(many[2]) and len(many[1]) == 12 + 4
    # The first dispatch's 16 steps end together, so no rate can be told from them.
    early = [json.loads(line) for line in (tmp_path / "many/metrics.jsonl").read_text().splitlines()[:4]]
    assert [line["examples_per_second"] is None for line in early] == [True, True, True, False]


@pytest.mark.parametrize(
    ("fn", "short"),
    [
        (lambda x: x @ x, True),
        (lambda x: jax.lax.fori_loop(0, 1000, lambda _, y: y @ x, x), False),
        (lambda x: jax.lax.while_loop(lambda y: y.sum() < 1, jnp.exp, x), False),
        (lambda x: jnp.convolve(x[0], x[1]), False),
    ],
)
def test_which_steps_count_as_short(fn, short):
    assert is_short(jax.make_jaxpr(fn)(np.ones((100, 100), np.float32)).jaxpr) == short


def test_the_train_step_has_what_a_jitted_function_has():
    trainer = make_trainer()
    step, arguments = trainer.train_step, (trainer.state, next(trainer.batches(DATA)))
    for state, _ in (step.eval_shape(*arguments), jax.eval_shape(step.__wrapped__, *arguments)):
        assert state.params["head/kernel"].shape == (8, 3)


def test_the_state_is_donated():
    trainer = make_trainer()
    before = trainer.state
    trainer.fit(DATA, steps=1)
    assert before.params["head/kernel"].is_deleted()


def test_epochs_and_steps_are_totals():
    trainer = make_trainer()
    seen = []
    for length in ({"steps": 3}, {"epochs": 1}, {"epochs": 1}, {"epochs": 5, "steps": 9}, {"epochs": 2, "steps": 99}):
        history = trainer.fit(DATA, **length)
        seen.append(trainer.step)
    assert seen == [3, 7, 7, 9, 14]
    assert [(record["epoch"], record["examples"]) for record in history] == [(1, 103), (2, 103)]


def test_hooks_come_in_order_and_the_epoch_is_the_mean_of_its_steps():
    recorder = Recorder()
    history = make_trainer(callbacks=[recorder]).fit(make_data(40), steps=5, val=DATA, val_every_steps=2)
    order = "step1 step2 eval2 step3 eval3 epoch3 step4 eval4 step5 eval5"
    assert " ".join(f"{kind}{step}" for kind, step, _ in recorder.events) == order

    losses = [logs["loss"] for kind, _, logs in recorder.events if kind == "step"]
    assert history[1]["loss"] == pytest.approx(np.average(losses[:3], weights=[16, 16, 8]))


def test_the_forms_of_val():
    trainer = make_trainer()
    named = trainer.fit(DATA, epochs=1, val={"a": make_data(5), "b": as_list(make_data(7))})[-1]
    assert (named["val/a/examples"], named["val/b/examples"]) == (5, 7)
    history = trainer.fit(DATA, epochs=5, val=lambda trainer: {"mAP": trainer.step}, val_every_epochs=2)
    assert [record.get("val/mAP") for record in history[1:]] == [14, None, 28, 35]


def test_scalars_reach_the_step():
    def scaled(params, batch, ctx):
        return params["w"] * ctx.scalars["strength"] * batch["x"]

    trainer = make_trainer({"w": 0.0}, optax.sgd(1.0), scaled, scalars={"strength": 4}, callbacks=[Halving()])
    trainer.fit({"x": np.ones(1)}, epochs=2)
    trainer.set_scalar("strength", 40)
    trainer.fit({"x": np.ones(1)}, epochs=3)
    assert trainer.model["w"] == -(4 + 2 + 10)

    frozen = make_trainer()
    frozen.set_scalar("batch_norm_momentum", 1.0)
    frozen.fit(DATA, steps=2)
    assert not weights(frozen.model)["norm/mean"].any()


def test_early_stopping_remembers_its_patience_across_reruns(tmp_path):
    scores = [0.5, 0.7, np.nan, 0.6, 0.7, 0.9, 0.9]

    def run(epochs):
        trainer = make_trainer(out=tmp_path, callbacks=[jaxpar.EarlyStopping("accuracy", patience=3)])
        trainer.fit(make_data(5), epochs=epochs, val=lambda trainer: {"accuracy": scores[trainer.epoch - 1]})
        return trainer.step

    assert [run(4), run(7), run(7)] == [4, 5, 5]


def test_the_run_folder_and_the_plain_lines(tmp_path, capsys):
    optimizer = jaxpar.optim.optimizer("sgd", 0.25)
    trainer = make_trainer(optimizer=optimizer, out=tmp_path, quiet=False, metadata={"classes": ["é"]})
    history = trainer.fit(DATA, epochs=2, val=lambda _: {"score": np.nan}, log_every=5)

    lines = [json.loads(line, parse_constant=pytest.fail) for line in (tmp_path / "metrics.jsonl").open()]
    assert [(line["kind"], line["step"]) for line in lines] == [
        ("train", 5),
        ("epoch", 7),
        ("train", 10),
        ("epoch", 14),
    ]
    assert_close(lines[1]["loss"], history[0]["loss"], atol=0)
    config = jaxpar.read_config(tmp_path)
    assert (config["format_version"], config["metadata"]) == (3, {"classes": ["é"]})
    assert (config["settings"]["batch_size"], config["versions"]["jax"]) == (16, jax.__version__)

    out, err = capsys.readouterr()
    status = r"step 10/14  loss [\d.]+  lr 0.25  [\d,.]+ examples/s  \d:\d\d:\d\d left"
    assert not out and "\x1b" not in err
    assert re.search(status, err) and re.search(status, (tmp_path / "logs" / "rank-0.log").read_text())


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_without_out_nothing_is_written(tmp_path):
    script = """
import sys, time, jaxpar
assert "jax" not in sys.modules
from tests.toy import *
slow = jaxpar.data.map(make_data(), lambda example, rng: time.sleep(0.005) or example)
make_trainer(optimizer=jaxpar.optim.optimizer("sgd", 0.25), quiet=False).fit(slow, epochs=3)
"""
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen([sys.executable, "-c", script], stderr=theirs, cwd=tmp_path, env=environment)
    os.close(theirs)
    screen = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while text := terminal.read(4096):
            screen += text
    assert process.wait() == 0
    assert re.search(r"━.*loss [\d.]+  lr 0.25 .*examples/s .* left", screen.decode())
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_memory_is_flat_over_10_000_steps():
    readings = []

    class Watch(jaxpar.Callback):
        def on_step(self, trainer, logs):
            if trainer.step in (1000, 11_000):
                gc.collect()
                readings.append((psutil.Process().memory_info().rss, len(jax.live_arrays())))

    data = {**make_data(8000), "ballast": np.ones((8000, 1000), np.float32)}  # 64 kB a step, 640 MB if it were kept.
    make_trainer(callbacks=[Watch()]).fit(data, steps=11_000)
    growth, arrays = np.diff(readings, axis=0)[0]
    print(f"resident memory grew by {growth / 1e6:.2f} MB")
    assert growth < 4e6 and arrays <= 0
