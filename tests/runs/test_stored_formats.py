"""What a released version stored must open in every later one. The files in `stored/` are never regenerated.

efb65eb wrote format-1-equinox, and d2ecdc5 wrote format-2-averaged. The others are from earlier commits of each format.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import jaxpar
from jaxpar.__main__ import main
from jaxpar.data._order import Permutation
from tests.runs.test_reruns import ONES, line
from tests.toy import Net, assert_close, logits_of, make_trainer, weights

STORED = Path(__file__).parent / "stored"


def trainer_of_the_stored_run(out, **options):
    optimizer = jaxpar.optim.optimizer("sgd", jaxpar.optim.cosine(0.1, 21), momentum=0.9)
    callbacks = [jaxpar.EarlyStopping(patience=9)]
    return make_trainer(optimizer=optimizer, out=out, ema=jaxpar.Ema(0.9), callbacks=callbacks, **options)


@pytest.fixture(params=["format-1", "format-2"])
def stored(request):
    """A `run` stopped at step 10 of 21, its `predictions` there, its data, and what the whole run gave."""
    folder = jaxpar.cluster.fetch(STORED / f"{request.param}.tar.gz")
    expected = json.loads((folder / "expected.json").read_text())
    for name in ("weights_at_10", "weights_at_21"):
        expected[name] = {key: np.array(value) for key, value in expected[name].items()}
    return folder, dict(np.load(folder / "data.npz")), expected


def test_a_stored_run_loads_and_continues_as_it_would_have(stored, said):
    folder, data, expected = stored
    assert_close(weights(jaxpar.load_weights(Net(), folder / "run", "latest")), expected["weights_at_10"], atol=0)

    trainer = trainer_of_the_stored_run(folder / "run", devices=3)
    assert trainer.step == 10
    assert_close(trainer.fit(data, epochs=3, val=data), expected["history"])
    assert_close(weights(trainer.model), expected["weights_at_21"])
    assert said == [] and jaxpar.read_config(folder / "run")["changes"] == []


def test_an_equinox_run_whose_floats_were_trained_continues(said):
    eqx = pytest.importorskip("equinox")
    folder = jaxpar.cluster.fetch(STORED / "format-1-equinox.tar.gz")
    expected = json.loads((folder / "expected.json").read_text())
    model = eqx.nn.Sequential([eqx.nn.Linear(2, 1, key=jax.random.key(1)), eqx.nn.Dropout(0.0, inference=True)])
    assert jaxpar.load_weights(model, folder / "run").layers[0].weight.tolist() == expected["weight_at_1"]

    def loss(model, x):
        return jax.vmap(model)(x)[:, 0] ** 2

    trainer = make_trainer(model, optax.adam(0.1), loss, batch_size=4, out=folder / "run")
    trainer.fit(np.arange(16, dtype=np.float32).reshape(8, 2) / 16, steps=4)
    np.testing.assert_allclose(trainer.model.layers[0].weight, expected["weight_at_4"], atol=1e-5)
    assert said == []


def test_a_run_that_ranked_its_average_and_stopped_in_a_validation_continues(said):
    folder = jaxpar.cluster.fetch(STORED / "format-2-averaged.tar.gz")
    expected = json.loads((folder / "expected.json").read_text())
    assert jaxpar.load_weights({"w": 0.0}, folder / "run")["w"] == expected["best"]["average"]
    assert jaxpar.load_weights({"w": 0.0}, folder / "run", ema=False)["w"] == expected["best"]["raw"]

    def loss(params, batch):
        return (params["w"] - batch["x"]) ** 2

    options = {"batch_size": 4, "out": folder / "run", "ema": jaxpar.Ema(0.8)}
    trainer = make_trainer({"w": 0.0}, optax.sgd(0.1, momentum=0.5), loss, **options)
    data = {"x": np.linspace(0, 1, 10, dtype=np.float32)}
    assert_close(trainer.fit(data, epochs=4, val=[{"x": np.float32(0.2)}] * 3), expected["history"])
    assert trainer.model["w"] == pytest.approx(expected["w"]) and said == []


def test_a_stored_run_exports_and_resumes_under_a_name_with_brackets(stored, tmp_path):
    folder, _, expected = stored
    run = shutil.copytree(folder / "run", tmp_path / "sweep[1]" / "run")
    assert main(["export", str(run), str(tmp_path / "model.safetensors"), "--checkpoint", "latest"]) == 0
    assert_close(load_file(tmp_path / "model.safetensors"), expected["weights_at_10"], atol=0)
    assert trainer_of_the_stored_run(run).step == 10


def test_what_format_1_wrote_under_a_name_with_brackets_opens():
    """Orbax left its files unmerged there, so that release couldn't load them itself."""
    run = jaxpar.cluster.fetch(STORED / "format-1-brackets.tar.gz") / "sweep[1]" / "run"
    resumed = line(out=run)
    resumed.fit(ONES, steps=3)
    assert resumed.model["w"] == pytest.approx(-0.3) and jaxpar.load_weights({"w": 0.0}, run, 2)["w"] == np.float32(
        -0.2
    )


def test_stored_predictions_open_and_are_recognised_as_this_runs(stored):
    folder, data, _ = stored
    trainer = trainer_of_the_stored_run(folder / "run")
    for predictions in (
        jaxpar.load_predictions(folder / "predictions"),
        trainer.predict(data, logits_of, out=folder / "predictions"),
    ):
        np.testing.assert_allclose(predictions.arrays, trainer.model(data["x"]), atol=1e-5)


def test_the_order_of_a_large_data_set_is_the_one_that_stored_runs_followed():
    assert Permutation(1_281_167, 3, 2).between(70_000, 70_004).tolist() == [1265579, 30703, 979750, 768948]
