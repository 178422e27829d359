"""Saves and rollbacks that the user asks for, and saves that validation must not delay."""

import json
import os
import shutil
import signal
import time
from types import SimpleNamespace

import numpy as np
import optax
import pytest

import jaxpar
from jaxpar.storage._location import OnDisk
from tests.runs.test_checkpoints import contents, steps_in
from tests.runs.test_reruns import ONES, line
from tests.toy import Net, assert_close, make_data, make_trainer

pytestmark = pytest.mark.promise


def lines_of(run, *kinds):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [each for each in lines if each["kind"] in kinds]


def test_a_loop_of_ones_own_saves_logs_and_resumes(tmp_path):
    def loop(until):
        trainer = line(optax.sgd(0.1, momentum=0.5), out=tmp_path)
        while trainer.step < until:
            for batch in trainer.batches(ONES, epoch=trainer.step // 2):
                trainer.state, _ = trainer.train_step(trainer.state, batch)
                trainer.log({"mine": 10 * trainer.step})
            trainer.save()
        return trainer

    loop(2)
    assert loop(4).model["w"] == pytest.approx(-0.1 * (1 + 1.5 + 1.75 + 1.875))
    assert steps_in(tmp_path) == [2, 4]
    assert [(each["step"], each["mine"]) for each in lines_of(tmp_path, "log")] == [(n, 10 * n) for n in (1, 2, 3, 4)]


def test_a_save_makes_no_library_warn(tmp_path, caplog):
    line(out=tmp_path).fit(ONES, steps=1)
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == []


def test_a_callback_saves_between_the_intervals(tmp_path):
    class Saving(jaxpar.Callback):
        def on_step(self, trainer, logs):
            if trainer.step == 1:
                trainer.save()
                self.seen = jaxpar.load_weights({"w": 0.0}, tmp_path, 1)["w"]

    line(out=tmp_path, callbacks=[saving := Saving()]).fit(ONES, epochs=1)
    assert saving.seen == pytest.approx(-0.1)
    assert steps_in(tmp_path) == [1, 2]


def test_saving_and_logging_say_what_they_need():
    trainer = line()
    with pytest.raises(jaxpar.InputError, match="Make it with out="):
        trainer.save()
    for values, message in (([1], "takes a dict"), ({"step": 1}, "can't be named"), ({"a": [1, 2]}, "single numbers")):
        with pytest.raises(jaxpar.InputError, match=message):
            trainer.log(values)


@pytest.mark.parametrize("hook", ["on_step", "on_eval", "on_epoch"])
def test_a_rollback_goes_on_from_the_best_and_keeps_the_final_weights(tmp_path, hook):
    def back(trainer, logs):
        if trainer.step == 8 and trainer.scalars["lr_scale"] == 1:
            trainer.restore("best")
            trainer.set_scalar("lr_scale", 0.5)

    callback = type("Back", (), {hook: staticmethod(back)})()
    trainer = line(out=tmp_path, callbacks=[callback], checkpoints=jaxpar.Checkpoints(keep_latest=1))
    history = trainer.fit(ONES, epochs=5, val=lambda trainer: {"loss": abs(trainer.step - 4)}, log_every=1)
    assert [record["step"] for record in history] == [2, 4, 6, 8, 10]
    assert [each["step"] for each in lines_of(tmp_path, "train")] == list(range(1, 11))
    assert trainer.model["w"] == line(out=tmp_path).model["w"] == pytest.approx(-0.4 - 6 * 0.05)
    assert steps_in(tmp_path) == [4, 10]


def test_a_rollback_that_changes_nothing_is_ended(tmp_path):
    class Stuck(jaxpar.Callback):
        def on_step(self, trainer, logs):
            if trainer.step == 3:
                trainer.restore("latest")

    with pytest.raises(jaxpar.InputError, match="keeps going back from step 3 to step 2"):
        line(out=tmp_path, callbacks=[Stuck()]).fit(ONES, epochs=2)


def test_each_line_and_the_end_reach_their_hooks(tmp_path):
    class Watching(jaxpar.Callback):
        lines, ends = [], []

        def on_epoch(self, trainer, logs):
            trainer.log({"mine": 1.5})

        def on_log(self, trainer, logs):
            self.lines.append((logs["kind"], logs["step"]))

        def on_end(self, trainer, logs):
            self.ends.append((dict(logs), steps_in(tmp_path)))

    line(out=tmp_path, callbacks=[Watching()]).fit(ONES, epochs=2, log_every=1)
    assert Watching.lines == [(x["kind"], x["step"]) for x in lines_of(tmp_path, "train", "epoch", "log")]
    assert len(Watching.lines) == 8
    assert Watching.ends == [({"step": 4, "epoch": 2, "interrupted": 0.0}, [2, 4])]


class Validation:
    def __init__(self, hook):
        self.hook = hook

    def __len__(self):
        return 400

    def __getitem__(self, index):
        self.hook(index)
        return {"x": np.float32(1)}


def assert_resumes_with_the_validation(run):
    resumed = line(out=run)
    assert resumed.step == 2
    history = resumed.fit(ONES, epochs=2, val=Validation(lambda index: None))
    assert_close(history, line().fit(ONES, epochs=2, val=Validation(lambda index: None)), atol=0)
    assert [each["step"] for each in lines_of(run, "epoch")] == [2, 4]


def test_an_unreadable_validation_file_does_not_cost_the_epoch(tmp_path):
    def unreadable(index):
        if index == 9:
            raise OSError("truncated")

    with pytest.raises(jaxpar.InputError, match="truncated"):
        line(out=tmp_path).fit(ONES, epochs=2, val=Validation(unreadable))
    assert_resumes_with_the_validation(tmp_path)


def test_sigterm_ends_a_long_validation_and_the_rerun_makes_up_for_it(tmp_path):
    signalled = []

    def slow(index):
        if index == 9:
            signalled.append(time.monotonic())
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.1 * bool(signalled))

    with pytest.raises(SystemExit, match="143"):
        line(out=tmp_path).fit(ONES, epochs=2, val=Validation(slow))
    assert time.monotonic() - signalled[0] < 10  # The whole pass would take 39 s.
    assert_resumes_with_the_validation(tmp_path)


