"""The one rule: code that crosses rows gives plain JAX's result on the real rows, or is refused before any step."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpar
from tests import toy
from tests.toy import assert_close, in_order, make_trainer

KEY = jax.random.key(7)

# Each turns `[rows, 4]` into `[rows, 4]`.
CROSSING = {
    "centre": lambda h: h - h.mean(0),
    "standardise": lambda h: h / (1 + h.std()),
    "sort": lambda h: jnp.sort(h, 0),
    "rank": lambda h: h * h[:, :1].argsort(0).argsort(0) / 4,
    "roll": lambda h: h * jnp.roll(h, 1, 0),
    "difference": lambda h: jnp.concatenate([h[:1], jnp.diff(h, axis=0)]),
    "reverse": lambda h: h + h[::-1] / 2,
    "count of classes": lambda h: h / jnp.bincount(h.argmax(1), length=4)[h.argmax(1), None],
    "number of rows": lambda h: h * (len(h) + 1) ** -0.5,
    "short batches differ": lambda h: h if len(h) >= 8 else jnp.sin(h),
    "even batches differ": lambda h: h if len(h) % 2 else jnp.sin(h),
    "full batches differ": lambda h: jnp.sin(h) if len(h) == 8 else h,
    "attention": lambda h: jax.nn.softmax(h @ h.T) @ h,
    "column against vector": lambda h: h * jnp.tanh(h[:, :1] * h[:, 1]).mean(1, keepdims=True),
    "mixup": lambda h: 0.7 * h + 0.3 * h[jax.random.permutation(KEY, len(h))],
    "partner from the data": lambda h: h + h[h.argmax(1)],
    "noise from one key": lambda h: h + jax.random.normal(KEY, h.shape),
    "cox": lambda h: h - jax.lax.cumlogsumexp(h, 0),
    "first row": lambda h: h * h[0],
    "place": lambda h: h * jnp.cos(jnp.arange(len(h)))[:, None],
    "scan over rows": lambda h: jax.lax.scan(lambda c, row: (c / 2 + row, c + row), jnp.zeros(4), h)[1],
    "moving average": lambda h: jax.lax.reduce_window(h, 0.0, jax.lax.add, (2, 1), (1, 1), "SAME"),
    "scramble": lambda h: h.T.reshape(h.shape),
    "branch": lambda h: jax.lax.cond(h.sum() > 0, jnp.sin, jnp.cos, h),
}
APART = {
    "tanh": jnp.tanh,
    "own entry": lambda h: h * h[jnp.arange(len(h)), h.argmax(1), None],
    "two views": lambda h: sum(jnp.split(jnp.sin(jnp.concatenate([h, 2 * h])), 2)),
    "sort within": lambda h: jnp.sort(h, 1),
}
ENDINGS = {
    "per example": lambda h: h**2,
    "mean": lambda h: jnp.mean(h**2),
    "in-batch negatives": lambda h: -jnp.diagonal(jax.nn.log_softmax(h @ jnp.tanh(h).T)),
}
SETTINGS = {
    "sharded": {},
    "fsdp": {"strategy": "fsdp"},
    "pmap": {"strategy": "pmap"},
    "exact": {"exact": jaxpar.Exact(lanes=8)},
    "accumulate": {"accumulate": 2},
}
PARAMS = {"w": np.random.default_rng(0).normal(0, 0.5, size=(6, 4)).astype(np.float32)}


def plain(loss, x, steps):
    """`jax.grad` on one device: the weights after SGD, and each step's loss."""
    params, losses, step = PARAMS, [], jax.jit(jax.value_and_grad(lambda params, x: loss(params, x).mean()))
    for rows in steps:
        value, gradient = step(params, x[rows])
        params, losses = {"w": params["w"] - 0.1 * gradient["w"]}, [*losses, value]
    return params, losses


