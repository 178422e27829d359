"""The runner's handling of `--weights`, on an experiment whose only weight is a number in a text file."""

from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from experiments.shared import catalog
from experiments.shared.experiment import Experiment
from experiments.shared.settings import Settings
from tests.experiments.shared.commands import refusal, run


@dataclass(frozen=True, kw_only=True)
class LevelSettings(Settings):
    weights: str | None = None
    devices: int | None = 1


class Level(nnx.Module):
    def __init__(self, value):
        self.value = nnx.Param(jnp.float32(value))


class NeedsTraining(Experiment[LevelSettings]):
    def find_facts(self):
        return {"origin": "data"}

    def train_data(self):
        return {"x": np.ones(4, np.float32)}

    test_data = train_data

    def model(self, rngs):
        return Level(0)

    def initial_model(self, rngs):
        return Level(float(Path(self.settings.weights).read_text()))

    def loss(self, model, batch, ctx):
        return model.value * batch["x"]

    def optimizer(self, length):
        return optax.sgd(1)

    def predict(self, trainer, folder):
        return {"origin": self.facts["origin"], "value": float(trainer.model.value[...])}


class Pretrained(NeedsTraining):
    def pretrained_facts(self):
        return {"origin": "weights"}


@pytest.fixture(autouse=True)
def classes(tmp_path, monkeypatch):
    """Takes the place of digits, in a folder that holds the weights `five`."""
    classes = {Settings: LevelSettings, Experiment: Pretrained}
    monkeypatch.setattr(catalog, "subclass_in", lambda _, base: classes[base])
    monkeypatch.chdir(tmp_path)
    Path("five").write_text("5")
    return classes


def test_weights_are_evaluated_and_predicted_with_as_they_are(tmp_path, capsys):
    assert run(capsys, "digits", "eval", "--weights", "five") == {"loss": 5, "examples": 4}
    assert [path.name for path in tmp_path.iterdir()] == ["five"]

    summary = run(capsys, "digits", "predict", "--weights", "five")
    assert summary == {"origin": "weights", "value": 5, "predictions": "predictions"}


def test_training_starts_from_the_weights_and_its_run_then_needs_them_no_more(capsys):
    assert run(capsys, "digits", "--weights", "five", "--steps", 2, "--out", "run")["loss"] == 3
    Path("five").unlink()

    assert run(capsys, "digits", "eval", "--out", "run")["loss"] == 3
    summary = run(capsys, "digits", "predict", "--out", "run", "--weights", "five")
    assert (summary["origin"], summary["value"]) == ("data", 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval", "or give --weights"),
        ("eval --weights five --checkpoint best", "within a run"),
        ("eval --weights five --batch-size 0", "--batch-size"),
        ("predict --weights five --out results", "leave out --out"),
    ],
)
def test_misuse_of_weights_is_explained(capsys, arguments, message):
    assert message in refusal(capsys, "digits", *arguments.split())


def test_weights_that_lack_a_head_are_refused(classes, capsys):
    classes[Experiment] = NeedsTraining

    assert "need training first" in refusal(capsys, "digits", "eval", "--weights", "five")
