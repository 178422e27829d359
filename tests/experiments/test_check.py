"""`python -m experiments NAME check`, on each experiment at a small size."""

import jax.numpy as jnp
import pytest

from experiments.digits.experiment import Digits
from experiments.regions.generate import write_scenes
from experiments.reid.generate import write_people
from experiments.shared import catalog
from experiments.shared.cli import main
from tests.experiments.cifar.files import write_folders
from tests.experiments.partseg.datasets import write_dataset
from tests.experiments.regions.tiny import FLAGS
from tests.experiments.semseg.datasets import write_set
from tests.experiments.shared.commands import python, run, strict_json
from tests.experiments.shared.resnets import TINY, shallow
from tests.experiments.text.files import distilbert, reviews, write_tsv
from tests.experiments.video.datasets import write_fades

__all__ = ["shallow"]

COLOURS = {"blue": (0, 0, 128), "red": (255, 0, 0)}
# How to write each one's data, and its flags.
SMALL = {
    "cifar": (lambda root: write_folders(root, COLOURS, 8), ["--depth", 8, "--width", 2, "--image-size", 8]),
    "imagenet": (lambda root: write_folders(root, COLOURS, 8), [*TINY, "--image-size", 40]),
    "lm": (lambda root: write_tsv(root / "train.tsv", reviews(32)), ["--decoder", 1, 8, 2, "--length", 16]),
    "partseg": (write_dataset, ["--model", "pointnet", "--points", 16]),
    "regions": (lambda root: write_scenes(root, {"train": 8, "test": 1}), FLAGS),
    "reid": (lambda root: write_people(root, 5), [*TINY, "--image-size", 32, 16]),
    "semseg": (lambda root: write_set(root, {"train": 8, "val": 1}), [*TINY, "--image-size", 16, 16]),
    "text": (lambda root: write_tsv(root / "train.tsv", reviews(32)), ["--weights", "model"]),
    "video": (lambda root: write_fades(root, {"train": 8, "val": 2}), [*TINY, "--image-size", 16, "--frames", 3]),
}
MARKS = dict.fromkeys(["digits", "lm", "text"], ())


@pytest.mark.slow
@pytest.mark.usefixtures("shallow")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, pytest.mark.exhaustive)) for name in catalog.names()]
)
def test_every_experiment_passes(name, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    distilbert(tmp_path / "model")
    flags = []
    if name != "digits":
        write, flags = SMALL[name]
        write(tmp_path / "data")
        flags = [*flags, "--data", tmp_path / "data"]

    command = [name, "check", "--batch-size", 8, "--devices", 4, *flags]
    if name == "partseg":  # It takes a maximum after a batch norm, which needs the usual compiler.
        monkeypatch.setenv("XLA_FLAGS", "")
        report = strict_json(python("-m", "experiments", *command, "--json").stdout.splitlines()[-1])
    else:
        report = run(capsys, *command)
    assert report["ok"] and report["collectives"]["all-reduce"] and report["memory_per_device"] > 0


def test_a_failed_check_has_status_1(capsys, monkeypatch):
    monkeypatch.setattr(Digits, "loss", lambda self, model, batch: jnp.log(-(model(batch["image"]) ** 2)))
    assert main(["digits", "check"]) == 1 and "NaN or an infinity" in capsys.readouterr().out
