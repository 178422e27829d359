"""A skipped step explains itself."""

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
from tests.toy import Net, make_data, make_trainer

ONE_NAN = """
import jaxpar
jaxpar.init()
from tests.core.test_skips import one_nan_pixel
one_nan_pixel(devices=None)
"""


class Files(list):
    def describe(self, index):
        return f"{index}.png"


def one_nan_pixel(**options):
    data = make_data(1000)
    data["x"][223, 4] = np.nan
    return make_trainer(batch_size=50, **options).fit(Files(toy.as_list(data)), epochs=1)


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


@pytest.mark.parametrize("strategy", ["sharded", "pmap", "fsdp"])
def test_masked_nan_targets(strategy, said):
    y = np.arange(64, dtype=np.float32)
    y[[3, 20, 40]] = np.nan

    def loss(params, batch):
        return jaxpar.Mean((params["w"] - batch["y"]) ** 2, ~jnp.isnan(batch["y"]))

    trainer = make_trainer({"w": 0.0}, loss=loss, devices=4, strategy=strategy)
    trainer.fit({"y": y, "unread": np.full(64, np.nan)}, epochs=1, shuffle=False)
    [warning] = said
    assert "'y' holds a NaN or an infinity in example 3. Replace such values before computing" in warning
    assert "unread" not in warning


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
def test_the_first_layer_is_named_in_either_direction(value, place, options, said):
    first = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    model, x = nnx.Sequential(first, Root(), nnx.Linear(1, 1, rngs=nnx.Rngs(0))), np.ones((13, 1))
    x[7] = value
    make_trainer(model, loss=lambda model, x: model(x), **options).fit(x, steps=1)
    [warning] = said
    assert f"It first appears in {place}" in warning and "for example 7." in warning and "layers/0/kernel" in warning
    assert ("layers/2/kernel" in warning) == (value < 0)


def test_a_nan_that_the_loss_replaces_does_not_take_the_blame(said):
    data = {"x": np.r_[np.ones(5), -1, np.ones(2)], "y": np.r_[np.nan, np.ones(7)]}
    make_trainer({"w": 1.0}, loss=lambda p, b: jnp.log(p["w"] * b["x"]) + jnp.nan_to_num(b["y"])).fit(data, steps=1)
    assert "for example 5." in said[0] and "'y'" not in said[0]


def test_a_label_outside_the_classes_shows_in_the_term(said):
    data = make_data(16)
    data["label"][5] = 9
    make_trainer().fit(data, steps=1)
    assert "the loss term 'loss', for example 5." in said[0]


def test_debug_nans_is_silent_on_a_healthy_model_and_stops_at_a_real_one(tmp_path):
    data = make_data(32)
    with jax.debug_nans(True):
        make_trainer(out=tmp_path).fit(data, epochs=1, val=data)
        trainer = make_trainer(out=tmp_path)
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
