"""Phases, `after_step`, `ctx.ema`, `ctx.sum` and `ctx.mean`, against plain loops and NumPy."""

import functools
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxpar
from examples import codebook
from tests.experiments.shared.commands import python
from tests.steps.networks import BATCH, DATA, STEPS, Gan, Taught
from tests.toy import Net, assert_close, make_data, make_trainer, weights

STRATEGIES = ("sharded", "pmap", "fsdp")
QUICK = [(1, "sharded", 1), (3, "pmap", 3), (4, "fsdp", 2)]
TOPOLOGIES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
    for case in [(d, s, 1 + (d + i) % 3) for d in (1, 3, 4) for i, s in enumerate(STRATEGIES)] + QUICK
]


@functools.cache
def by_hand(kind):
    return kind().by_hand()


@pytest.mark.parametrize("kind", [Gan, Taught])
@pytest.mark.parametrize(("devices", "strategy", "accumulate"), TOPOLOGIES)
def test_a_gan_and_a_teacher_equal_plain_loops(kind, devices, strategy, accumulate):
    trainer = kind().trainer(devices=devices, strategy=strategy, accumulate=accumulate)
    trainer.fit(DATA, steps=STEPS, shuffle=False)
    assert_close(trainer.model, by_hand(kind))
    assert all(np.abs(weight - weights(kind())[name]).max() > 1e-4 for name, weight in weights(trainer.model).items())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Gan, Taught])
def test_they_continue_after_a_kill_on_another_topology(kind, tmp_path):
    assert python("-m", "tests.steps.networks", kind.__name__, tmp_path).returncode == -signal.SIGKILL
    trainer = kind().trainer(out=tmp_path, devices=4, strategy="fsdp", accumulate=2)
    assert 0 < trainer.step < 5
    trainer.fit(DATA, steps=STEPS, shuffle=False)
    assert_close(trainer.model, by_hand(kind))


def test_results_are_named_by_phase(tmp_path):
    def d_loss(model, batch):
        return {"both": model.d_loss(batch)}, {"positive": jaxpar.metrics.top_k(batch["x"], batch["x"].argmax(1))}

    def g_loss(model, batch):
        return model.g_loss(batch), {"large": jaxpar.metrics.Sum(batch["x"][:, :2] > 1)}

    optimizers = {"d": jaxpar.optim.optimizer("sgd", 0.0), "g": jaxpar.optim.optimizer("sgd", 1e-9)}
    losses, trainable = {"d": d_loss, "g": g_loss}, {"d": "d", "g": "g"}
    trainer = make_trainer(Gan(), optimizers, losses, trainable=trainable, devices=3, out=tmp_path)
    [record] = trainer.fit(DATA, epochs=1, val=DATA)

    d, g = float(Gan().d_loss(DATA).mean()), float(Gan().g_loss(DATA).mean())
    large = {f"g/large/{column}": (DATA["x"][:, column] > 1).sum() for column in (0, 1)}
    expected = {"loss": d + g, "d/loss": d, "d/both": d, "d/positive": 1, "g/loss": g, **large, "examples": 37}
    assert trainer.evaluate(DATA) == pytest.approx(expected)
    rest = {"step": 3, "epoch": 1, "skipped": 0, "d/learning_rate": 0, "g/learning_rate": 1e-9}
    assert record == pytest.approx(expected | rest | {f"val/{name}": value for name, value in expected.items()})
    assert "<td>d/both</td>" in (tmp_path / "report.html").read_text().replace("th>", "td>")


@pytest.mark.parametrize("faulty", ["a", "b", "after_step"])
def test_a_non_finite_phase_or_hook_skips_the_whole_step(faulty):
    def loss_of(name):
        return lambda params, x: (params[name] - x) ** 2 * (jnp.nan if name == faulty else 1)

    def hook(params):
        return {**params, "c": params["c"] + (jnp.nan if faulty == "after_step" else 1)}

    start = {"a": 0.0, "b": 0.0, "c": 0.0}
    phases = {"a": optax.sgd(0.1), "b": optax.sgd(0.1)}, {name: loss_of(name) for name in "ab"}
    trainer = make_trainer(start, *phases, trainable={"a": "a", "b": "b"}, after_step=hook)
    with pytest.raises(jaxpar.NonFiniteError):
        trainer.fit(np.ones(4), steps=1)
    assert trainer.state.skipped == 1 and trainer.model == start