def assert_right_or_refused(names, ending, setting, devices, batch_size, length):
    def features(params, x):
        h = x @ params["w"]
        for name in names:
            h = (CROSSING | APART)[name](h)
        return h

    def loss(params, x):
        return ENDINGS[ending](features(params, x))

    x, steps = toy.make_data(length)["x"], in_order(length, batch_size)
    trainer = make_trainer(PARAMS, loss=loss, batch_size=batch_size, devices=devices, **SETTINGS[setting])
    if setting in ("exact", "accumulate") and (ending != "per example" or CROSSING.keys() & names):
        with pytest.raises(jaxpar.InputError, match=rf"test_crossing.py:\d+ .*{setting}="):
            trainer.fit(x, epochs=1)
        assert trainer.step == 0
        return
    [record] = trainer.fit(x, epochs=1, shuffle=False)
    params, losses = plain(loss, x, steps)
    assert_close(trainer.model, params, atol=1e-5 * max(np.abs(params["w"]).max(), 1))
    assert record["loss"] == pytest.approx(np.average(losses, weights=list(map(len, steps))), rel=1e-5)


def marks_of(seed):
    """The 15 seeds have every setting on every device count."""
    return () if seed < 5 else pytest.mark.slow


@pytest.mark.promise
@pytest.mark.parametrize("seed", [pytest.param(seed, marks=marks_of(seed)) for seed in range(15)])
def test_drawn_losses_agree_with_plain_jax_or_are_refused(seed):
    rng = np.random.default_rng(seed)
    names = [*rng.choice(list(CROSSING), rng.integers(3)), *rng.choice(list(APART), 1)]
    batch_size = int(rng.choice([8, 10]))
    setting, devices = list(SETTINGS)[seed % 5], (8, 3, 1)[seed % 3]
    length = batch_size + int(rng.integers(1, batch_size))
    assert_right_or_refused(rng.permutation(names), rng.choice(list(ENDINGS)), setting, devices, batch_size, length)


@pytest.mark.slow
@pytest.mark.parametrize("name", CROSSING)
def test_each_piece_alone_is_right(name):
    assert_right_or_refused([name], "per example", "sharded", 3, 8, 13)


@pytest.mark.parametrize("name", CROSSING)
def test_each_piece_alone_is_refused_where_rows_are_divided(name):
    assert_right_or_refused([name], "per example", ("exact", "accumulate")[len(name) % 2], 1, 8, 13)


def centred(params, x):
    return CROSSING["centre"](x @ params["w"])


def contrastive(params, x):
    return ENDINGS["in-batch negatives"](centred(params, x)).mean()


@pytest.mark.promise
@pytest.mark.parametrize("setting", ["pmap", "accumulate"])
def test_evaluate_and_predict_see_each_batchs_real_rows(setting):
    x, steps = toy.make_data(13)["x"], in_order(13, 8)
    loss = lambda params, x: (contrastive(params, x), {"largest": x.max()})  # noqa: E731
    trainer = make_trainer(PARAMS, loss=loss, batch_size=8, devices=3, **SETTINGS[setting])
    by_row = np.average([[contrastive(PARAMS, x[rows]), x[rows].max()] for rows in steps], 0, [8, 5])
    assert trainer.evaluate(x) == pytest.approx({"loss": by_row[0], "largest": by_row[1], "examples": 13}, rel=1e-5)
    assert_close(trainer.predict(x, centred), np.concatenate([centred(PARAMS, x[rows]) for rows in steps]))


def test_your_own_loop_and_an_unmasked_gather():
    def loss(params, x, ctx):
        h = x @ params["w"]
        return jax.nn.logsumexp(h @ ctx.gather(h).T, 1)

    x, trainer = toy.make_data(13)["x"], make_trainer(PARAMS, loss=loss, batch_size=8, devices=4, strategy="pmap")
    for batch in trainer.batches(x, shuffle=False):
        trainer.state, _ = trainer.train_step(trainer.state, batch)
    whole = types.SimpleNamespace(gather=lambda h: h)
    assert_close(trainer.model, plain(lambda params, x: loss(params, x, whole), x, in_order(13, 8))[0])