def test_the_rerun_writes_a_report_that_a_kill_prevented(tmp_path):
    line(out=tmp_path).fit(ONES, epochs=1)
    page = (tmp_path / "report.html").read_text()
    (tmp_path / "report.html").unlink()
    line(out=tmp_path).fit(ONES, epochs=1)
    assert (tmp_path / "report.html").read_text() == page


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
def test_frozen_weights_are_stored_once_and_again_if_they_change(tmp_path):
    def trainer(**options):
        policy = jaxpar.Checkpoints(keep_latest=1)
        return make_trainer(Net(width=8192), out=tmp_path, trainable="head/bias", checkpoints=policy, **options)

    frozen, data = tmp_path / "checkpoints" / "frozen", make_data(16)
    trainer().fit(data, epochs=2)
    (first,) = frozen.iterdir()
    resumed = trainer(devices=2, strategy="fsdp")
    resumed.fit(data, epochs=3)
    assert list(frozen.iterdir()) == [first]
    assert size_of(first) > 8192 * 9 * 3 and size_of(tmp_path / "checkpoints" / "3") < 8192 * 2 * 4 + 20_000
    assert_close(jaxpar.load_weights(Net(width=8192), tmp_path), resumed.model, atol=0)

    def halve(model):
        model.hidden.kernel[...] /= 2
        model.head.kernel[...] /= 2

    changing = trainer(after_step=halve)
    changing.fit(data, epochs=5)
    assert len(list(frozen.iterdir())) == 1 and not first.exists()
    assert_close(jaxpar.load_weights(Net(width=8192), tmp_path), changing.model, atol=0)


def test_a_save_reads_nothing_back_but_small_files(tmp_path, monkeypatch):
    opened, open_file = [], OnDisk.open
    monkeypatch.setattr(OnDisk, "open", lambda file: opened.append(str(file)) or open_file(file))
    line(out=tmp_path).fit(ONES, epochs=3)
    assert opened and not [name for name in opened if "/arrays-" in name]


@pytest.mark.parametrize("saves_again", [False, True])
def test_a_run_changes_nothing_behind_a_link(tmp_path, saves_again):
    def trainer(name, **options):
        policy = jaxpar.Checkpoints(keep_latest=1)
        return make_trainer(Net(width=8192), out=tmp_path / name, trainable="head/bias", checkpoints=policy, **options)

    def halve(model):
        model.hidden.kernel[...] /= 2

    (first := trainer("a")).fit(data := make_data(16), epochs=1)
    before = contents(tmp_path / "a" / "checkpoints")
    (tmp_path / "b" / "checkpoints").mkdir(parents=True)
    shutil.copy(tmp_path / "a" / "config.json", tmp_path / "b")
    for name in ("1", "frozen"):
        (tmp_path / "b" / "checkpoints" / name).symlink_to(tmp_path / "a" / "checkpoints" / name)

    second = trainer("b", after_step=halve)
    if saves_again:
        second.set_scalar("lr_scale", 0.5)
        second.save()
        assert trainer("b").scalars["lr_scale"] == 0.5
    second.fit(data, epochs=2)
    assert steps_in(tmp_path / "b") == [2]
    assert before.items() <= contents(tmp_path / "a" / "checkpoints").items()
    assert_close(jaxpar.load_weights(Net(width=8192), tmp_path / "a"), first.model, atol=0)


def test_a_run_remembers_what_to_keep_until_it_is_told_otherwise(tmp_path):
    def fit(epochs, policy=None, val=lambda trainer: {"gain": -abs(trainer.step - 4), "loss": -trainer.step}):
        line(out=tmp_path, checkpoints=policy).fit(ONES, epochs=epochs, val=val)
        return steps_in(tmp_path)

    fit(3, jaxpar.Checkpoints(keep_latest=10, keep_best=2, best_by="gain", higher_is_better=True))
    assert fit(4) == [2, 4, 6, 8]
    assert fit(5, jaxpar.Checkpoints(every_steps=100), val=None) == [2, 4, 6, 8, 10]
    assert fit(6, jaxpar.Checkpoints(keep_latest=1)) == [2, 4, 12]
    assert jaxpar.load_weights({"w": 0.0}, tmp_path)["w"] == pytest.approx(-0.4)


def test_a_run_with_no_epochs_is_saved_by_time(tmp_path, monkeypatch):
    class Killed(Exception):
        pass

    class FourMinutesAStep(jaxpar.Callback):
        def on_step(self, trainer, logs):
            minutes.append(4)
            if logs["step"] == 8:
                raise Killed

    minutes = []
    monkeypatch.setattr("jaxpar.trainer._saver.time", SimpleNamespace(monotonic=lambda: 60 * sum(minutes)))
    with pytest.raises(Killed):
        line(out=tmp_path, callbacks=[FourMinutesAStep()]).fit(jaxpar.data.mix([ONES], [1]), steps=100)
    assert steps_in(tmp_path) == [3, 6]
