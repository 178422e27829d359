"""`python -m jaxpar inspect`, `export` and `doctor`."""

import json

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from jaxpar.__main__ import main
from tests import toy
from tests.experiments.shared.commands import python, snapshot


def test_inspect_lists_checkpoints_and_metrics_and_changes_nothing(run, capsys):
    folder, _, history = run
    before, best = snapshot(folder), min(history, key=lambda record: record["val/loss"])

    assert main(["inspect", str(folder)]) == 0
    text = capsys.readouterr().out
    assert f"step {best['step']:<8}val/loss {best['val/loss']:.4g} of the averaged weights (best)" in text
    assert "step 14      logged     bleu 0.14" in text
    assert all(f"val/accuracy {record['val/accuracy']:.4g}" in text for record in history)
    assert main(["inspect", str(folder), "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [line for line in listed["history"] if line["kind"] != "log"] == [
        {"kind": "epoch", **record} for record in history
    ]
    assert [each["step"] for each in listed["checkpoints"] if each["best"]] == [best["step"]]
    assert snapshot(folder) == before


@pytest.mark.parametrize("flags", [[], ["--ema"]])
def test_an_export_holds_the_weights_by_name_and_a_format_version(run, tmp_path, flags):
    folder, trainer, _ = run
    file = tmp_path / "w.safetensors"
    assert main(["export", str(folder), str(file), "--checkpoint", "21", *flags]) == 0

    toy.assert_close(load_file(file), toy.weights(trainer.ema_model if flags else trainer.model), atol=0)
    with safe_open(file, "numpy") as opened:
        assert {"format_version": "1", "step": "21"}.items() <= opened.metadata().items()


def test_export_refuses_what_would_lose_or_mislead(run, tmp_path, capsys):
    (taken := tmp_path / "taken").write_text("mine")
    for arguments, message in [
        ([run[0], taken], "--overwrite"),
        ([run[0], tmp_path], "is a folder"),
        ([run[0], taken / "inside"], "Can't write"),
        ([run[0], tmp_path / "new", "--checkpoint", 5], "no checkpoint 5"),
        ([tmp_path / "nowhere", tmp_path / "new"], "doesn't exist"),
    ]:
        assert main(["export", *map(str, arguments)]) == 2 and message in capsys.readouterr().err
    assert snapshot(tmp_path) == {taken: b"mine"}


def test_a_mistyped_command_suggests_the_right_one(capsys):
    assert main(["inpsect"]) == 2 and "Did you mean 'inspect'?" in capsys.readouterr().err


def test_doctor_under_a_launcher():
    done = python("-m", "jaxpar", "launch", "--processes", 2, "--cpu-devices", 2, "--", "-m", "jaxpar", "doctor")
    assert done.returncode == 0, done.stderr
    for line in ("flax 0.", "2 processes from python -m jaxpar launch", "4 x cpu; 2 in this process", "sum is right"):
        assert done.stdout.count(line) == 1