class Codebook(nnx.Module):
    def __init__(self):
        self.w, self.mean, self.rngs = nnx.Param(PARAMS["w"]), nnx.Variable(jnp.zeros(6)), nnx.Rngs(0)

    def loss(self, x):
        self.mean[...] = self.mean[...] / 2 + x.mean(0)
        return ((x + self.rngs.normal(x.shape)) @ self.w[...]) ** 2


class Damaged(list):
    def __getitem__(self, index):
        if index in (2, 8, 9, 10, 11, 12, 13, 14, 15):
            raise OSError("damaged")
        return super().__getitem__(index)


def test_variables_and_noise_come_from_the_readable_rows_on_any_topology():
    x, models = toy.make_data(19)["x"], []
    for options in ({}, {"devices": 3, "strategy": "pmap"}):
        tolerance = jaxpar.Tolerance(unreadable_examples=9)
        trainer = make_trainer(Codebook(), loss=Codebook.loss, batch_size=8, tolerance=tolerance, **options)
        trainer.fit(Damaged(x), epochs=1, shuffle=False)
        models.append(trainer.model)
    assert_close(*models)
    assert_close(models[1].mean[...], np.delete(x[:8], 2, 0).mean(0) / 2 + x[16:].mean(0))


def test_a_function_for_one_batch_size_is_right_on_full_batches_and_refused_ahead_of_a_short_one():
    def pairs(params, x):
        return jnp.prod((x @ params["w"]).reshape(4, 2, 4), 1)

    x, trainer = toy.make_data(19)["x"], make_trainer(PARAMS, loss=pairs, batch_size=8, devices=3, strategy="pmap")
    with pytest.raises(jaxpar.InputError, match=r"reshape\(4, 2, 4\).* batch of 3 .* drop_last=True"):
        trainer.fit(x, epochs=1)
    assert trainer.step == 0
    trainer.fit(x, epochs=1, shuffle=False, drop_last=True)
    assert_close(trainer.model, plain(pairs, x, in_order(16, 8))[0])


def summed_in_a_scan(ctx, n):
    return jax.lax.scan(lambda total, _: (total + ctx.sum(n).astype(float), None), 0.0, length=1)[0]


@pytest.mark.parametrize(
    ("add", "setting"),
    [
        (summed_in_a_scan, "fsdp"),
        (lambda ctx, n: jax.vmap(ctx.sum)(n[None])[0], "pmap"),
        pytest.param(summed_in_a_scan, "exact", marks=pytest.mark.slow),
        pytest.param(lambda ctx, n: ctx.sum(n), "sharded", marks=pytest.mark.slow),
    ],
)
def test_an_integer_sum_that_wraps_is_an_error_wherever_it_is(add, setting):
    def loss(params, n, ctx):
        return 0 * params["w"] * n + add(ctx, n), {"count": jaxpar.metrics.Sum(n > 0)}

    def output(params, n, ctx):
        return 0 * n + add(ctx, n)

    trainer = make_trainer({"w": 1.0}, loss=loss, devices=2, **SETTINGS[setting])
    small, large = (np.full(16, value, np.int32) for value in (2**20, 300_000_000))
    [record] = trainer.fit(small, steps=1)
    assert (record["loss"], record["count"], trainer.predict(small, output)[0]) == (2**24, 16, 2**24)
    for action in (lambda: trainer.fit(large, steps=2), lambda: trainer.predict(large, output)):
        with pytest.raises(jaxpar.InputError, match=r"ctx\.sum'? met .*beyond 32 bits"):
            action()


def test_a_gradient_penalty_through_a_batch_norm_leaves_the_padding_out():
    def loss(model, x):
        return nnx.grad(lambda model, x: (model(x) ** 3).sum(), argnums=1)(model, x) ** 2

    x, trainer = toy.make_data(11)["x"], make_trainer(toy.Net(dropout=0), loss=loss, devices=2)
    assert trainer.fit(x, steps=1)[0]["loss"] == pytest.approx(
        float(nnx.jit(loss)(toy.Net(dropout=0), x).mean()), rel=1e-4
    )
