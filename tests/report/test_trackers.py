"""W&B offline and MLflow on local files, read back as their own tools would."""

import html
import json
import os
import shutil
import signal
import sys

import numpy as np
import pytest
from PIL import Image

import jaxpar
from jaxpar.report import _clients, _trackers
from tests.experiments.shared import commands
from tests.report import wandb_server
from tests.runs.test_reruns import ONES, line


class WandBFiles:
    def __init__(self, folder, monkeypatch):
        self._folder = folder
        settings = {"MODE": "offline", "BASE_URL": "http://127.0.0.1:9", "ERROR_REPORTING": "false", "SILENT": "true"}
        settings |= dict.fromkeys(("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(folder))
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        self.end = pytest.importorskip("wandb").teardown

    def tracker(self):
        return jaxpar.WandB("tests")

    def media(self):
        texts = [file.read_text() for file in self._folder.rglob("media/html/*")]
        return [np.asarray(Image.open(file)) for file in self._folder.rglob("media/images/*")], texts

    def curves(self, name):
        """For each tracker run, the steps and values in the order that they were sent."""
        from wandb.proto.wandb_internal_pb2 import Record

        runs = {}
        for file in self._folder.rglob("run-*.wandb"):
            for record in map(Record.FromString, _records_in(file.read_bytes())):
                row = {each.key or ".".join(each.nested_key): each.value_json for each in record.history.item}
                if name in row:
                    runs.setdefault(file.name, []).append([json.loads(row[key]) for key in ("_step", "step", name)])
        assert all(len({row[0] for row in rows}) == len(rows) for rows in runs.values())  # W&B would drop a repeat.
        return [[(step, value) for _, step, value in sorted(rows)] for rows in runs.values()]


def _records_in(content, block=32768, header=7):
    """W&B's file is a LevelDB log."""
    at, record = header, b""
    while at + header <= len(content):
        if block - at % block < header:
            at += block - at % block
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + header : at + header + size], at + header + size
        if kind in (1, 4):
            yield record
            record = b""


class MLflowFiles:
    def __init__(self, folder, monkeypatch):
        settings = {"TRACKING_URI": folder.as_uri(), "ALLOW_FILE_STORE": "true", "DISABLE_TELEMETRY": "true"}
        for name, value in settings.items():
            monkeypatch.setenv(f"MLFLOW_{name}", value)
        self._folder = folder
        self.client = pytest.importorskip("mlflow").MlflowClient(folder.as_uri())

    def tracker(self):
        return jaxpar.MLflow()

    def media(self):
        texts = [html.escape(file.read_text()) for file in self._folder.rglob("artifacts/texts/*/*")]
        return [np.asarray(Image.open(file)) for file in self._folder.rglob("artifacts/images/*.png")], texts

    def runs(self):
        return self.client.search_runs([self.client.get_experiment_by_name("jaxpar").experiment_id])

    def curves(self, name):
        histories = (self.client.get_metric_history(run.info.run_id, name.replace("/", ".")) for run in self.runs())
        return [[(point.step, point.value) for point in history] for history in histories]

    def end(self):
        pass


@pytest.fixture(params=[WandBFiles, MLflowFiles])
def files(request, tmp_path_factory, monkeypatch):
    files = request.param(tmp_path_factory.mktemp("tracker"), monkeypatch)
    yield files
    files.end()


def losses(last):
    """Of `line`, whose weight falls by 0.1 in each step."""
    return [(step, pytest.approx(-0.1 * (step - 1), abs=1e-6)) for step in range(1, last + 1)]


@pytest.mark.external
def test_a_resumed_run_is_one_tracker_run_that_has_each_step_once(files, tmp_path, said):
    class Crash(jaxpar.Callback):
        def on_step(self, trainer, logs):
            if trainer.step == 7:
                raise MemoryError

    policy = jaxpar.Checkpoints(every_epochs=2)
    line(out=tmp_path, checkpoints=policy).fit(ONES, steps=2, log_every=1)
    with pytest.raises(MemoryError):
        line(out=tmp_path, checkpoints=policy, callbacks=[files.tracker(), Crash()]).fit(ONES, steps=9, log_every=1)
    resumed = line(out=tmp_path, checkpoints=policy, callbacks=[files.tracker()])
    assert resumed.step == 4
    resumed.log({"bleu": 0.25})
    resumed.fit(ONES, steps=9, log_every=1, val=ONES, val_every_epochs=None)

    assert files.curves("train/loss") == [losses(9)]
    assert files.curves("val/loss") == [[(9, pytest.approx(-0.9))]]
    assert files.curves("bleu") == [[(4, 0.25)]]
    assert any("already. It keeps those values" in warning for warning in said)


@pytest.mark.external
@pytest.mark.parametrize("in_callback", [True, False])
def test_after_a_rollback_a_new_tracker_run_has_the_whole_curve(files, tmp_path, in_callback):
    def back(trainer):
        trainer.restore(4)
        trainer.set_scalar("lr_scale", 0.0)

    class Back(jaxpar.Callback):
        def on_step(self, trainer, logs):
            if in_callback and trainer.step == 6 and trainer.scalars["lr_scale"]:
                back(trainer)

    line(out=tmp_path, callbacks=[files.tracker(), Back()]).fit(ONES, steps=6, log_every=1)
    trainer = line(out=tmp_path, callbacks=[files.tracker()])
    if not in_callback:
        back(trainer)
    trainer.fit(ONES, steps=8, log_every=1)

    flat = [(step, pytest.approx(-0.4)) for step in (6, 7, 8)]
    assert sorted(files.curves("train/loss"), key=len) == [losses(6), losses(5) + flat]


@pytest.mark.external
def test_images_and_text_arrive_once_also_from_before_the_tracker_was_added(files, tmp_path):
    for steps, callbacks in ((2, []), (4, [files.tracker()]), (6, [files.tracker()])):
        trainer = line(out=tmp_path, callbacks=callbacks)
        trainer.log({"image é": np.full((2, 3), steps), "text": f"<b>{steps}"})
        trainer.fit(ONES, steps=steps)
    images, texts = files.media()
    assert sorted(image.max() for image in images) == [2, 4, 6] and images[0].shape[:2] == (2, 3)
    assert sorted(text.partition("&lt;b&gt;")[2][:1] for text in texts) == ["2", "4", "6"]


@pytest.mark.external
def test_wandb_offline_gets_all_again_when_its_files_went_with_their_machine(tmp_path, monkeypatch):
    files = WandBFiles(tmp_path, monkeypatch)
    line(out=tmp_path / "run", callbacks=[files.tracker()]).fit(ONES, steps=4, log_every=1)
    files.end()
    shutil.rmtree(tmp_path / "wandb")
    line(out=tmp_path / "run", callbacks=[files.tracker()]).fit(ONES, steps=6, log_every=1)
    files.end()
    assert files.curves("train/loss") == [losses(6)]


@pytest.mark.external
def test_wandb_gets_the_rows_that_a_lost_machine_had_queued_under_the_given_id_and_name(tmp_path, monkeypatch):
    files = WandBFiles(tmp_path, monkeypatch)
    with wandb_server.serving() as server:
        given = {"MODE": "online", "BASE_URL": server.url, "API_KEY": "0" * 40, "RUN_ID": "mine", "NAME": "My run"}
        for name, value in given.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        try:
            line(out=tmp_path / "run", callbacks=[files.tracker()]).fit(ONES, steps=6, log_every=1)
            del server.rows[2:]  # The second step's training line has arrived, but not its epoch's.
            line(out=tmp_path / "run", callbacks=[files.tracker()]).fit(ONES, steps=8, log_every=1)
        finally:
            files.end()
    assert [(row["step"], row["train/loss"]) for row in server.rows if "train/loss" in row] == losses(8)
    assert [row["step"] for row in server.rows if "epoch/loss" in row] == [2, 4, 6, 8]
    assert server.ids == {"mine"} and server.names == {"My run"}


@pytest.mark.external
def test_mlflow_reads_the_ids_that_its_own_client_reads(tmp_path, monkeypatch):
    client = MLflowFiles(tmp_path / "tracker", monkeypatch).client
    experiment = client.create_experiment("mine")
    given = client.create_run(experiment, run_name="given").info.run_id
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment)
    for steps in (2, 4):  # As when a scheduler starts the job again.
        monkeypatch.setenv("MLFLOW_RUN_ID", given)
        line(out=tmp_path / "a", callbacks=[jaxpar.MLflow()]).fit(ONES, steps=steps, log_every=1)
    line(out=tmp_path / "b", callbacks=[jaxpar.MLflow()]).fit(ONES, steps=1)

    assert [(point.step, point.value) for point in client.get_metric_history(given, "train.loss")] == losses(4)
    assert sorted(run.info.run_name for run in client.search_runs([experiment])) == ["b", "given"]
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    with pytest.raises(jaxpar.InputError, match=r"MLFLOW_RUN_ID is 0+, but that run doesn't exist"):
        line(callbacks=[jaxpar.MLflow()]).fit(ONES, steps=1)


