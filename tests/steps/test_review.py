"""What a trace alone decides: which code keeps its padding, and which is refused, with its line and the fix."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from jaxpar.parallel import per_device
from tests import toy
from tests.toy import Net, make_data, make_trainer

DATA = make_data(20)
EXACT, MICROBATCHES = {"exact": jaxpar.Exact(lanes=4)}, {"accumulate": 4}
GENERATOR = np.random.default_rng(0)


class Stateful(Net):
    def __init__(self):
        super().__init__()
        self.counts, self.teacher, self.rngs = nnx.Variable(jnp.zeros(6)), nnx.Param(jnp.zeros(3)), nnx.Rngs(1)


def trainer_with(extra, **options):
    """With `extra(model, x, ctx)` in place of the input."""

    def loss(model, batch, ctx):
        x = extra(model, batch["x"], ctx)
        return toy.loss(model, {**batch, "x": batch["x"] if x is None else x})

    return make_trainer(Stateful(), loss=loss, trainable=["hidden", "norm", "head"], **options)


def count_locally(model, x, ctx):
    model.counts[...] += (x > 0).sum(0)


def count_rows(model, x, ctx):
    model.counts[...] = jnp.full(6, len(x), float)


def count_globally(model, x, ctx):
    model.counts[...] += 2 * ctx.sum(x > 0)


def average(model, x, ctx):
    model.counts[...] = 0.9 * model.counts[...] + 0.1 * ctx.sum(x)


def add_means(model, x, ctx):
    model.counts[...] += ctx.mean(x)


def read_counts(model, x, ctx):
    model.counts[...] += ctx.sum(x)
    return x + model.counts[...]


def keep_gathered(model, x, ctx):
    model.counts[...] = ctx.gather(x).mean(0)


def teach(model, x, ctx):
    model.teacher[...] = 0.9 * model.teacher[...] + 0.1 * model.head.bias[...]


def drop_in_a_loop(model, x, ctx):
    return jax.lax.fori_loop(0, 2, lambda _, x: jaxpar.nn.Dropout(0.5)(x, deterministic=False), x)


REFUSED = {
    "a variable set from the batch": (count_locally, EXACT, "ctx.sum"),
    "a count of the rows": (count_rows, EXACT, "number of rows"),
    "a moving average": (average, MICROBATCHES, "after_step"),
    "a sum of means": (add_means, MICROBATCHES, "after_step"),
    "a sum that is read": (read_counts, MICROBATCHES, "accumulate=1"),
    "gather": (lambda m, x, ctx: x - ctx.gather(x)[0], MICROBATCHES, "accumulate=1"),
    "mean": (lambda m, x, ctx: x - ctx.mean(x), MICROBATCHES, "accumulate=1"),
    "index": (lambda m, x, ctx: x + ctx.index[:, None], MICROBATCHES, "accumulate=1"),
    "gathered padding": (lambda m, x, ctx: x - ctx.gather(x).mean(0), EXACT, r"ctx.gather\(ctx.valid\)"),
    "its count": (lambda m, x, ctx: x / len(ctx.gather(x)), EXACT, r"ctx.gather\(ctx.valid\)"),
    "a mask beside it": (lambda m, x, ctx: ctx.gather(x).sum(0) * x / ctx.gather(ctx.valid).sum(), EXACT, "mask"),
    "its fixed size": (lambda m, x, ctx: jax.nn.one_hot(ctx.index, 16) @ jnp.sort(ctx.gather(x), 0), EXACT, "mask"),
    "a variable set from it": (keep_gathered, EXACT, "mask"),
    "dropout row after row": (lambda m, x, ctx: nnx.scan(lambda d, x: (d, d(x)))(m.dropout, x)[1], EXACT, "combines"),
    "noise from Rngs": (lambda m, x, ctx: x + m.rngs.normal(x.shape), MICROBATCHES, "ctx.keys"),
    "noise from ctx.key": (lambda m, x, ctx: x * jax.random.gamma(ctx.key, 1.0, (len(x), 1)), EXACT, "ctx.keys"),
    "noise inside a scan": (
        lambda m, x, ctx: jax.lax.fori_loop(0, 2, lambda _, x: x + jax.random.normal(ctx.key, x.shape), x),
        EXACT,
        "ctx.keys",
    ),
    "a batch size in the code": (lambda m, x, ctx: x.reshape(16, 6), MICROBATCHES, "number of rows"),
    "an unknown operation": (lambda m, x, ctx: jax.pure_callback(np.sin, jax.typeof(x), x), EXACT, "per_device"),
    "a view of other rows": (lambda m, x, ctx: (jnp.tile(x, (2, 1)) + x.repeat(2, 0))[::2], EXACT, "combines"),
    "a mean before per_device": (lambda m, x, ctx: per_device(jnp.sin)(x - x.mean(0)), EXACT, "combines"),
    "a mean inside per_device": (lambda m, x, ctx: per_device(lambda x: x - x.mean(0))(x), {}, "out of per_device"),
    "a parameter": (teach, {}, "after_step"),
    "one mask for all turns": (drop_in_a_loop, {}, "same units"),
    "NumPy's noise": (lambda m, x, ctx: x + np.random.normal(size=x.shape), {}, "ctx.keys"),
    "NumPy's number": (lambda m, x, ctx: x * np.random.beta(1, 1), {}, "ctx.key for the whole batch"),
    "a generator's number": (lambda m, x, ctx: x * GENERATOR.random(), {}, "np.random"),
    "a generator's order": (lambda m, x, ctx: x[GENERATOR.permutation(len(x))], {}, "np.random"),
    "a generator's shift": (lambda m, x, ctx: jnp.tile(x, 99)[:, GENERATOR.integers(500) :][:, :6], {}, "np"),
    "a rare branch": (lambda m, x, ctx: -x if random.random() < 1e-9 else x, {}, "random"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_comes_before_any_step_and_names_the_line_and_the_fix(case):
    extra, options, fix = REFUSED[case]
    trainer = trainer_with(extra, devices=2, **options)
    with pytest.raises(jaxpar.InputError, match=fix) as refusal:
        trainer.fit(DATA, epochs=1)
    lines = [f"test_review.py:{extra.__code__.co_firstlineno + later} " for later in (0, 1)]
    assert trainer.step == 0 and any(line in str(refusal.value) for line in lines)


def chunked(x):
    return jax.lax.map(jnp.sin, x, batch_size=3)


@pytest.mark.parametrize(
    "extra",
    [
        count_globally,
        lambda m, x, ctx: x + jax.vmap(lambda key: jax.random.gamma(key, 1.0, (6,)))(ctx.keys),
        lambda m, x, ctx: x + jax.random.normal(ctx.key, (6,)) + np.random.default_rng(0).random(6),
        lambda m, x, ctx: ctx.gather(x)[(ctx.index + 1) % ctx.sum(ctx.valid)] - ctx.mean(x),
        lambda m, x, ctx: x - jnp.where(ctx.gather(ctx.valid)[:, None], ctx.gather(x), 0).sum(0),
        lambda m, x, ctx: jnp.asarray(x).at[np.arange(len(x)), x.argmax(1)].set(np.ones(len(x))),
        lambda m, x, ctx: jnp.take_along_axis(x, x.argsort(1), 1) + jax.vmap(jnp.roll)(x, x.argmax(1)),
        lambda m, x, ctx: ctx.gather(x)[jnp.where(ctx.gather(ctx.valid), x @ ctx.gather(x).T, -9).argmax(1)],
        lambda m, x, ctx: jnp.pad(x, ((0, 0), (1, 0)), "edge")[:, :6] + jnp.linalg.solve(jnp.eye(6), x.T).T,
        lambda m, x, ctx: sum(jnp.split(jnp.concatenate([x, x]) * np.repeat([1.0, 0.0], len(x))[:, None], 2)),
        lambda m, x, ctx: x[jnp.arange(len(x))[:, None], x.argsort(1)] * jax.lax.top_k(x, 1)[0],
        lambda m, x, ctx: jax.lax.map(jnp.cumsum, x) + per_device(chunked)(x),
        lambda m, x, ctx: jax.vmap(lambda row: jax.lax.while_loop(lambda r: r @ r > 1, lambda r: r / 2, row))(x),
        lambda m, x, ctx: jax.vmap(lambda row: jnp.linalg.solve(jnp.outer(row, row) + jnp.eye(6), row))(x),
        lambda m, x, ctx: jax.vmap(lambda row: jnp.convolve(row, row[:3], "same"))(x) + jnp.fft.fft(x).real,
        lambda m, x, ctx: jnp.einsum("ri,ij,jk->rk", x, m.hidden.kernel[...], m.hidden.kernel[...].T),
        lambda m, x, ctx: jnp.sin(jnp.concatenate([x, x.repeat(3, 0)]))[: len(x)] + x.repeat(2, 0)[1::2],
        lambda m, x, ctx: jax.grad(lambda x: m.dropout(x).sum() + m.hidden(x).sum())(x),
        lambda m, x, ctx: jax.checkpoint(lambda x: jaxpar.nn.Dropout(0.5)(x, deterministic=False))(x),
        lambda m, x, ctx: nnx.remat(lambda m, x: x + m.teacher[0])(m, x),
        lambda m, x, ctx: nnx.scan(lambda c, _: ((c[0], c[1] + 1), None), length=2)((m, x), None)[0][1],
    ],
)
def test_code_that_keeps_rows_apart_has_one_program_for_all_batches(extra):
    trainer = trainer_with(extra, devices=4, strategy="pmap")
    full, short = trainer.batches(DATA)
    assert jax.tree.structure(full) == jax.tree.structure(short)
    assert "shard_map" in str(trainer.train_step.trace(trainer.state, short).jaxpr)


def test_a_generator_that_a_function_names_is_refused_even_if_its_draw_leaves_no_mark():
    with pytest.raises(jaxpar.InputError, match=r"np\.random"):
        make_trainer(loss=lambda *args: toy.loss(*args) if GENERATOR.random() < 2 else None).fit(DATA, steps=1)
    with pytest.raises(jaxpar.InputError, match=r"np\.random\.rand\(\)"):
        make_trainer(after_step=lambda model: np.random.rand()).fit(DATA, steps=1)


def test_rows_keep_their_own_draws_under_another_default_generator():
    def draws(**options):
        return make_trainer(**options).predict(DATA, lambda model, batch, ctx: jax.vmap(jax.random.uniform)(ctx.keys))

    trainer_draws = draws()
    with jax.default_prng_impl("rbg"):
        np.testing.assert_array_equal(draws(accumulate=2), trainer_draws)


def test_a_draw_in_a_loader_thread_is_not_taken_for_the_losss():
    def noisy(example, rng):
        return {**example, "x": example["x"] + np.random.normal(size=100_000).mean()}

    assert make_trainer(workers=2).evaluate(jaxpar.data.map(make_data(200), noisy))["examples"] == 200


def test_a_fault_that_has_nothing_to_do_with_rows_is_raised_as_it_is():
    with pytest.raises(KeyError, match="image"):
        make_trainer(loss=lambda model, batch: model(batch["image"]), accumulate=2).fit(DATA, steps=1)


def test_spectral_norm_is_no_lost_write_and_iterates_once_in_a_step():
    model = nnx.SpectralNorm(nnx.Linear(6, 3, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    trainers = [make_trainer(model, loss=lambda model, x: model(x) ** 2, accumulate=count) for count in (1, 4)]
    for trainer in trainers:
        trainer.fit(DATA["x"], epochs=1)
    toy.assert_close(trainers[1].model, trainers[0].model)


def test_statistics_that_a_plain_transform_loses():
    with pytest.raises(jaxpar.InputError, match=r"norm/mean.* at .*toy.py:\d+ .*nnx.remat"):
        make_trainer(loss=lambda model, batch: jax.checkpoint(toy.loss)(model, batch)).fit(DATA, steps=1)


def test_a_batch_from_a_trainer_that_counts_no_rows_is_refused():
    trainer = trainer_with(count_locally)
    with pytest.raises(jaxpar.InputError, match="made for another"):
        trainer.train_step(trainer.state, next(make_trainer().batches(DATA)))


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
