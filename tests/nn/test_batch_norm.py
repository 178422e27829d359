"""A batch norm's statistics are precise far from 0, and stay as they are where the user has frozen them."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxpar
from tests.toy import Net, assert_close, make_data, make_trainer, weights

# 1002 and 1024 lie where the leading bits of the values change.
MEANS = np.array([1000, 1002, 1024, -1448.15, 0])


def far_from_zero(*shape):
    return np.random.default_rng(0).normal(MEANS, 0.1, (*shape, len(MEANS))).astype(np.float32)


def by_hand(x):
    x = x.astype(np.float64)
    var = x.reshape(-1, len(MEANS)).var(0)
    return var, (x - x.reshape(-1, len(MEANS)).mean(0)) / np.sqrt(var + 1e-5)


def norm_of(kind):
    """The model, how to call it, and how to read its variance."""
    if kind == "linen":
        norm = linen.BatchNorm(use_running_average=False, momentum=0.0)
        bound = norm.bind(norm.init(jax.random.key(0), MEANS[None]))
        return bound, lambda model, x: (model(x),), lambda model: model.variables["batch_stats"]["var"]
    if kind == "equinox":
        pair = eqx.nn.make_with_state(eqx.nn.BatchNorm)(len(MEANS), "rows", momentum=0.0, mode="batch")

        def call(pair, x):
            return jax.vmap(pair[0], (0, None), (0, None), axis_name="rows")(x, pair[1])

        return pair, call, lambda pair: pair[1].get(pair[0].batch_state_index)[1]
    norm = nnx.BatchNorm(len(MEANS), momentum=0.0, rngs=nnx.Rngs(0))
    mask = np.array(True) if kind == "masked" else None
    return norm, lambda model, x: (model(x, mask=mask),), lambda model: model.var[...]


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        pytest.param("nnx", (13,), {"devices": 1}, marks=pytest.mark.slow),
        ("nnx", (13, 40, 9), {"devices": 3}),
        ("nnx", (5,), {"devices": 8, "strategy": "pmap"}),
        pytest.param(
            "nnx", (20_000,), {"devices": 2, "strategy": "fsdp", "batch_size": 20_000}, marks=pytest.mark.slow
        ),
        pytest.param("nnx", (13, 3), {"devices": 3, "exact": jaxpar.Exact(4)}, marks=pytest.mark.slow),
        pytest.param("masked", (13, 3), {"devices": 3, "strategy": "pmap"}, marks=pytest.mark.slow),
        pytest.param("linen", (13,), {"devices": 3}, marks=pytest.mark.slow),
        pytest.param("equinox", (13,), {"devices": 3}, marks=pytest.mark.slow),
    ],
)
def test_the_first_step_is_right_at_a_mean_of_10000_deviations(kind, shape, options):
    (model, call, variance_of), x = norm_of(kind), far_from_zero(*shape)
    var, y = by_hand(x)

    def squared_error(model, batch):
        output, *state = call(model, batch["x"])
        return (output - batch["y"]) ** 2, {}, *state

    trainer = make_trainer(model, loss=squared_error, **options)
    [record] = trainer.fit({"x": x, "y": y.astype(np.float32)}, steps=1)
    np.testing.assert_allclose(variance_of(trainer.model), var, rtol=2e-3)
    assert record["loss"] < 1e-3**2


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["sharded", "pmap"])
def test_and_so_are_its_gradients(strategy):
    x = far_from_zero(13)
    var, y = by_hand(x)
    pull = np.random.default_rng(1).normal(size=x.shape)

    def loss(model, batch):
        return (model.norm(batch["x"] + model.nudge[...][batch["row"]]) * batch["pull"]).sum(1)

    model = nnx.Dict(norm=norm_of("nnx")[0], nudge=nnx.Param(np.zeros_like(x)))
    trainer = make_trainer(model, optax.sgd(-1), loss, devices=3, strategy=strategy)
    trainer.fit({"x": x, "pull": pull, "row": np.arange(13)}, steps=1)
    of_input = (pull - pull.mean(0) - y * (pull * y).mean(0)) / np.sqrt(var + 1e-5) / 13
    assert_close(trainer.model.norm.scale[...] - 1, (pull * y).mean(0), atol=2e-3)
    assert_close(trainer.model.nudge[...], of_input, atol=5e-3 * np.abs(of_input).max())


def plain_net():
    model = Net()
    model.norm = nnx.BatchNorm(8, use_scale=False, use_bias=False, rngs=nnx.Rngs(0))
    return model


@pytest.mark.parametrize(
    ("build", "is_eval", "trainable", "stays"),
    [
        (Net, True, "head", True),
        pytest.param(Net, False, "head", False, marks=pytest.mark.slow),
        pytest.param(Net, True, ["head", "*/bias"], False, marks=pytest.mark.slow),
        pytest.param(plain_net, True, nnx.PathContains("head"), True, marks=pytest.mark.slow),
        pytest.param(plain_net, True, ["head", "norm"], False, marks=pytest.mark.slow),
        pytest.param(plain_net, True, None, False, marks=pytest.mark.slow),
    ],
)
def test_a_norm_in_eval_mode_that_does_not_learn_keeps_its_statistics(build, is_eval, trainable, stays, said):
    model, data = build(), make_data(16)
    model.dropout.rate = 0.0
    model.set_attributes(use_running_average=is_eval)
    trainer = make_trainer(model, trainable=trainable, devices=3)
    before = trainer.evaluate(data)["loss"]
    [record] = trainer.fit(data, steps=1)

    assert (record["loss"] == pytest.approx(before, abs=1e-6)) == stays
    assert weights(trainer.model)["norm/mean"].any() != stays and not said


@pytest.mark.slow
def test_so_do_those_of_linen_and_equinox():
    x, norm = make_data(16)["x"], linen.BatchNorm(use_running_average=True)
    bound = norm.bind(norm.init(jax.random.key(0), x))
    pair, call, _ = norm_of("equinox")
    pair = eqx.nn.inference_mode(pair[0]), pair[1]
    for trainer in (
        make_trainer(bound, loss=lambda model, x: model(x), trainable="bias"),
        make_trainer(pair, loss=lambda pair, x: call(pair, x[:, :5]), trainable="0/bias"),
    ):
        before = jax.tree.map(np.array, trainer.state.stats)
        trainer.fit(x, steps=1)
        assert_close(trainer.state.stats, before, atol=0)
