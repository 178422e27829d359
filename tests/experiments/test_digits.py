import csv
import json
import shutil

import numpy as np
import pytest
from sklearn.datasets import load_digits

from experiments.shared import cli
from tests.experiments.shared.commands import python, refusal, run, snapshot, strict_json


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The default run on four emulated devices, in a process of its own."""
    out = tmp_path_factory.mktemp("digits") / "run"
    done = python("-m", "experiments", "digits", "--devices", 4, "--out", out, "--json")
    assert done.returncode == 0, done.stderr
    return out, strict_json(done.stdout)


def test_reaches_97_percent_on_four_devices(trained):
    out, metrics = trained

    assert metrics["accuracy"] >= 0.97 and metrics["examples"] == 360
    assert '"devices": 4' in (out / "config.json").read_text()


def test_the_same_command_again_trains_no_further(trained, capsys):
    out, metrics = trained
    before = snapshot(out / "checkpoints")

    assert run(capsys, "digits", "--devices", 4, "--out", out) == metrics
    assert snapshot(out / "checkpoints") == before


def test_eval_repeats_the_result_on_another_topology_and_changes_nothing(trained, capsys):
    out, metrics = trained
    before = snapshot(out)

    flags = "--checkpoint latest --devices 3 --strategy pmap --batch-size 50"
    assert run(capsys, "digits", "eval", "--out", out, *flags.split()) == pytest.approx(metrics, abs=1e-5)
    assert snapshot(out) == before


def test_predict_writes_each_test_image_in_order_beside_the_run(trained, capsys):
    out, metrics = trained
    before = snapshot(out)

    summary = run(capsys, "digits", "predict", "--out", out, "--checkpoint", 240, "--devices", 1)

    assert summary == {"examples": 360, "skipped": 0, "predictions": f"{out}-predictions"}
    with (out.parent / "run-predictions/predictions.csv").open() as file:
        predicted = [int(row["class"]) for row in csv.DictReader(file)]
    assert np.mean(predicted == load_digits().target[::5]) == pytest.approx(metrics["accuracy"])
    assert snapshot(out) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("digits --devices 9", "9 devices"),
        ("digits --out {file}/run", "file"),
        ("digits --out {run} --batch-size 32", "batch"),
        ("digits eval --out {nowhere}", "nowhere"),
        ("digits eval --out {run} --checkpoint 7", "7"),
        ("digits eval --out {run} --checkpoint first", "best, latest or a step"),
        ("cifar eval --out {run}", "made by the digits experiment"),
        ("digits predict --out {run} --predictions {run}/p", "outside"),
        ("digits predict --out {run} --predictions {file}/p", "Can't write to"),
    ],
)
def test_bad_input_gives_one_message_and_harms_no_run(trained, tmp_path, capsys, arguments, message):
    out = shutil.copytree(trained[0], tmp_path / "run")
    (tmp_path / "file").touch()
    before = snapshot(out)

    words = arguments.format(run=out, file=tmp_path / "file", nowhere=tmp_path / "nowhere").split()
    assert message in refusal(capsys, *words)
    assert snapshot(out) == before and not (tmp_path / "nowhere").exists()


def test_json_has_no_nan(monkeypatch, capsys):
    monkeypatch.setattr("experiments.shared.runner.run", lambda *_: {"loss": float("nan"), "examples": 3})

    assert cli.main(["--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"loss": None, "examples": 3}
