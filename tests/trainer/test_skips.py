"""A non-finite step explains itself, and is an error unless the user allows skipping."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from tests import toy
from tests.experiments.shared.commands import python
from tests.toy import SKIPPING, Net, make_data, make_trainer

ONE_NAN = """
import jaxpar
jaxpar.init()
from tests.trainer.test_skips import one_nan_pixel
one_nan_pixel(devices=None)
"""


class Files(list):
    def describe(self, index):
        return f"{index}.png"


def one_nan_pixel(**options):
    data = make_data(1000)
    data["x"][223, 4] = np.nan
    return make_trainer(batch_size=50, tolerance=SKIPPING, **options).fit(Files(toy.as_list(data)), epochs=1)


def test_one_nan_pixel_is_reported_as_its_example(said):
    assert one_nan_pixel()[0]["skipped"] == 1
    [warning] = said
    assert "The field 'x' holds a NaN or an infinity in example 223 (223.png)." in warning
    assert "the gradients of head/bias, head/kernel, hidden/bias" in warning


@pytest.mark.slow
def test_on_two_processes_too(tmp_path):
    (tmp_path / "train.py").write_text(ONE_NAN)
    done = python("-m", "jaxpar", "launch", "--processes", 2, "--cpu-devices", 1, "--", tmp_path / "train.py")
    assert done.returncode == 0 and "in example 223 (223.png)." in done.stderr and "gradients of" in done.stderr


def masked_error(params, batch):
    return jaxpar.Mean((params["w"] - batch["y"]) ** 2, ~jnp.isnan(batch["y"]))


def refusal(trainer, data, **options):
    with pytest.raises(jaxpar.NonFiniteError) as raised:
        trainer.fit(data, **options)
    return str(raised.value)


@pytest.mark.parametrize(
    "options", [{}, {"strategy": "pmap"}, {"strategy": "fsdp", "precision": "float16"}, {"exact": jaxpar.Exact(4)}]
)
def test_masked_nan_targets_are_an_error_that_names_the_example(options):
    y = np.full(64, 0.5, np.float32)
    y[[3, 20, 40]] = np.nan
    trainer = make_trainer({"w": 0.0}, loss=masked_error, devices=4, **options)
    message = refusal(trainer, {"y": y, "unread": np.full(64, np.nan)}, epochs=5, shuffle=False)
    assert "'y' holds a NaN or an infinity in example 3. Replace such values before computing" in message
    assert "unread" not in message and "non_finite_steps=N" in message
    assert trainer.step == 4 and trainer.model["w"] == pytest.approx(0.1, abs=1e-3)  # The one sound step's update.


def test_the_error_keeps_every_step_and_checkpoint_and_the_run_never_passes_for_finished(tmp_path):
    y = np.ones(64, np.float32)
    y[40] = np.nan

    def trainer(**options):
        policy = jaxpar.Checkpoints(keep_latest=1, every_steps=2)
        return make_trainer({"w": 0.0}, loss=masked_error, out=tmp_path, checkpoints=policy, **options)

    assert "is saved at step 4, with 1 step(s) skipped" in refusal(trainer(), {"y": y}, epochs=1, shuffle=False)
    again = trainer()
    assert again.step == 4 and again.model["w"] == pytest.approx(1 - 0.8**3)
    assert "example 40" in refusal(again, {"y": y}, epochs=1, shuffle=False)
    again.restore(2)
    assert again.model["w"] == pytest.approx(1 - 0.8**2)

    repaired = trainer()
    history = repaired.fit({"y": np.nan_to_num(y, nan=1)}, epochs=2, shuffle=False)
    assert [record["skipped"] for record in history] == [1, 0] and repaired.model["w"] == pytest.approx(1 - 0.8**7)


@pytest.mark.slow
def test_float16_finds_its_scale_beside_a_nan_that_the_loss_replaces_but_stops_at_a_bad_label(said):
    def product(params, batch):
        return params["w"] * jnp.nan_to_num(batch["x"], nan=8)

    trainer = make_trainer({"w": 0.0}, optax.sgd(1), product, precision="float16", batch_size=1)
    trainer.fit({"x": np.float16([np.nan])}, steps=4)
    assert (trainer.model["w"], trainer.state.skipped, said) == (-8, 3, [])

    data = make_data(16)
    data["label"][5] = 9
    assert "for example 5." in refusal(make_trainer(precision="float16"), data, steps=1)


class Root(nnx.Module):
    def __call__(self, x):
        return jnp.sqrt(x)


@pytest.mark.parametrize(
    ("value", "place", "options"),
    [
        (-1, "the output of the layer 'layers/1' (Root)", {"devices": 3, "strategy": "pmap", "accumulate": 2}),
        (0, "the gradient that reaches the input of the layer 'layers/1' (Root)", {"devices": 2}),
    ],
)
def test_the_first_layer_is_named_in_either_direction(value, place, options):
    first = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    model, x = nnx.Sequential(first, Root(), nnx.Linear(1, 1, rngs=nnx.Rngs(0))), np.ones((13, 1))
    x[7] = value
    message = refusal(make_trainer(model, loss=lambda model, x: model(x), **options), x, steps=1)
    assert f"It first appears in {place}" in message and "for example 7." in message and "layers/0/kernel" in message
    assert ("layers/2/kernel" in message) == (value < 0)


def test_a_nan_that_the_loss_replaces_does_not_take_the_blame():
    data = {"x": np.r_[np.ones(5), -1, np.ones(2)], "y": np.r_[np.nan, np.ones(7)]}
    trainer = make_trainer({"w": 1.0}, loss=lambda p, b: jnp.log(p["w"] * b["x"]) + jnp.nan_to_num(b["y"]))
    message = refusal(trainer, data, steps=1)
    assert "for example 5." in message and "'y'" not in message


def test_a_label_outside_the_classes_shows_in_the_term():
    data = make_data(16)
    data["label"][5] = 9
    assert "the loss term 'loss', for example 5." in refusal(make_trainer(), data, steps=1)


def test_debug_nans_is_silent_on_a_healthy_model_and_stops_at_a_real_one(tmp_path):
    data = make_data(32)
    with jax.debug_nans(True):
        make_trainer(out=tmp_path).fit(data, epochs=1, val=data)
        trainer = make_trainer(out=tmp_path, tolerance=SKIPPING)
        assert trainer.fit(data, epochs=2)[-1]["skipped"] == 0 and np.isnan(trainer.scalars["batch_norm_momentum"])
        data["x"][9] = np.nan
        with pytest.raises(FloatingPointError, match="example 9"):
            trainer.fit(data, epochs=3)


def test_the_gradient_norm_is_logged_and_gives_way_to_the_users_names(tmp_path):
    def loss(model, batch):
        names = ("grad_norm", "kind", "examples_per_second")
        return toy.loss(model, batch)[0], {name: jnp.full(len(batch["x"]), 7) for name in names}

    data = make_data(16)
    norm = optax.tree.norm(nnx.grad(lambda model: toy.loss(model, data)[0].mean())(Net(dropout=0)))
    lines = []
    for name, fn in (("plain", toy.loss), ("named", loss)):
        make_trainer(Net(dropout=0), loss=fn, out=tmp_path / name).fit(data, steps=1, log_every=1)
        lines.append(json.loads((tmp_path / name / "metrics.jsonl").read_text().splitlines()[0]))
    assert lines[0]["grad_norm"] == pytest.approx(norm) == lines[1]["jaxpar/grad_norm"]
    assert [lines[1][name] for name in ("kind", "metric/kind", "grad_norm", "examples_per_second")] == [
        "train",
        7,
        7,
        7,
    ]