@pytest.mark.external
def test_each_folder_has_a_tracker_run_of_its_own(files, tmp_path):
    tracker = files.tracker()
    for out, steps in ((tmp_path / "a", 2), (tmp_path / "b", 3), (None, 4)):
        line(out=out, callbacks=[tracker]).fit(ONES, steps=steps, log_every=1)
    assert sorted(files.curves("train/loss"), key=len) == [losses(2), losses(3), losses(4)]


@pytest.mark.external
def test_an_outage_of_the_tracker_stops_no_step_and_loses_no_line(tmp_path, monkeypatch, said):
    files, send = MLflowFiles(tmp_path / "tracker", monkeypatch), _clients._MLflowRun.send

    def half_sent(run, lines):
        send(run, lines[:1])
        raise ConnectionError("down")

    with monkeypatch.context() as outage:
        outage.setattr(_clients._MLflowRun, "send", half_sent)
        outage.setattr(_trackers, "_PAUSE_SECONDS", 0.01)
        line(out=tmp_path / "run", callbacks=[files.tracker()]).fit(ONES, steps=1, log_every=1)
    line(out=tmp_path / "run", callbacks=[files.tracker()]).fit(ONES, steps=5, log_every=1)

    assert "MLflow failed, and will be tried again: down" in said
    assert files.curves("train/loss") == [losses(5)] and [step for step, _ in files.curves("epoch/loss")[0]] == [2, 4]


