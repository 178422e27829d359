import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from tests.toy import Net, assert_close, make_data, make_trainer, weights

RNGS = nnx.Rngs(0)


def in_own_pmap(x, valid, call):
    def per_device(x, valid):
        norm = jaxpar.nn.BatchNorm(1, momentum=0.0, axis_name="d", rngs=nnx.Rngs(0))
        call(norm, x[:, None], valid)
        return norm.mean[0], norm.var[0], jaxpar.parallel.global_mean(x, valid, "d")

    return np.array(jax.pmap(per_device, "d", devices=jax.devices()[: len(x)])(np.float32(x), np.array(valid, bool)))


def by_mask(norm, x, valid):
    norm(x, mask=valid[:, None])


def by_scope(norm, x, valid):
    with jaxpar.nn.batch_rows(valid, axis_name="d"):
        norm(x)


@pytest.mark.parametrize("call", [by_mask, by_scope])
def test_batch_norm_in_a_users_pmap_weighs_devices_by_their_rows(call):
    uneven = in_own_pmap([[0, 0, 0], [4, np.nan, np.nan]], [[1, 1, 1], [1, 0, 0]], call)
    np.testing.assert_allclose(uneven, [[1, 1], [3, 3], [1, 1]])
    one_empty = in_own_pmap(np.arange(10).reshape(5, 2), np.arange(10).reshape(5, 2) < 7, call)
    np.testing.assert_allclose(one_empty[:, -1], [3, 4, 3])


@pytest.mark.parametrize(
    "options", [{}, {"axis": 1}, {"use_fast_variance": False}, {"use_bias": False}, {"use_running_average": True}]
)
def test_batch_norm_alone_is_the_stock_layer(options):
    x = np.random.default_rng(0).normal(2, size=(5, 4, 4)).astype(np.float32)
    ours, stock = (kind(4, rngs=RNGS, **options) for kind in (jaxpar.nn.BatchNorm, nnx.BatchNorm))
    np.testing.assert_allclose(ours(x), stock(x), atol=1e-5)
    assert_close(ours, stock)


class Subclassed(nnx.BatchNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Attending(nnx.Module):
    def __init__(self, broadcast_dropout):
        self.attention = nnx.MultiHeadAttention(
            1, 3, dropout_rate=0.5, broadcast_dropout=broadcast_dropout, decode=False, rngs=nnx.Rngs(0)
        )

    def __call__(self, x):
        return self.attention(x.reshape(-1, 2, 3), mask=jnp.ones((1, 1, 2, 2), bool)).mean(1)


class Folded(nnx.Module):
    """Two frames per row, folded into the batch axis, through a subclassed norm."""

    def __init__(self):
        self.linear = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
        self.norm = Subclassed(3, rngs=RNGS)
        self.dropout = nnx.Dropout(0.5)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x.reshape(-1, 3)))).reshape(-1, 2, 3).mean(1)


class Rematerialised(Net):
    @nnx.remat
    def __call__(self, x):
        return super().__call__(x)


class Jitted(Net):
    @nnx.jit
    def __call__(self, x):
        return super().__call__(x)


@pytest.mark.slow
@pytest.mark.parametrize("build", [lambda: Attending(True), lambda: Attending(False), Folded, Rematerialised, Jitted])
def test_stock_layers_give_one_result_wherever_they_sit(build):
    one = make_trainer(build(), accumulate=2)
    many = make_trainer(build(), accumulate=2, devices=3, strategy="pmap")
    data = make_data(21)
    assert_close(many.fit(data, epochs=2, val=data), one.fit(data, epochs=2, val=data))
    assert_close(many.model, one.model)


class Draws(nnx.Module):
    """Two plain dropout layers, then two more stacked under `nnx.scan`."""

    def __init__(self):
        self.w = nnx.Param(jnp.ones(()))
        self.first, self.second = nnx.Dropout(0.25, rngs=nnx.Rngs(0)), nnx.Dropout(0.25, rngs=nnx.Rngs(0))
        self.stack = nnx.vmap(lambda key: nnx.Dropout(0.25, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0)))

    def __call__(self, x):
        stacked = nnx.scan(lambda layer, x: layer(x), in_axes=(0, None), out_axes=0)(self.stack, x)
        return jnp.stack([self.first(x), self.first(x), self.second(x), *stacked], axis=1)


