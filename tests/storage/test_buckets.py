"""Runs and predictions in a real S3 server and in a stand-in for Google's, in one process."""

import json
import threading
import time

import numpy as np
import pytest
from safetensors.numpy import load

import jaxpar
from jaxpar.__main__ import main
from jaxpar.runs._rows import read_part, write_part
from jaxpar.storage import _log, _stores
from jaxpar.storage._location import Location
from tests.experiments.shared import commands
from tests.runs.test_reruns import ONES, Lazy, line, slope
from tests.storage.servers import BUCKET
from tests.toy import Net, assert_close, logits_of, make_data, make_trainer, weights

pytestmark = pytest.mark.external


def logged_steps(run):
    lines = [json.loads(text) for _, text in _log.Log(Location.of(run), "metrics.jsonl").lines()]
    return [each["step"] for each in lines if each["kind"] == "train"]


@pytest.mark.parametrize("cloud", ["s3", "gcs"])
def test_everything_that_takes_a_folder_takes_a_bucket(cloud, request, tmp_path, monkeypatch, capsys):
    folder, data = request.getfixturevalue(cloud), make_data(40)
    run = f"{folder}/sweep [1]/é+run"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_log, "_SEGMENT_BYTES", 100)
    undisturbed = make_trainer()
    history = undisturbed.fit(data, epochs=3, val=data)

    make_trainer(out=run).fit(data, steps=3, val=data, log_every=1)
    trainer = make_trainer(out=run, devices=2, strategy="fsdp")
    assert trainer.step == 3
    assert_close(trainer.fit(data, epochs=3, val=data, log_every=1), history)
    assert logged_steps(run) == list(range(1, 10))
    assert not list(tmp_path.iterdir())
    assert_close(jaxpar.load_weights(Net(), run, "latest"), undisturbed.model)
    assert_close(make_trainer(start_from=run).model, trainer.model, atol=0)

    for _ in range(2):
        predicted = trainer.predict(data, logits_of, out=f"{folder}/predictions")
        assert_close(np.array(predicted.arrays), np.array(undisturbed.model(data["x"])))
    assert jaxpar.load_predictions(f"{folder}/predictions").arrays.shape == (40, 3)

    assert main(["export", run, f"{folder}/model.safetensors", "--checkpoint", "latest"]) == 0
    assert_close(load((Location.of(folder) / "model.safetensors").read()), weights(trainer.model), atol=0)
    assert main(["report", run]) == 0
    assert b"val/accuracy" in (Location.of(run) / "report.html").read()
    capsys.readouterr()
    assert main(["inspect", run, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["checkpoints"][-1]["step"] == 9
    assert main(["digest", run, run]) == 0 and "step 9 of" in capsys.readouterr().out

    trainer.restore(6)
    trainer.fit(data, steps=7, log_every=1)
    assert logged_steps(run) == list(range(1, 8))
    assert (Location.of(run) / "checkpoints" / "set-aside").names() == ["9.1"]


def test_rows_in_a_bucket_are_checked_against_their_inputs_or_else_made_again(gcs):
    def predict(data):
        return make_trainer({"w": np.float32(1)}, None, slope, batch_size=250).predict(data, slope, out=gcs).arrays

    predict(Lazy())
    with pytest.raises(jaxpar.InputError, match="example 307 has changed"):
        predict(Lazy([307]))
    for folder in (Location.of(gcs) / "rows", Location.of(gcs) / "marks"):
        for name in folder.names():
            write_part(folder / name, {key: x for key, x in read_part(folder / name).items() if key != "inputs"})
    assert predict(Lazy([307])).tolist() == [*range(307), -1, *range(308, 500)]


@pytest.mark.parametrize("begun_in_the_bucket", [False, True])
def test_unfinished_predictions_go_on_after_a_move_between_a_disk_and_a_bucket(gcs, tmp_path, begun_in_the_bucket):
    class Flaky(Lazy):
        broken = 307

        def __getitem__(self, index):
            return 1 / 0 if index == self.broken else super().__getitem__(index)

    def move(source, target):
        for name in (name for name in source.files() if not name.startswith(".")):
            (target / name).write((source / name).read())

    trainer, data = make_trainer({"w": np.float32(1)}, None, slope, batch_size=20), Flaky()
    first, second = [Location.of(tmp_path / "rows"), Location.of(gcs)][:: -1 if begun_in_the_bucket else 1]
    with pytest.raises(jaxpar.InputError, match="Example 307"):
        trainer.predict(data, slope, out=str(first))
    move(first, second)
    with pytest.raises(jaxpar.InputError, match=r"unfinished: [23]\d\d of 500"):
        jaxpar.load_predictions(str(second))
    data.broken = None
    assert trainer.predict(data, slope, out=str(second)).arrays.tolist() == list(range(500))
    move(second, first)
    assert jaxpar.load_predictions(str(first)).arrays.tolist() == list(range(500))


def test_an_experiment_trains_resumes_and_evaluates_in_a_bucket(s3, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    digits = ("--devices", 1, "--epochs", 1, "--batch-size", 256)
    commands.run(capsys, "digits", *digits, "--steps", 2, "--out", s3)
    scores = commands.run(capsys, "digits", *digits, "--out", s3)

    assert scores == commands.run(capsys, "digits", *digits) and not list(tmp_path.iterdir())
    assert commands.run(capsys, "digits", "eval", "--out", s3, "--checkpoint", "latest", "--devices", 1) == scores
    assert commands.run(capsys, "digits", "predict", "--out", s3)["predictions"] == "predictions"
    commands.run(capsys, "digits", "predict", "--out", s3, "--predictions", f"{s3}-rows")
    assert "predictions.csv" in Location.of(f"{s3}-rows").names()
    started = commands.run(capsys, "digits", *digits, "--start-from", f"{s3}/checkpoints/5")
    assert started["loss"] < scores["loss"]


def test_a_wrong_bucket_fails_before_the_first_step(relay):
    with pytest.raises(jaxpar.InputError, match=r"s3://no-such-bucket.*Check that the bucket exists"):
        line(out="s3://no-such-bucket/run")


def test_wrong_credentials_fail_before_the_first_step(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(jaxpar.InputError, match="credentials"):
        line(out=s3)


def test_credentials_that_may_only_read_fail_before_the_first_step(s3, relay):
    relay.answer = lambda method, path: 403 if method == "PUT" else None
    trainer = line(out=s3)
    with pytest.raises(jaxpar.InputError, match="may list, read, write and delete"):
        trainer.fit(ONES, steps=1)
    assert trainer.step == 0


def test_a_server_that_is_not_there_is_named(relay, monkeypatch):
    monkeypatch.setattr(_stores, "_FIRST_PATIENCE_SECONDS", 1)
    relay.stop()
    with pytest.raises((jaxpar.InputError, OSError), match=rf"{relay.endpoint} hasn't answered"):
        line(out=f"s3://{BUCKET}/run")


@pytest.mark.parametrize(("outage", "seconds"), [("down", 3), ("503", 3)])
def test_an_outage_during_a_save_loses_nothing(s3, relay, said, outage, seconds):
    began = []

    def answer(method, path):
        if not began and method == "PUT" and "/checkpoints/4/arrays-" in path:
            began.append(time.monotonic())
            if outage == "down":
                threading.Thread(target=relay.stop).start()
                threading.Timer(seconds, relay.start).start()
        return 503 if began and time.monotonic() < began[0] + seconds else None

    relay.answer = answer
    line(out=s3, checkpoints=jaxpar.Checkpoints(keep_latest=9)).fit(ONES, epochs=4, log_every=1)
    assert time.monotonic() - began[0] > seconds and any("doesn't answer" in warning for warning in said)
    assert logged_steps(s3) == list(range(1, 9))
    for step in (2, 4, 6, 8):
        assert jaxpar.load_weights({"w": 0.0}, s3, step)["w"] == pytest.approx(-0.1 * step)


def test_two_runs_cannot_write_one_folder(s3):
    second = line(out=s3)

    class Intruder(jaxpar.Callback):
        def on_step(self, trainer, logs):
            with pytest.raises(jaxpar.InputError, match="Another run is writing"):
                second.fit(ONES, steps=1)

    line(out=s3, callbacks=[Intruder()]).fit(ONES, steps=1)
    assert line(out=s3).step == 1


def test_the_manifest_is_written_last_and_no_array_is_read_back(s3, relay):
    line(out=s3).fit(ONES, steps=1)
    puts = [path for method, path in relay.requests if method == "PUT" and "/checkpoints/" in path]
    assert puts[-1].endswith("/checkpoints/1/checkpoint.json") and any("/arrays-" in path for path in puts)
    assert not [path for method, path in relay.requests if method == "GET" and "/arrays-" in path.partition("?")[0]]
