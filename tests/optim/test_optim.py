import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from jaxpar import optim
from tests.toy import Net, assert_close, make_data, make_trainer, weights


def values(schedule, steps):
    return [float(schedule(jnp.int32(step))) for step in steps]


def test_one_cycle_is_pytorchs():
    rate, momentum = optim.one_cycle(1.0, 10)
    expected = [0.04, 0.52, 1, 0.950485, 0.811746, 0.611262, 0.388742, 0.188258, 0.049519, 4e-6, 4e-6]
    assert values(rate, range(11)) == pytest.approx(expected, abs=1e-6)
    assert values(momentum, [0, 1, 2, 3, 9]) == pytest.approx([0.95, 0.9, 0.85, 0.854952, 0.95], abs=1e-6)


@pytest.mark.external
@pytest.mark.parametrize("total", [1, 2, 3, 4, 7, 300])
def test_one_cycle_against_pytorch_itself(total):
    torch = pytest.importorskip("torch")
    adam = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    schedule, seen = torch.optim.lr_scheduler.OneCycleLR(adam, 0.5, total), []
    for _ in range(total):
        seen.append((adam.param_groups[0]["lr"], adam.param_groups[0]["betas"][0]))
        adam.step()
        schedule.step()
    np.testing.assert_allclose(
        [s(jnp.arange(total)) for s in optim.one_cycle(0.5, total)], np.transpose(seen), atol=1e-6
    )


def test_step_warm_up_and_cosine_schedules():
    reid = optim.per_epoch(optim.warmup(optim.step_decay(3.5e-4, [40, 70]), 10, start=0.01), 3)
    assert values(reid, [2, 15, 30, 120, 210]) == pytest.approx([3.5e-6, 1.7675e-4, 3.5e-4, 3.5e-5, 3.5e-6], rel=1e-5)
    floored = optim.step_decay(1e-3, every=20, factor=0.5, floor=1e-5)
    assert values(floored, [19, 20, 250]) == pytest.approx([1e-3, 5e-4, 1e-5])
    assert values(optim.cosine(1.0, 10, floor=0.2), [0, 5, 10, 99]) == pytest.approx([1, 0.6, 0.2, 0.2])


def linear_run(optimizer, steps=1, start=1.0, **options):
    """The gradient is (3, 4) at every step."""
    params = {"a": start, "b": start}
    trainer = make_trainer(params, optimizer, lambda p, b: (3 * p["a"] + 4 * p["b"]) * b["x"], devices=2, **options)
    history = trainer.fit({"x": np.ones(1, np.float16)}, steps=steps)
    return trainer, history


