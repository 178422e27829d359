"""Saves and rollbacks that the user asks for, and saves that validation must not delay."""

import itertools
import json
import os
import resource
import shutil
import signal
import time
from types import SimpleNamespace

import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import jaxpar
from jaxpar.__main__ import main
from jaxpar.runs import Store
from jaxpar.storage._location import OnDisk
from tests.runs.test_checkpoints import contents, steps_in
from tests.runs.test_reruns import ONES, line, slope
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


def test_a_quick_validation_that_fails_between_saves_costs_no_step(tmp_path):
    def val(trainer):
        return {"loss": 1 / (3 - trainer.step)}

    with pytest.raises(ZeroDivisionError):
        line(out=tmp_path).fit(ONES, epochs=2, val=val, val_every_steps=1)
    assert line(out=tmp_path).step == 3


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


class Killed(BaseException):
    pass


@pytest.fixture
def minutes(monkeypatch):
    """The clock of the saves reads the sum of this list."""
    passed = []
    monkeypatch.setattr("jaxpar.trainer._run.time", SimpleNamespace(monotonic=lambda: 60 * sum(passed)))
    return passed


def at_step(step, action):
    return type("AtStep", (), {"on_step": staticmethod(lambda trainer, logs: logs["step"] == step and action())})()


@pytest.mark.parametrize("data", [lambda: jaxpar.data.mix([ONES], [1]), lambda: itertools.repeat({"x": np.float32(1)})])
def test_a_run_with_no_epochs_is_saved_by_time(tmp_path, minutes, data):
    class FourMinutesAStep(jaxpar.Callback):
        def on_step(self, trainer, logs):
            minutes.append(4)
            if logs["step"] == 8:
                raise Killed

    with pytest.raises(Killed):
        line(out=tmp_path, callbacks=[FourMinutesAStep()]).fit(data(), steps=100)
    assert steps_in(tmp_path) == [3, 6]


def test_a_validation_that_turns_out_long_is_saved_in(tmp_path, minutes):
    def val(trainer):
        if trainer.step == 2:
            trainer.evaluate(Validation(lambda index: minutes.append(0.1)))
            raise Killed
        return {"loss": 1.0}

    with pytest.raises(Killed):
        policy = jaxpar.Checkpoints(every_epochs=None)
        line(out=tmp_path, checkpoints=policy).fit(ONES, epochs=9, val=val, val_every_steps=1)
    assert steps_in(tmp_path) == [1, 2]


@pytest.mark.parametrize("gone", ["tensorboard", "checkpoints", "checkpoints/frozen", ""])
def test_no_step_is_lost_when_files_are_moved_away_during_fit(tmp_path, said, gone):
    def trainer(**options):
        model = {"w": np.float32(0), "fixed": np.ones(1 << 14, np.float32)}
        return make_trainer(model, None, slope, batch_size=4, trainable="w", out=tmp_path / "run", **options)

    trainer().fit(ONES, epochs=1, log_every=1)
    move = at_step(3, lambda: (tmp_path / "run" / gone).rename(tmp_path / "moved"))
    trainer(callbacks=[move]).fit(ONES, epochs=2, log_every=1)
    assert ["were moved or deleted" in each for each in said] == [True] * (gone != "tensorboard")
    resumed = trainer()
    assert resumed.step == 4 and resumed.model["w"] == pytest.approx(-0.4) and resumed.model["fixed"].all()
    assert gone or jaxpar.load_weights(resumed.model, tmp_path / "moved")["w"] == pytest.approx(-0.2)


def test_a_save_that_the_run_is_moved_in_is_made_again(tmp_path, monkeypatch):
    commit = Store._commit

    def after_a_move(store, save):
        if not (tmp_path / "moved").exists():
            (tmp_path / "run").rename(tmp_path / "moved")
        commit(store, save)

    monkeypatch.setattr(Store, "_commit", after_a_move)
    line(out=tmp_path / "run").fit(ONES, steps=1)
    assert line(out=tmp_path / "run").step == 1


