"""What `fit` warns of from a trace alone: state that isn't kept alike, draws that repeat, and rows that are mixed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from tests import toy
from tests.toy import Net, make_data, make_trainer

DATA = make_data(20)


class Stateful(Net):
    def __init__(self):
        super().__init__()
        self.counts, self.teacher, self.rngs = nnx.Variable(jnp.zeros(6)), nnx.Param(jnp.zeros(3)), nnx.Rngs(1)


def traced(extra, model=None, **options):
    """Traces the train step, with `extra(model, x, ctx)` in place of the input."""

    def loss(model, batch, ctx):
        x = extra(model, batch["x"], ctx)
        return toy.loss(model, {**batch, "x": batch["x"] if x is None else x})

    trainer = make_trainer(model or Stateful(), loss=loss, **{"trainable": ["hidden", "norm", "head"], **options})
    trainer.train_step.trace(trainer.state, next(trainer.batches(DATA)))
    return trainer


def count_locally(model, x, ctx):
    model.counts[...] += (x > 0).sum(0)


def count_rows(model, x, ctx):
    model.counts[...] += len(x)


def count_globally(model, x, ctx):
    model.counts[...] += ctx.sum(x > 0)


def reset(model):
    model.counts[...] = jnp.zeros(6)


def teach(model, x, ctx):
    model.teacher[...] = 0.9 * model.teacher[...] + 0.1 * model.head.bias[...]


def by_row(model, x, ctx):
    return x + jax.vmap(lambda key: jax.random.normal(key, (6,)))(ctx.keys)


FAULTS = {
    "a variable set from the batch": (count_locally, {}, ["counts", "ctx.sum"]),
    "a teacher written by the loss": (teach, {}, ["teacher", "after_step"]),
    "a variable under accumulate": (count_globally, {"accumulate": 4}, ["counts 4 times", "after_step"]),
    "gather under accumulate": (lambda m, x, ctx: x - ctx.gather(x)[0], {"accumulate": 4}, ["1/4 of the batch"]),
    "noise from Rngs": (lambda m, x, ctx: x + m.rngs.normal(x.shape), {}, ["ctx.keys"]),
    "noise from ctx.key": (lambda m, x, ctx: x * jax.random.gamma(ctx.key, 1.0, (len(x), 1)), {}, ["ctx.keys"]),
    "keys split by local row": (
        lambda m, x, ctx: x + jax.vmap(jax.random.normal)(jax.random.split(ctx.key, len(x)))[:, None],
        {},
        ["ctx.keys"],
    ),
    "noise inside a scan": (
        lambda m, x, ctx: jax.lax.fori_loop(0, 2, lambda _, x: x + jax.random.normal(ctx.key, x.shape), x),
        {},
        ["ctx.keys"],
    ),
    "a mean over the batch": (lambda m, x, ctx: x - x.mean(0), {}, ["'loss' combines rows", "ctx.mean"]),
    "a column against a vector": (lambda m, x, ctx: (x[:, :1] - x[:, 0])[:, :6], {}, ["combines rows"]),
    "mixup with the reversed batch": (lambda m, x, ctx: x + x[::-1], {}, ["combines rows"]),
    "negatives by a roll": (lambda m, x, ctx: x + jnp.roll(x, 1, 0), {}, ["combines rows"]),
    "counts of the classes": (lambda m, x, ctx: x / jnp.bincount(x.argmax(1), length=6), {}, ["combines rows"]),
    "the number of rows": (lambda m, x, ctx: x / len(x), {}, ["combines rows"]),
    "the first row": (lambda m, x, ctx: x - x[0], {}, ["combines rows"]),
    "the largest row": (lambda m, x, ctx: x / jax.lax.top_k(x[:, 0], 1)[0], {}, ["combines rows"]),
    "a scan over rows": (lambda m, x, ctx: jax.lax.scan(lambda c, r: (c + r, c), jnp.zeros(6), x)[1], {}, ["combines"]),
    "the first rows": (lambda m, x, ctx: x * (jnp.arange(len(x)) < 3)[:, None], {}, ["ctx.index"]),
    "noise from NumPy": (lambda m, x, ctx: x + np.random.default_rng(0).random(x.shape), {}, ["ctx.keys"]),
    "a count of the rows": (count_rows, {}, ["counts", "ctx.sum"]),
    "rows attending to rows": (lambda m, x, ctx: nnx.softmax(x @ x.T) @ x, {}, ["along the batch axis"]),
}


@pytest.mark.parametrize("strategy", ["pmap", *(pytest.param(s, marks=pytest.mark.slow) for s in ("sharded", "fsdp"))])
@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_gets_one_warning_that_names_the_fix(case, strategy, said):
    extra, options, words = FAULTS[case]
    traced(extra, devices=2, strategy=strategy, **options)
    [warning] = said
    assert all(word in warning for word in words)


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        (count_globally, {}),
        (count_globally, {"accumulate": 4, "after_step": reset}),
        (by_row, {"accumulate": 4}),
        (lambda m, x, ctx: x + jax.random.normal(ctx.key, (6,)), {}),
        (lambda m, x, ctx: ctx.gather(x)[jax.random.permutation(ctx.key, len(ctx.gather(x)))][ctx.index], {}),
        (lambda m, x, ctx: x - ctx.mean(x), {}),
        (lambda m, x, ctx: jnp.asarray(x).at[np.arange(len(x)), x.argmax(1)].set(np.ones(len(x))), {}),
        (lambda m, x, ctx: jnp.take_along_axis(x, x.argsort(1), 1) + jax.vmap(jnp.roll)(x, x.argmax(1)), {}),
        (lambda m, x, ctx: jax.nn.one_hot(ctx.index, 16) @ ctx.gather(x), {}),
        (lambda m, x, ctx: x * x[jnp.arange(len(x)), x.argmax(1), None], {}),
        (lambda m, x, ctx: jax.lax.map(jnp.sin, x, batch_size=3), {}),
        (lambda m, x, ctx: jax.grad(lambda x: m.dropout(x).sum())(x), {}),
        (lambda m, x, ctx: jax.lax.cond(jnp.any(x > 9), lambda: x.clip(max=9), lambda: x), {}),
        (lambda m, x, ctx: jax.grad(lambda x: m.hidden(x).sum())(x), {}),
        (lambda m, x, ctx: nnx.remat(lambda m, x: x + m.teacher[0])(m, x), {"precision": "bfloat16"}),
        (lambda m, x, ctx: nnx.scan(lambda c, _: ((c[0], c[1] + 1), None), length=2)((m, x), None)[0][1], {}),
    ],
)
def test_right_code_gets_none(extra, options, said):
    traced(extra, devices=4, strategy="pmap", **options)
    assert not said


def test_fit_and_evaluate_say_each_thing_once_and_the_check_compiles_nothing(said, caplog):
    trainer = make_trainer(loss=lambda m, b, ctx: toy.loss(m, {**b, "x": ctx.gather(b["x"])[ctx.index]}), accumulate=4)
    with jax.log_compiles():
        trainer.evaluate(DATA)
    assert len(said) == 1 and caplog.text.count("Finished XLA compilation") <= 1
    trainer.fit(DATA, epochs=2, val=DATA)
    assert len(said) == 1


def test_weights_that_count_the_batch_are_seen_and_spectral_norm_is_not_a_lost_write(said):
    def loss(model, batch):
        return jaxpar.Mean(model(batch["x"]), 1 / jax.nn.one_hot(batch["label"], 3).sum(0)[batch["label"]])

    trainer = make_trainer(nnx.SpectralNorm(nnx.Linear(6, 3, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0)), loss=loss)
    trainer.train_step.trace(trainer.state, next(trainer.batches(DATA)))
    assert len(said) == 1 and "combines rows" in said[0]


def test_statistics_that_a_plain_transform_loses(said):
    trainer = make_trainer(loss=lambda model, batch: jax.checkpoint(toy.loss)(model, batch))
    trainer.train_step.trace(trainer.state, next(trainer.batches(DATA)))
    [warning] = said
    assert "norm/mean" in warning and "nnx.remat" in warning


@pytest.mark.parametrize("pinned", [False, True])
def test_a_frozen_batch_norm_in_eval_mode(pinned, said):
    model = Net()
    model.eval()
    traced(lambda *_: None, jaxpar.nn.pin_eval(model) if pinned else model, trainable="head")
    assert len(said) == (not pinned) and all("norm/mean" in each and "pin_eval" in each for each in said)


@pytest.mark.parametrize(("mean", "fast", "warns"), [(1000, True, True), (1000, False, False), (3, True, False)])
@pytest.mark.parametrize("strategy", ["sharded", "pmap"])
def test_a_variance_that_rounding_ruins(mean, fast, warns, strategy, said):
    x = np.random.default_rng(0).normal(mean, 0.1, size=(32, 2)).astype(np.float32)
    norm = nnx.BatchNorm(2, use_fast_variance=fast, rngs=nnx.Rngs(0))
    trainer = make_trainer(norm, loss=lambda model, x: model(x), batch_size=32, devices=2, strategy=strategy)
    trainer.fit(x, epochs=3)
    assert len(said) == warns and all("use_fast_variance" in each for each in said)
    if not warns:
        np.testing.assert_allclose((trainer.model.var[...] - 0.99**3) / (1 - 0.99**3), x.var(0, np.float64), rtol=0.02)


def test_predict_takes_a_seed_for_keys_and_transforms(tmp_path):
    def draw(model, batch, ctx):
        return {"key": jax.vmap(jax.random.uniform)(ctx.keys), "x": batch["x"]}

    data = jaxpar.data.map(DATA, toy.jitter)
    trainer, other = make_trainer(devices=2, strategy="pmap"), make_trainer(seed=2**31 + 5)
    own, seeded = trainer.predict(data, draw), trainer.predict(data, draw, seed=2**31 + 5, out=tmp_path).arrays
    toy.assert_close(seeded, other.predict(data, draw), atol=0)
    assert all((own[name] != seeded[name]).all() for name in own)
    with pytest.raises(jaxpar.InputError, match="other seed"):
        trainer.predict(data, draw, out=tmp_path)


@pytest.mark.parametrize("strategy", ["sharded", "fsdp"])
def test_a_schedule_free_optimizer_is_judged_by_its_evaluation_weights(strategy, tmp_path):
    optimizer, x = optax.contrib.schedule_free_sgd(0.1), np.arange(8, dtype=np.float32)
    params = {"w": jnp.zeros(2)}
    trainer = make_trainer(
        params, optimizer, lambda p, x: (p["w"] - x[:, None]) ** 2, out=tmp_path, devices=2, strategy=strategy
    )
    history = trainer.fit(x, epochs=4, val=x)

    state = optimizer.init(params)
    for _ in range(4):
        updates, state = optimizer.update(
            jax.grad(lambda p: ((p["w"] - x[:, None]) ** 2).mean())(params), state, params
        )
        params = optax.apply_updates(params, updates)
    expected = optax.contrib.schedule_free_eval_params(state, params)
    assert abs(expected["w"][0] - params["w"][0]) > 0.01
    toy.assert_close([trainer.model, jaxpar.load_weights(params, tmp_path)], [expected, expected])
    assert history[-1]["val/loss"] == pytest.approx(float(((expected["w"][0] - x) ** 2).mean()))


ERRORS = [0.9, 0.5, 0.1, 0.2, 0.3, 0.4]


@pytest.mark.parametrize(("name", "higher"), [("top1_err", None), ("top5_misses", False)])
def test_the_best_checkpoint_is_never_lost_to_a_guess(name, higher, tmp_path):
    trainer = make_trainer(out=tmp_path, checkpoints=jaxpar.Checkpoints(best_by=name, higher_is_better=higher))
    trainer.fit(make_data(5), epochs=6, val=lambda trainer: {name: ERRORS[trainer.step - 1]})
    trainer.restore("best")
    assert trainer.step == 3