@pytest.mark.parametrize(
    ("optimizer", "steps", "expected"),
    [
        (optim.optimizer("SGD", 1.0, clip_norm=1.0), 1, (0.4, 0.2)),
        (optim.optimizer("sgd", 0.1, momentum=0.5), 2, (1 - 0.3 - 0.45, 1 - 0.4 - 0.6)),
        (optim.optimizer("sgd", 0.1, weight_decay=1.0), 1, (0.6, 0.5)),
        (optim.optimizer("adam", 0.1, weight_decay=1.0), 1, (0.9, 0.9)),
        (optim.optimizer("adamw", 0.1, weight_decay=1.0), 1, (0.8, 0.8)),
        (optim.groups({"a": None}, default=optax.sgd(0.1)), 1, (1, 0.6)),
        (optim.groups({"b": optax.sgd(1.0), "*": optax.sgd(0.1)}, default=None), 1, (0.7, -3)),
        (optim.groups({"a": optax.sgd(1.0)}, default=optax.sgd(0.5), clip_norm=1.0), 1, (1 - 3 / 5, 1 - 0.5 * 4 / 5)),
        (optim.groups({"a": None}, default=optax.sgd(1.0), clip_norm=2.0), 1, (1, -1)),
    ],
)
def test_updates_worked_out_by_hand(optimizer, steps, expected):
    model = linear_run(optimizer, steps)[0].model
    assert (model["a"], model["b"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["adafactor", "adagrad", "lamb", "lars", "lion", "nadam", "radam", "rmsprop"])
def test_every_named_optimizer_descends(name):
    optimizer, params = optim.optimizer(name, 0.1), {"w": jnp.ones(2)}
    assert (optimizer.update(params, optimizer.init(params), params)[0]["w"] < 0).all()


def test_the_rate_is_logged_and_the_momentum_follows_its_schedule():
    cycle = optim.one_cycle(1.0, 10)
    trainer, history = linear_run(optim.optimizer("sgd", cycle.rate, momentum=cycle.momentum), steps=2)
    assert [record["learning_rate"] for record in history] == pytest.approx([0.04, 0.52])
    assert trainer.model["a"] == pytest.approx(1 - 0.04 * 3 - 0.52 * (3 + 0.9 * 3), abs=1e-5)


def test_each_groups_rate_is_logged_and_shown(tmp_path, capsys):
    def rates(record):
        return {name: rate for name, rate in record.items() if name.startswith("learning_rate")}

    plain = optax.adam(optax.linear_schedule(0.4, 0, 4))
    grouped = optim.groups({"a": plain, "b": optax.sgd(0.25), "*": None}, default=optim.optimizer("sgd", 0.5))
    _, history = linear_run(grouped, steps=2, out=tmp_path, quiet=False)
    expected = {"learning_rate": 0.5, "learning_rate/a": 0.3, "learning_rate/b": 0.25}
    assert rates(history[1]) == pytest.approx(expected) and "learning_rate/a 0.3" in capsys.readouterr().err
    assert "<figcaption>learning_rate/a<" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optax.sgd(1.0), {"name": "sgd", "learning_rate": 1}),
        (optax.sgd(0.1, 0.9), {"name": "sgd", "learning_rate": 0.1, "momentum": 0.9}),
        (
            optax.adamw(3e-4, b2=0.95, weight_decay=0.1),
            {"name": "adamw", "learning_rate": 3e-4, "b2": 0.95, "weight_decay": 0.1},
        ),
        (optax.adafactor(0.01), {"learning_rate": 0.01}),
        (
            optax.chain(optax.clip_by_global_norm(2.0), optax.adam(0.1)),
            {"name": "adam", "max_norm": 2, "learning_rate": 0.1},
        ),
        (optax.MultiSteps(optax.adam(0.1), 2).gradient_transformation(), {"learning_rate": 0.1}),
        (optax.inject_hyperparams(optax.adam)(0.1, b1=0.8), {"name": "adam", "learning_rate": 0.1, "b1": 0.8}),
        (optim.optimizer("adam", 0.1, momentum=0.8), {"name": "adam", "learning_rate": 0.1, "b1": 0.8}),
        (
            optim.optimizer("sgd", optim.step_decay(0.1, [3, 9])),
            {"learning_rate": 0.1, "learning_rate.milestones": "3, 9"},
        ),
        (
            optax.adam(optax.warmup_cosine_decay_schedule(0, 0.002, 12_345, 50_000)),
            {"learning_rate": 0.002, "learning_rate.transition_steps": 12_345},
        ),
        (
            optax.sgd(lambda step: 0.1 / (1 + 9 * (step >= 100))),
            {"learning_rate.schedule": "0.1, 0.1, 0.1, 0.01, 0.01, 0.01, 0.01, 0.01 at steps 0, 1, 10, 100 and so on"},
        ),
        (
            optim.groups({"head": optax.adam(0.01), "stem": None}, default=optax.sgd(0.1), clip_norm=3.0),
            {"learning_rate": 0.1, "head.learning_rate": 0.01, "stem.name": "frozen", "max_norm": 3},
        ),
    ],
)
def test_an_optimizers_settings_are_read_from_it(optimizer, expected):
    settings = optim.settings_of(optimizer)
    assert {name: settings.get(name) for name in expected} == expected


def test_the_optimizer_is_given_the_loss():
    assert linear_run(optax.polyak_sgd(max_learning_rate=9.0))[0].model["a"] == pytest.approx(1 - 3 * 7 / 25)


def test_sam_takes_the_steps_of_a_plain_loop():
    optimizer, weights = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.5)), {"w": np.float32([1, 2])}
    trainer = jaxpar.Trainer(weights, optimizer, lambda own, batch: (own["w"] ** 2).sum(), batch_size=2, quiet=True)
    trainer.fit({"x": np.zeros(2)}, steps=4)
    state = optimizer.init(weights)
    for _ in range(4):
        updates, state = optimizer.update({"w": 2 * weights["w"]}, state, weights)
        weights = optax.apply_updates(weights, updates)
    np.testing.assert_allclose(trainer.model["w"], weights["w"], rtol=1e-6)


def test_the_average_of_the_weights():
    trainer, _ = linear_run(optax.sgd(1.0), steps=2, start=0.0, ema=jaxpar.Ema(0.5))
    assert trainer.ema_model["a"] == 0.5 * (0.5 * -3) + 0.5 * -6
    assert trainer.evaluate({"x": np.ones(1)}, ema=True)["loss"] == 3 * -3.75 + 4 * -5


@pytest.mark.parametrize("trainable", ["head", ["head/*"], nnx.PathContains("head")])
def test_frozen_parameters_keep_their_values_and_get_no_optimizer_state(trainable):
    trainer = make_trainer(optimizer=optax.adamw(0.1), trainable=trainable)
    trainer.fit(make_data(), steps=2)
    before, after = weights(Net()), weights(trainer.model)
    changed = {name for name in before if (before[name] != after[name]).any()}
    assert changed == {"head/kernel", "head/bias", "norm/mean", "norm/var"}
    assert sum(leaf.size for leaf in jax.tree.leaves(trainer.state.opt_state)) == 2 * (8 * 3 + 3) + 1


def test_groups_match_the_names_of_an_nnx_model():
    grouped = make_trainer(optimizer=optim.groups({"hidden": None, "norm/*": None}, default=optax.sgd(0.1)))
    filtered = make_trainer(trainable="head")
    for trainer in (grouped, filtered):
        trainer.fit(make_data(), steps=2)
    assert_close(grouped.model, filtered.model, atol=1e-7)
