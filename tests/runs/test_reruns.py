"""Changes of mind: what a rerun may change, what it is told, and a new run that starts from another."""

import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from tests.toy import Net, assert_close, make_data, make_trainer, weights

ONES = {"x": np.ones(8, np.float32)}


def slope(params, batch):
    return params["w"] * batch["x"]


def line(optimizer=None, **options):
    """One weight whose gradient is 1."""
    return make_trainer({"w": np.float32(0)}, optimizer, slope, batch_size=4, **options)


def test_an_injected_rate_is_the_programs_once_that_changes_it(tmp_path, said):
    line(optax.inject_hyperparams(optax.sgd)(0.1), out=tmp_path).fit(ONES, steps=2)
    rerun = line(optax.inject_hyperparams(optax.sgd)(0.001), out=tmp_path)
    rerun.fit(ONES, steps=4)
    assert rerun.model["w"] == pytest.approx(-0.202)
    assert len(said) == 1 and "learning_rate was 0.1" in said[0]


@pytest.mark.parametrize(
    ("optimizer", "moves"),
    [
        (optax.adam(optax.piecewise_constant_schedule(0.1, {3: 0.5})), [0.1, 0.05]),
        (optax.chain(optax.clip_by_global_norm(5.0), optax.adam(0.1)), [0.1, 0.1]),
    ],
)
def test_adam_keeps_its_moments_when_a_schedule_or_clipping_is_added(tmp_path, optimizer, moves):
    line(optax.adam(0.1), out=tmp_path).fit(ONES, steps=2)
    rerun = line(optimizer, out=tmp_path)
    assert optax.tree.get(rerun.state.opt_state, "mu")["w"] == pytest.approx(1 - 0.9**2)
    rerun.fit(ONES, steps=4)
    assert rerun.model["w"] == pytest.approx(-0.2 - sum(moves), abs=1e-5)


def test_lamb_in_place_of_adam_is_named(tmp_path, said):
    line(optax.adam(0.1), out=tmp_path).fit(ONES, steps=2)
    line(optax.lamb(0.1), out=tmp_path).fit(ONES, steps=4)
    assert len(said) == 1 and "scale_by_trust_ratio" in said[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, None),
        ({"data": {"x": np.arange(8, dtype=np.float32)}}, "other training data of the same length"),
        ({"shuffle": False}, "another shuffle (True in the run, False here)"),
        ({"val": {"x": np.ones(3, np.float32)}}, "other validation data"),
    ],
)
def test_other_data_or_another_order_is_named(tmp_path, said, change, message):
    line(out=tmp_path).fit(ONES, epochs=1, val=ONES)
    line(out=tmp_path).fit(**{"data": ONES, "epochs": 2, "val": ONES, **change})
    assert [message in warning for warning in said] == ([True] if message else [])


def test_scores_on_an_earlier_validation_set_are_no_longer_the_best(tmp_path):
    line(out=tmp_path).fit(ONES, epochs=1, val={"x": np.full(4, 100, np.float32)})
    rerun = line(out=tmp_path)
    history = rerun.fit(ONES, epochs=2, val=ONES)
    assert history[0]["val/loss"] < history[1]["val/loss"]
    rerun.restore("best")
    assert rerun.step == 4


def test_a_quiet_sweep_that_reuses_its_folder_is_told(tmp_path, said):
    for rate in (0.1, 0.2):
        line(optax.sgd(rate), out=tmp_path, metadata={"width": 10 * rate}).fit(ONES, epochs=1)
    assert "another metadata.width (1.0 in the run, 2.0 here)" in said[0] and "learning rate" in said[0]
    assert "Nothing to train" in said[1]


class Lazy:
    def __init__(self, changed=()):
        self.changed = changed

    def __len__(self):
        return 500

    def __getitem__(self, index):
        return {"x": np.float32(-1 if index in self.changed else index)}


@pytest.mark.parametrize("kind", [lambda data: data, lambda data: (data[index] for index in range(len(data)))])
def test_predictions_are_not_reused_for_lazy_data_that_has_changed(tmp_path, kind):
    trainer = make_trainer({"w": np.float32(1)}, None, slope, batch_size=250)
    trainer.predict(kind(Lazy()), slope, out=tmp_path)
    for changed in (range(3, 500), [307]):
        with pytest.raises(jaxpar.InputError, match="made with other data"):
            trainer.predict(kind(Lazy(changed)), slope, out=tmp_path)
    assert trainer.predict(kind(Lazy()), slope, out=tmp_path).arrays.tolist() == list(range(500))


def test_a_new_run_starts_from_anothers_weights_and_average(tmp_path, said):
    first = make_trainer(optimizer=optax.adam(0.01), out=tmp_path / "first", ema=jaxpar.Ema(0.5))
    first.fit(make_data(32), steps=3)

    def second():
        model = Net(seed=7)
        model.head = nnx.Linear(8, 5, rngs=nnx.Rngs(1))
        options = {"out": tmp_path / "second", "start_from": tmp_path / "first", "ema": jaxpar.Ema(0.5)}
        return model, make_trainer(model, optax.adam(0.01), batch_size=10, devices=2, strategy="fsdp", **options)

    built, trainer = second()
    new_head = {name: x for name, x in weights(built).items() if name.startswith("head")}
    assert trainer.step == 0
    assert_close(weights(trainer.model), weights(first.model) | new_head, atol=0)
    assert_close(weights(trainer.ema_model), weights(first.ema_model) | new_head, atol=0)
    assert len(said) == 1 and "head/kernel has shape (8, 3) in the run and (8, 5) here" in said[0]

    trainer.fit(make_data(25, seed=1), steps=2)
    (tmp_path / "first").rename(tmp_path / "gone")
    assert_close(second()[1].model, trainer.model, atol=0)


def test_a_new_head_moves_at_adams_own_pace(tmp_path):
    def trainer(head, optimizer, **options):
        model = {"body": np.zeros(1, np.float32), "head": np.zeros(head, np.float32)}
        return make_trainer(
            model, optimizer, lambda w, batch: (w["body"].sum() + w["head"].sum()) * batch["x"], **options
        )

    trainer(2, optax.adam(0.01), out=tmp_path / "adam").fit({"x": np.ones(800, np.float32)}, steps=50)
    assert optax.tree.get(trainer(2, optax.adam(0.01), start_from=tmp_path / "adam").state.opt_state, "count") == 50
    (second := trainer(3, optax.adam(0.01), start_from=tmp_path / "adam")).fit(ONES, steps=10)
    assert_close(second.model, {"body": np.float32([-0.6]), "head": np.float32([-0.1] * 3)})

    trainer(2, optax.sgd(0.1, 0.5), out=tmp_path / "sgd").fit(ONES, steps=2)
    state = trainer(3, optax.sgd(0.1, 0.5), start_from=tmp_path / "sgd").state.opt_state
    assert_close(optax.tree.get(state, "trace"), {"body": np.float32([1.5]), "head": np.zeros(3, np.float32)})


def test_start_from_takes_one_checkpoint_and_refuses_what_has_nothing_for_it(tmp_path):
    line(out=tmp_path / "run").fit(ONES, epochs=2)
    assert line(start_from=tmp_path / "run").model["w"] == pytest.approx(-0.4)
    assert line(start_from=tmp_path / "run" / "checkpoints" / "2").model["w"] == pytest.approx(-0.2)
    with pytest.raises(jaxpar.InputError, match="No weight of the run"):
        make_trainer(start_from=tmp_path / "run")
    with pytest.raises(jaxpar.InputError, match="doesn't exist"):
        line(start_from=tmp_path / "typo")