def test_a_moved_run_leaves_the_run_in_its_place_alone(tmp_path):
    def replace():
        (tmp_path / "run").rename(tmp_path / "moved")
        (tmp_path / "other").rename(tmp_path / "run")

    line(out=tmp_path / "other").fit(ONES, steps=1)
    line(out=tmp_path / "run").fit(ONES, epochs=1)
    with pytest.raises(jaxpar.InputError, match="Another run has taken the place"):
        line(out=tmp_path / "run", callbacks=[at_step(3, replace)]).fit(ONES, epochs=2)
    assert steps_in(tmp_path / "run") == [1]


def test_deleted_checkpoints_are_said_in_one_line(tmp_path, said):
    line(out=tmp_path).fit(ONES, epochs=1)
    shutil.rmtree(tmp_path / "checkpoints")
    line(out=tmp_path).fit(ONES, epochs=1)
    assert len(said) == 1 and "checkpoints/ was deleted" in said[0]


def test_a_full_disk_is_said_in_one_line(tmp_path, caplog):
    model = {"w": np.float32(0), "large": np.random.default_rng(0).random(1 << 20, np.float32)}
    trainer = make_trainer(model, None, slope, batch_size=4, out=tmp_path)
    trainer.fit(ONES, epochs=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 21, limits[1]))
    try:
        with pytest.raises(OSError, match=r"\A[^\n]*step 4 couldn't be saved[^\n]*the disk is full[^\n]*\Z") as raised:
            trainer.fit(ONES, epochs=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.__cause__ is raised.value.__context__ is None and steps_in(tmp_path) == [2]
    assert not [record for record in caplog.records if record.levelno > 20]


def test_a_linked_checkpoint_stays_if_its_second_save_fails(tmp_path, monkeypatch):
    run = tmp_path / "run"
    line(out=run).fit(ONES, epochs=2)
    (run / "checkpoints/4").rename(tmp_path / "elsewhere")
    (run / "checkpoints/4").symlink_to(tmp_path / "elsewhere")
    with monkeypatch.context() as patched, pytest.raises(OSError, match="couldn't be saved"):
        patched.setattr("jaxpar.runs.Catalog.commit", lambda *_: 1 / 0)
        line(out=run).save()
    assert line(out=run).step == 4


def test_a_run_whose_saves_keep_vanishing_ends_rather_than_go_on_unsaved(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxpar.runs._arrays.write_with_orbax", lambda folder, *_, **__: shutil.rmtree(folder))
    trainer = line(out=tmp_path, checkpoints=jaxpar.Checkpoints(every_steps=1))
    with pytest.raises(OSError, match="couldn't be saved"):
        trainer.fit(ONES, steps=100)
    assert trainer.step < 10


@pytest.mark.parametrize("name", ["notes.txt", "arrays.npz"])
def test_a_file_of_the_users_in_an_old_checkpoint_is_not_deleted(tmp_path, name):
    line(out=tmp_path, checkpoints=jaxpar.Checkpoints(keep_latest=1)).fit(ONES, epochs=1)
    (tmp_path / "checkpoints/2" / name).write_text("mine")
    line(out=tmp_path).fit(ONES, epochs=2)
    assert steps_in(tmp_path) == [4] and (tmp_path / "checkpoints/set-aside/2.1" / name).read_text() == "mine"


def test_the_best_checkpoint_gives_the_weights_that_were_scored(tmp_path, capsys):
    run, file = tmp_path / "run", str(tmp_path / "w.safetensors")
    history = line(out=run, ema=jaxpar.Ema(0.5), quiet=False).fit(ONES, epochs=1, val=ONES)
    assert history[0]["val/loss"] == pytest.approx(-0.125) and "averaged weights" in capsys.readouterr().err
    for arguments, options, expected in (
        ([], {}, -0.125),
        (["--no-ema"], {"ema": False}, -0.2),
        (["--checkpoint", "latest"], {"checkpoint": "latest"}, -0.2),
    ):
        assert main(["export", str(run), file, "--overwrite", *arguments]) == 0
        assert load_file(file)["w"] == jaxpar.load_weights({"w": 0.0}, run, **options)["w"] == pytest.approx(expected)