def test_phases_draw_from_other_keys_and_may_share_parameters():
    def loss(params, x, ctx):
        return params["w"] * x, {"draw": jax.vmap(jax.random.uniform)(ctx.keys)}

    names = dict.fromkeys("ab")
    trainer = make_trainer({"w": 0.0}, dict.fromkeys(names, optax.sgd(1)), dict.fromkeys(names, loss), trainable=names)
    [record] = trainer.fit(np.ones(4), steps=1)
    assert trainer.model["w"] == -2 and (record["a/loss"], record["b/loss"]) == (0, -1)
    assert record["a/draw"] != record["b/draw"]


def test_after_step_runs_once_a_step_before_the_average_for_linen_too():
    def clamp(model):
        return model.bind(jax.tree.map(lambda weight: weight.clip(-0.01, 0.01), model.variables))

    dense = linen.Dense(2)
    model = dense.bind(dense.init(jax.random.key(0), DATA["x"]))
    options = {"after_step": clamp, "ema": jaxpar.Ema(0.0), "accumulate": 2}
    trainer = make_trainer(model, loss=lambda model, batch: model(batch["x"]), **options)
    trainer.fit(DATA, steps=1)
    assert np.abs(trainer.ema_model.variables["params"]["kernel"]).max() == pytest.approx(0.01)


@pytest.mark.parametrize("strategy", ["pmap", "fsdp"])
def test_ctx_ema_is_the_average_in_eval_mode_with_no_gradient(strategy):
    def loss(model, batch, ctx):
        return (model(batch["x"]) - ctx.ema(batch["x"] + 1)) ** 2

    @nnx.jit
    def step(model, teacher, x):
        gradients = nnx.grad(lambda model, teacher: ((model(x) - teacher(x + 1)) ** 2).mean())(model, teacher)
        nnx.update(model, jax.tree.map(lambda w, g: w - 0.1 * g, nnx.state(model, nnx.Param), gradients))
        kept = nnx.Any(nnx.Param, nnx.BatchStat)
        nnx.update(teacher, optax.incremental_update(nnx.state(model, kept), nnx.state(teacher, kept), 0.25))

    data, model, teacher = make_data(13), Net(dropout=0), Net(dropout=0)
    teacher.eval()
    trainer = make_trainer(Net(dropout=0), loss=loss, ema=jaxpar.Ema(0.75), devices=4, strategy=strategy)
    trainer.fit(data, steps=3)
    for _ in range(3):
        step(model, teacher, data["x"])
    assert_close(trainer.model, model)
    assert_close(trainer.ema_model, teacher)