@pytest.mark.external
def test_a_preempted_run_is_marked_and_odd_names_arrive(tmp_path, monkeypatch):
    class Preempt(jaxpar.Callback):
        def on_step(self, trainer, logs):
            trainer.log({"../a (b)": 1, "../a [b]": 2})
            os.kill(os.getpid(), signal.SIGTERM)

    files = MLflowFiles(tmp_path / "tracker", monkeypatch)
    with pytest.raises(SystemExit):
        line(out=tmp_path / "run", callbacks=[files.tracker(), Preempt()]).fit(ONES, steps=9)
    [run] = files.runs()
    assert (run.info.status, run.info.run_name, run.data.params["batch_size"]) == ("KILLED", "run", "4")
    assert sorted(value for name, value in run.data.metrics.items() if "_b_" in name) == [1, 2]


@pytest.mark.external
def test_an_experiment_is_tracked(tmp_path, monkeypatch, capsys):
    files = MLflowFiles(tmp_path, monkeypatch)
    commands.run(capsys, "digits", "--devices", 1, "--steps", 2, "--log-every", 1, "--track", "mlflow")
    assert [step for step, _ in files.curves("train/accuracy")[0]] == [1, 2]


@pytest.mark.parametrize(("tracker", "extra"), [(jaxpar.WandB, "wandb"), (jaxpar.MLflow, "mlflow")])
def test_a_missing_package_names_its_extra(tracker, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(jaxpar.InputError, match=rf"pip install 'jaxpar\[{extra}\]'"):
        tracker()
