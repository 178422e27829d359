"""The step knows which axis is the batch: under `vmap`, time-major, folded, or beside an axis of the same length."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpar
from tests.toy import assert_close, make_trainer, weights

WIDTH = 4


def sequences(rows, positions):
    return np.random.default_rng(0).normal(1, size=(rows, positions, WIDTH)).astype(np.float32)


class Block(nnx.Module):
    def __init__(self, dropout=0.25, axis_name=None, attends=False):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, momentum=0.5, axis_name=axis_name, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        options = {"dropout_rate": dropout, "broadcast_dropout": False, "decode": False}
        self.attention = nnx.MultiHeadAttention(1, WIDTH, rngs=rngs, **options) if attends else None

    def __call__(self, x, key=None):
        rngs = None if key is None else nnx.Rngs(dropout=key)
        x = self.dropout(jnp.tanh(self.norm(self.linear(x))), rngs=rngs)
        return x + self.attention(x[..., None, :].repeat(2, -2), rngs=rngs)[..., 0, :] if self.attention else x


def swap(x):
    return x.swapaxes(0, 1)


# Each runs a block on `[rows, positions, width]`, with the rows somewhere else.
ARRANGEMENTS = {
    "plain": lambda run, m, x, ctx: run(m, x),
    "time-major": lambda run, m, x, ctx: swap(run(m, swap(x))),
    "folded": lambda run, m, x, ctx: run(m, x.reshape(-1, WIDTH)).reshape(x.shape),
    "folded time-major": lambda run, m, x, ctx: swap(run(m, swap(x).reshape(-1, WIDTH)).reshape(swap(x).shape)),
    "two views": lambda run, m, x, ctx: sum(jnp.split(run(m, jnp.concatenate([x, x * x])), 2)),
    "joined with its input": lambda run, m, x, ctx: jnp.split(run(m, jnp.concatenate([x, run(m, x)])), 2)[1],
    "gathered views": lambda run, m, x, ctx: run(m, jnp.concatenate(ctx.gather([x, x])))[ctx.index],
    "nnx.vmap": lambda run, m, x, ctx: nnx.vmap(run, in_axes=(None, 0), axis_name="rows")(m, x),
    "nnx.vmap over frames": lambda run, m, x, ctx: nnx.vmap(run, in_axes=(None, 0), axis_name="rows")(
        m, x.reshape(-1, WIDTH)
    ).reshape(x.shape),
    "jax.vmap": lambda run, m, x, ctx: jax.vmap(m, axis_name="rows")(x, ctx.keys),
    "jax.vmap with no key": lambda run, m, x, ctx: jax.vmap(m, axis_name="rows")(x),
    "gathered": lambda run, m, x, ctx: run(m, ctx.gather(x))[ctx.index],
}
WRAPPERS = {
    "bare": lambda m, x: m(x),
    "remat": lambda m, x: nnx.remat(lambda m, x: m(x))(m, x),
    "scan": lambda m, x: nnx.scan(lambda both, _: ((both[0], both[0](both[1])), None), length=2)((m, x), None)[0][1],
}


def loss_of(arrangement, wrapper="bare", time_major_term=False):
    def loss(model, x, ctx):
        error = (ARRANGEMENTS[arrangement](WRAPPERS[wrapper], model, x, ctx) - x) ** 2
        return swap(error) if time_major_term else error

    return loss


def trained(model, loss, data, shuffle=True, **options):
    trainer = make_trainer(model, loss=loss, **options)
    history = trainer.fit(data, epochs=1, shuffle=shuffle)
    return weights(trainer.model), history


@pytest.mark.parametrize(
    "arrangement", [name for name in ARRANGEMENTS if name not in ("two views", "joined with its input")]
)
def test_batch_norm_sees_the_real_rows_wherever_they_are(arrangement, said):
    x, model = sequences(5, 2), Block(dropout=0, axis_name="rows")
    ours, _ = trained(model, loss_of(arrangement), x, batch_size=8, devices=4, strategy="pmap")

    stock = Block(dropout=0)
    nnx.Optimizer(stock, optax.sgd(0.1), wrt=nnx.Param).update(
        stock, nnx.grad(lambda m: ((m(x) - x) ** 2).mean())(stock)
    )
    assert_close(ours, weights(stock))
    assert not said


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [16, pytest.param(12, marks=pytest.mark.slow)])
def test_a_one_example_model_under_vmap_has_one_result_at_any_size(batch_size, said):
    def run(**options):
        return trained(
            Block(axis_name="rows"), loss_of("jax.vmap"), sequences(21, 16), batch_size=batch_size, **options
        )

    one = run()
    for strategy in ("sharded", "pmap", "fsdp"):
        assert_close(run(devices=4, strategy=strategy), one)
    assert not said


def assert_one_result(arrangement, wrapper, batch_size, positions, attends, time_major_term):
    def run(**options):
        loss, data = loss_of(arrangement, wrapper, time_major_term), sequences(batch_size + 3, positions or batch_size)
        return trained(Block(axis_name="rows", attends=attends), loss, data, batch_size=batch_size, **options)

    one = run()
    for strategy in ("sharded", "pmap"):
        assert_close(run(devices=4, strategy=strategy), one)


@pytest.mark.slow
def test_sites_of_one_layer_keep_their_own_layouts():
    assert_one_result("joined with its input", "bare", 6, 1, attends=False, time_major_term=False)


MODELS = {
    "wrapper": st.sampled_from(list(WRAPPERS)),
    "batch_size": st.sampled_from([4, 6, 8]),
    "positions": st.sampled_from([None, 1, 2, 3]),  # None is as many as the batch has rows.
    "attends": st.booleans(),
    "time_major_term": st.booleans(),
}


@pytest.mark.slow
@settings(max_examples=4)
@given(arrangement=st.sampled_from(list(ARRANGEMENTS)), **MODELS)
def test_drawn_models_have_one_result(**drawn):
    assert_one_result(**drawn)


@pytest.mark.parametrize("arrangement", ["time-major", "two views", "jax.vmap with no key", "nnx.vmap over frames"])
def test_dropout_masks_differ_by_row_and_do_not_depend_on_devices(arrangement):
    class Dropping(nnx.Dropout):
        def __call__(self, x):
            return super().__call__(x)

    def loss(model, x, ctx):
        dropped = ARRANGEMENTS[arrangement](lambda m, x: m(x), model.drop, x, ctx)
        return 0 * model.w * x, {
            "mask": jaxpar.metrics.Sum(jax.nn.one_hot(ctx.index, 8)[..., None, None] * dropped[:, None])
        }

    def masks(**options):
        model = nnx.Dict(w=nnx.Param(0.0), drop=Dropping(0.5, rngs=nnx.Rngs(0)))
        [record] = make_trainer(model, loss=loss, batch_size=8, **options).fit(np.ones((7, 8, WIDTH)), steps=1)
        return np.reshape([value for name, value in record.items() if name.startswith("mask")], (8, -1))[:7]

    one = masks()
    assert len({mask.tobytes() for mask in one}) == 7
    np.testing.assert_array_equal(masks(devices=4, strategy="pmap"), one)


def test_dropout_masks_differ_inside_a_row_under_a_second_vmap():
    def loss(model, x):
        return 0 * model.w * x, {"spread": jax.vmap(jax.vmap(model.drop))(x).std(1)}

    model = nnx.Dict(w=nnx.Param(0.0), drop=nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    assert make_trainer(model, loss=loss).fit(np.ones((16, 32, 4)), steps=1)[0]["spread"] > 0.9


@pytest.mark.parametrize(("devices", "strategy"), [(1, "sharded"), (4, "pmap"), (3, "fsdp")])
@pytest.mark.parametrize("fold", [False, True])
def test_a_time_major_term_is_the_mean_of_the_real_rows(devices, strategy, fold):
    def loss(params, x):
        term = params["w"] * swap(x)
        return term.ravel() if fold else term, {"top": jaxpar.metrics.top_k(swap(x), jnp.zeros(swap(x).shape[:2], int))}

    x = sequences(5, 16)
    scores = make_trainer({"w": 1.0}, loss=loss, devices=devices, strategy=strategy).evaluate(x)
    assert scores == pytest.approx({"loss": x.mean(), "top": (x.argmax(-1) == 0).mean(), "examples": 5})


@pytest.mark.parametrize("strategy", ["sharded", "pmap"])
def test_arrays_without_local_rows_count_once(strategy):
    def loss(params, x, ctx):
        return {"weights": params["w"] ** 2, "gathered": jnp.concatenate(ctx.gather([x, 3 * x]))}, {
            "sum": jaxpar.metrics.Sum(ctx.gather(x))
        }

    w, x = np.arange(16.0), np.arange(5.0)
    scores = make_trainer({"w": w}, loss=loss, devices=4, strategy=strategy).evaluate(x)
    assert (scores["weights"], scores["gathered"], scores["sum"]) == ((w**2).mean(), 4, 10)


@pytest.mark.parametrize("splits", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_linen_under_its_own_vmap(splits, said):
    class One(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.BatchNorm(use_running_average=False, axis_name="rows")(linen.Dense(WIDTH)(x))
            return linen.Dropout(0.25, deterministic=False)(x)

    shared = {"params": None, "batch_stats": None}
    module = linen.vmap(One, variable_axes=shared, split_rngs={"params": False, "dropout": splits}, axis_name="rows")()
    x = sequences(11, 8)
    model = module.bind(module.init({"params": jax.random.key(0), "dropout": jax.random.key(0)}, x))
    results = []
    for options in ({}, {"devices": 4, "strategy": "pmap"}):
        trainer = make_trainer(model, loss=lambda model, x: (model(x) - x) ** 2, batch_size=8, **options)
        results.append((trainer.fit(x, epochs=1), trainer.model.variables))
    assert_close(*results)
    assert not said


@pytest.mark.parametrize("batch_size", [16, 12])
@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda m, x, ctx: (m(x), {"sum": jaxpar.metrics.Sum(swap(x))}), "'sum' has shape .* leading axis isn't"),
        (lambda m, x, ctx: m(x) + ctx.gather(swap(x)).sum(), "ctx.gather has shape"),
        (lambda m, x, ctx: m(x) + ctx.sum(swap(x)).sum(), "ctx.sum has shape"),
        (lambda m, x, ctx: jax.vmap(m)(x), "give the vmap and the layer the same axis_name"),
    ],
)
def test_what_cannot_be_right_is_refused_at_every_size(action, message, batch_size):
    with pytest.raises(jaxpar.InputError, match=message):
        make_trainer(Block(), loss=action, batch_size=batch_size).fit(sequences(16, 16), steps=1)


def test_a_time_major_prediction_is_refused():
    with pytest.raises(jaxpar.InputError, match="one row per example"):
        make_trainer(Block()).predict(sequences(16, 16), lambda model, x: swap(model(x)))


@pytest.mark.parametrize(
    "term",
    [
        lambda x: jnp.concatenate([x, 2 * x])[:8],
        lambda x: jnp.concatenate([x[:, 0], x.ravel()]),
        lambda x: x[1:] - x[:-1],
        lambda x: x[:, :1] * x[:, 1],
        lambda x: x.max(0),
    ],
)
def test_a_term_whose_rows_cannot_be_followed_is_the_mean_of_its_entries(term):
    x = sequences(5, 1)[:, 0]
    trainer = make_trainer({"w": 1.0}, loss=lambda params, x: params["w"] * term(x), devices=3, strategy="pmap")
    assert trainer.evaluate(x)["loss"] == pytest.approx(float(term(x).mean()), rel=1e-5)


@pytest.mark.parametrize(
    "join",
    [
        lambda x: jnp.concatenate([x[:, 0], x.reshape(-1, WIDTH)]),
        pytest.param(lambda x: jnp.concatenate([x[:, 0], jnp.ones((3, WIDTH))]), marks=pytest.mark.slow),
        pytest.param(lambda x: x[1:, 0], marks=pytest.mark.slow),
    ],
)
def test_batches_that_are_joined_before_a_batch_norm_give_stock_statistics(join):
    x, stock = sequences(5, 2), Block(dropout=0)
    ours, _ = trained(Block(dropout=0), lambda m, x: m(join(x)) ** 3, x, batch_size=8, devices=3, shuffle=False)
    nnx.Optimizer(stock, optax.sgd(0.1), wrt=nnx.Param).update(
        stock, nnx.grad(lambda m: (m(join(x)) ** 3).mean())(stock)
    )
    assert_close(ours, weights(stock))


def test_a_mapped_batch_norm_in_a_model_that_fits_one_batch_size():
    x, stock = sequences(6, 1), Block(dropout=0)

    def loss(model, x):
        return jax.vmap(model, axis_name="rows")(x.reshape(6, WIDTH)) ** 3

    ours, _ = trained(Block(dropout=0, axis_name="rows"), loss, x, batch_size=6, devices=4, strategy="pmap")
    nnx.Optimizer(stock, optax.sgd(0.1), wrt=nnx.Param).update(stock, nnx.grad(lambda m: (m(x) ** 3).mean())(stock))
    assert_close(ours, weights(stock))
