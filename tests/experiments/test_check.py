"""`python -m experiments NAME check`."""

import jax.numpy as jnp
import pytest

from experiments.digits.experiment import Digits
from experiments.shared.cli import main
from tests.experiments.shared.commands import run
from tests.experiments.text.files import distilbert, reviews, write_tsv


@pytest.mark.slow
def test_an_experiment_with_a_sampler_and_a_collate_function_passes(tmp_path, capsys):
    flags = ["--data", write_tsv(tmp_path / "train.tsv", reviews(32)), "--weights", distilbert(tmp_path / "model")]

    report = run(capsys, "text", "check", "--batch-size", 8, "--devices", 2, *flags)

    assert report["ok"] and report["collectives"]["all-reduce"] and report["memory_per_device"] > 0


def test_a_failed_check_has_status_1(capsys, monkeypatch):
    monkeypatch.setattr(Digits, "loss", lambda self, model, batch: jnp.log(-(model(batch["image"]) ** 2)))
    assert main(["digits", "check"]) == 1 and "NaN or an infinity" in capsys.readouterr().out