def test_dropout_masks_differ_by_row_layer_call_and_step_and_keep_the_mean():
    def show(model, batch, ctx):
        own_place = jax.nn.one_hot(ctx.index, 2)[:, :, None, None]
        return 0 * model.w * batch["x"][:, 0], {"masks": jaxpar.metrics.Sum(own_place * model(batch["x"])[:, None])}

    trainer = make_trainer(Draws(), loss=show, batch_size=2, devices=2)
    history = trainer.fit({"x": np.ones((2, 100), np.float32)}, epochs=2)

    masks = np.array([[value for key, value in record.items() if key.startswith("masks/")] for record in history])
    assert len({mask.tobytes() for mask in masks.reshape(20, 100)}) == 20
    np.testing.assert_allclose(np.unique(masks), [0, 4 / 3], rtol=1e-6)
    assert masks.mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("strategy", ["sharded", "pmap"])
@pytest.mark.parametrize("any_present", [True, False])
def test_mask_rows_keeps_absent_regions_out_of_the_statistics(strategy, any_present):
    x = make_data(5)["x"].reshape(5, 3, 2)
    present = (x[..., 0] > 0) & any_present

    def regions(model, batch):
        with jaxpar.nn.mask_rows(batch["present"]):
            return jaxpar.Mean(model(batch["x"].reshape(-1, 2)).reshape(-1, 3, 2), batch["present"])

    trainer = make_trainer(nnx.BatchNorm(2, momentum=0.0, rngs=RNGS), loss=regions, devices=3, strategy=strategy)
    [record] = trainer.fit({"x": x, "present": present}, steps=1)

    assert record["skipped"] == 0
    np.testing.assert_allclose(trainer.model.mean[...], x[present].mean(0) if any_present else 0, atol=1e-6)
    np.testing.assert_allclose(trainer.model.var[...], x[present].var(0) if any_present else 1, atol=1e-6)


def test_a_pinned_part_stays_in_eval_mode_but_learns():
    model = Net()
    jaxpar.nn.pin_eval(model)
    trainer = make_trainer(model, batch_size=103)
    before = trainer.evaluate(make_data())["loss"]
    [record] = trainer.fit(make_data(), steps=1)

    assert record["loss"] == pytest.approx(before, abs=1e-6)
    assert not weights(trainer.model)["norm/mean"].any()
    assert weights(trainer.model)["norm/bias"].any()


def test_the_callers_model_is_left_intact_and_its_mode_is_ignored():
    model = Net()
    model.eval()
    trainer, other = make_trainer(model), make_trainer(Net())
    trainer.fit(make_data(), steps=2)
    other.fit(make_data(), steps=2)

    assert_close(model, Net(), atol=0)
    assert_close(trainer.model, other.model, atol=0)
    assert type(model.norm) is type(trainer.model.norm) is nnx.BatchNorm


@pytest.mark.parametrize("strategy", ["sharded", "pmap"])
def test_batch_norm_of_an_array_with_no_rows_is_the_stock_layer(strategy):
    table = make_data(16)["x"]

    def on_a_table(norm, batch):
        return (batch["x"] @ norm(table).T) ** 2

    stock = nnx.BatchNorm(6, momentum=0.5, rngs=RNGS)
    trainer = make_trainer(stock, loss=on_a_table, devices=4, strategy=strategy)
    [record] = trainer.fit(make_data(5), steps=1)
    assert record["loss"] == pytest.approx(float(on_a_table(stock, make_data(5)).mean()), rel=1e-5)
    assert_close(trainer.model.var[...], stock.var[...])


def test_a_constant_infinity_and_a_counter_in_the_model_are_fine():
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.bias, self.calls = jnp.array([0, 0, -jnp.inf]), nnx.Variable(0)

        def __call__(self, x):
            self.calls.set_value(self.calls.get_value() + 1)
            self.sow(nnx.Intermediate, "inputs", x)
            return super().__call__(x) + jnp.exp(self.bias)

    trainer = make_trainer(Counting(), optax.adam(0.1), ema=jaxpar.Ema(0.5))
    assert trainer.fit(make_data(), steps=3)[0]["skipped"] == 0
    assert trainer.model.calls.get_value() == 3
    assert trainer.ema_model.bias[2] == -np.inf