def test_a_linen_average_is_in_eval_mode_whatever_it_is_told():
    class Noisy(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dropout(0.5, deterministic=False)(x) + self.param("b", lambda _: 0.0)

    model = Noisy().bind({"params": {"b": 0.0}})
    trainer = make_trainer(model, loss=lambda model, x, ctx: (ctx.ema(x) - x) ** 2, ema=jaxpar.Ema())
    assert trainer.fit(DATA["x"], steps=1)[0]["loss"] == 0


@pytest.mark.parametrize(("devices", "strategy"), [(1, "sharded"), (3, "pmap"), (4, "fsdp")])
def test_sums_and_means_span_the_real_rows_and_have_gradients(devices, strategy):
    def loss(params, batch, ctx):
        y = batch["x"] * params["w"]
        mean, positive = ctx.mean(y), ctx.sum(batch["x"] > 0)
        return {"spread": (y - mean) ** 4, "centre": jaxpar.Penalty((mean**2 * positive).sum())}

    def plain(w, x):
        y = x * w
        return ((y - y.mean(0)) ** 4).mean() + (y.mean(0) ** 2 * (x > 0).sum(0)).sum()

    start, data = np.ones(4, np.float32), {"x": DATA["x"][:5]}
    trainer = make_trainer({"w": start}, loss=loss, devices=devices, strategy=strategy, batch_size=BATCH)
    trainer.fit(data, steps=1)
    assert_close(trainer.model["w"], start - 0.1 * jax.grad(plain)(start, data["x"]))


@pytest.mark.parametrize(("devices", "strategy", "accumulate"), QUICK)
def test_the_codebooks_counts_equal_numpys(devices, strategy, accumulate):
    model, images = codebook.VqVae(nnx.Rngs(0)), np.random.default_rng(0).random((23, 64), np.float32)
    vectors = (images @ np.asarray(model.encoder.kernel[...])).reshape(23, codebook.PLACES, 1, codebook.WIDTH)
    codes, expected = np.array(model.codebook.codes[...], np.float64), np.ones(codebook.CODES)
    for rows in (vectors[:14], vectors[14:]):
        chosen = ((rows - codes) ** 2).sum(-1).argmin(-1).ravel()
        counts, sums = np.bincount(chosen, minlength=len(codes)), np.zeros_like(codes)
        np.add.at(sums, chosen, rows.reshape(len(chosen), -1))
        old, expected = 0.9 * expected, 0.9 * expected + 0.1 * counts
        codes = (old[:, None] * codes + 0.1 * sums) / expected[:, None]

    options = {"devices": devices, "strategy": strategy, "accumulate": accumulate, "batch_size": 14}
    trainer = make_trainer(model, optax.sgd(0), codebook.loss, after_step=lambda m: m.codebook.settle(), **options)
    trainer.fit(images, epochs=1, shuffle=False)
    assert_close([trainer.model.codebook.mean_counts[...], trainer.model.codebook.codes[...]], [expected, codes])


@pytest.mark.slow
def test_check_names_the_faulty_phase():
    def centred(model, batch):
        return model.g_loss({"z": jaxpar.parallel.per_device(lambda z: z - z.max(0))(batch["z"])})

    options = {"trainable": {"d": "d", "g": "g"}, "batch_size": 8, "devices": 2}
    report = str(jaxpar.check(Gan(), {"d": Gan.d_loss, "g": centred}, DATA, **options))
    assert "ok      phase 'd': one device against 2" in report and "FAILED  phase 'g': one device" in report


def scaled(params, x):
    return params["w"] * x


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": {"a": scaled}}, r"loss has \['a'\], optimizer is no dict"),
        ({"loss": {"a": scaled}, "optimizer": {"a": optax.sgd(1)}, "trainable": {"b": "w"}}, "the same keys"),
        ({"loss": {"val": scaled}, "optimizer": {"val": optax.sgd(1)}, "trainable": {"val": "w"}}, "Rename the phase"),
        ({"eval_loss": {"a": scaled}}, "eval_loss names the phases"),
        ({"after_step": lambda params: None}, "after_step returned nothing"),
        ({"after_step": lambda params: {"w": jnp.ones(2)}}, "changed its shape"),
        ({"after_step": lambda params, ctx: ctx.sum(params)}, "after_step has no rows"),
        ({"loss": lambda params, x, ctx: scaled(ctx.ema, x)}, "keeps no average"),
    ],
)
def test_misuse_is_named(options, message):
    with pytest.raises(jaxpar.InputError, match=message):
        make_trainer({"w": 0.0}, **{"loss": scaled, **options}).fit(np.ones(4), steps=1)


@pytest.mark.parametrize("strategy", ["sharded", "pmap"])
def test_per_device_work_keeps_its_rows_dropout_and_gathers_nothing(strategy):
    def loss(model, batch):
        work = jaxpar.parallel.per_device(lambda drop, w, x: jnp.sort(drop(x * w)), model.drop, model.w[...])
        return work(batch["x"]) * jnp.arange(4)

    results = []
    for devices in (1, 4):
        model = nnx.Dict(w=nnx.Param(jnp.ones(4)), drop=jaxpar.nn.Dropout(0.5))
        trainer = make_trainer(model, loss=loss, devices=devices, strategy=strategy)
        trainer.fit(DATA, epochs=1)
        results.append(trainer.model)
    assert_close(*results)
    assert "all-gather" not in trainer.train_step.lower(trainer.state, next(trainer.batches(DATA))).compile().as_text()


def test_a_linen_layer_that_cannot_be_recognised_is_refused(monkeypatch):
    monkeypatch.setattr("jaxpar.nn._adopt._BATCH_NORM", lambda: None)  # As if flax wrapped its methods another way.
    norm = linen.BatchNorm(use_running_average=False)
    trainer = make_trainer(norm.bind(norm.init(jax.random.key(0), DATA["x"])), loss=lambda model, x: model(x))
    with pytest.raises(RuntimeError, match="can't recognise Linen's BatchNorm"):
        trainer.fit(DATA["x"], steps=1)
