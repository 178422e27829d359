"""Changes of mind: what a rerun may change, what it is told, and a new run that starts from another."""

import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from tests.toy import Net, assert_close, make_data, make_trainer, weights

ONES = {"x": np.ones(8, np.float32)}
LOSS = {"loss": 1.0}


def slope(params, batch):
    return params["w"] * batch["x"]


def line(optimizer=None, loss=slope, **options):
    """One weight whose gradient is 1."""
    return make_trainer({"w": np.float32(0)}, optimizer, loss, batch_size=4, **options)


def test_an_injected_rate_is_the_programs_once_that_changes_it(tmp_path, said):
    line(optax.inject_hyperparams(optax.sgd)(0.1), out=tmp_path).fit(ONES, steps=2)
    rerun = line(optax.inject_hyperparams(optax.sgd)(0.001), out=tmp_path)
    rerun.fit(ONES, steps=4)
    assert rerun.model["w"] == pytest.approx(-0.202)
    assert "learning_rate was 0.1" in said[0]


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
    recorded = [(x["step"], message in x["what"][0]) for x in jaxpar.read_config(tmp_path)["changes"]]
    assert recorded == ([(2, True)] if message else [])


def test_scores_on_an_earlier_validation_set_are_no_longer_the_best(tmp_path):
    line(out=tmp_path).fit(ONES, epochs=1, val={"x": np.full(4, 100, np.float32)})
    rerun = line(out=tmp_path)
    history = rerun.fit(ONES, epochs=2, val=ONES)
    assert history[0]["val/loss"] < history[1]["val/loss"]
    rerun.restore("best")
    assert rerun.step == 4


def test_a_finished_run_with_other_metadata_is_told_even_when_quiet(tmp_path, said):
    for width in (1.0, 2.0):
        line(out=tmp_path, metadata={"width": width}).fit(ONES, epochs=1)
    assert "another metadata.width (1.0 in the run, 2.0 here)" in said[0] and "Nothing to train" in said[1]


def weighted(weights):
    return lambda params, batch: (params["w"] * batch["x"][:, None] * np.float32(weights)).sum(1)


TRIALS = [
    ({"loss": lambda params, batch: params["w"] * batch["x"] * 1.001}, "another loss"),
    ({"loss": lambda params, batch: params["w"] / batch["x"]}, "another loss"),
    ({"optimizer": optax.sgd(0.2)}, "another optimizer or learning rate"),
    ({"eval_loss": lambda params, batch: -params["w"] * batch["x"]}, "another eval_loss"),
    ({"precision": "bfloat16"}, "another precision"),
]


def test_a_finished_run_is_refused_to_another_trial(tmp_path):
    line(out=tmp_path).fit(ONES, epochs=1, val=ONES)
    config = (tmp_path / "config.json").read_text()
    for options, message in TRIALS:
        trainer = line(out=tmp_path, **options)
        trainer.log({"mine": 1})
        with pytest.raises(jaxpar.InputError, match=f"no step left to take.*{message}"):
            trainer.fit(ONES, epochs=1, val=ONES)
    for data, val in ((ONES, {"x": -ONES["x"]}), ({"x": -ONES["x"]}, ONES)):
        with pytest.raises(jaxpar.InputError, match=r"no step left to take.*other \w+ data"):
            line(out=tmp_path).fit(data, epochs=1, val=val)
    assert (tmp_path / "config.json").read_text() == config


def test_a_run_that_stopped_early_is_refused_to_another_trial(tmp_path):
    def fit(weights):
        callbacks = [jaxpar.EarlyStopping(patience=1)]
        return line(loss=weighted(weights), out=tmp_path, callbacks=callbacks).fit(ONES, epochs=9, val=lambda _: LOSS)

    assert len(fit([1, 2])) == len(fit([1, 2])) == 2
    with pytest.raises(jaxpar.InputError, match="another loss"):
        fit([2, 1])


def test_another_dropout_rate_is_refused_or_recorded_under_any_jax(tmp_path, said):
    def fit(rate, steps):
        make_trainer(Net(dropout=rate), out=tmp_path).fit(make_data(16), steps=steps)

    fit(0.25, 1)
    config = json.loads((tmp_path / "config.json").read_text())
    config["contents"] |= {"traced_by": "other libraries", "loss": {"terms": "their trace"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    fit(0.25, 1)
    assert "its loss can't be compared" in said[0]
    with pytest.raises(jaxpar.InputError, match=r"dropout/rate \(0.25 in the run, 0.5 here\)"):
        fit(0.5, 1)
    fit(0.5, 2)
    (change,) = jaxpar.read_config(tmp_path)["changes"]
    assert change["step"] == 1 and "dropout/rate" in change["what"][0] and change["what"][0] in said[-1]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, TRIALS[0][0], "another loss"),
        ({"optimizer": optax.sgd(lambda n: 0.1 / (n + 1))}, {"optimizer": optax.sgd(lambda n: 0.2 / (n + 1))}, "rate"),
    ],
)
def test_a_program_that_trains_in_stages_is_recorded_and_can_be_rerun(tmp_path, said, first, second, message):
    for _ in range(2):
        line(out=tmp_path, **first).fit(ONES, epochs=1)
        line(out=tmp_path, **second).fit(ONES, epochs=2)
    (change,) = jaxpar.read_config(tmp_path)["changes"]
    assert change["step"] == 2 and message in change["what"][0] and change["what"][0] in said[0]
    for options, epochs in ((first, 2), (second, 1)):
        with pytest.raises(jaxpar.InputError, match=message):
            line(out=tmp_path, **options).fit(ONES, epochs=epochs)


def test_the_same_loss_in_other_words_and_on_other_devices_is_no_change(tmp_path, said):
    def reworded(model, rows):
        unused = rows["x"] + 1  # noqa: F841
        logits = model(rows["x"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows["label"]), {"top": logits.max(-1)}

    data = make_data(20)
    make_trainer(out=tmp_path).fit(data, steps=1)
    for options in ({"devices": 3, "strategy": "pmap"}, {"devices": 2, "strategy": "fsdp", "remat": "hidden"}):
        make_trainer(loss=reworded, out=tmp_path, **options).fit(data, steps=1)
    assert len(said) == 2 and all("Nothing to train" in each for each in said)


@pytest.mark.parametrize(
    "optimizer",
    [lambda x: optax.sgd(jnp.float32(1 / x)), lambda x: optax.sgd(lambda step: jnp.where(step < x, 0.1, 0.001))],
    ids=["a JAX scalar", "a milestone"],
)
def test_a_finished_run_is_refused_to_a_rate_that_is_hard_to_see(tmp_path, optimizer):
    for _ in range(2):
        line(optimizer(30), out=tmp_path).fit(ONES, steps=1)
    with pytest.raises(jaxpar.InputError, match="learning_rate"):
        line(optimizer(15), out=tmp_path).fit(ONES, steps=1)


def test_scores_of_another_loss_are_not_ranked_with_the_earlier_ones(tmp_path):
    line(out=tmp_path).fit(ONES, epochs=1, val=ONES)
    line(loss=lambda params, batch: slope(params, batch) + 100, out=tmp_path).fit(ONES, epochs=2, val=ONES)
    assert jaxpar.load_weights({"w": 0.0}, tmp_path)["w"] == pytest.approx(-0.4)


def test_data_that_the_runs_own_callback_changes_is_still_its_data(tmp_path):
    class Curriculum(jaxpar.Callback):
        def __init__(self):
            self.data = {"x": np.ones(8, np.float32)}

        def on_epoch(self, trainer, logs):
            self.data["x"] += 1

        def state_dict(self):
            return self.data["x"]

        def load_state_dict(self, state):
            self.data["x"][:] = state

    for callback in (Curriculum(), Curriculum()):
        trainer = line(out=tmp_path, callbacks=[callback])
        trainer.fit(callback.data, epochs=2)
    assert trainer.model["w"] == pytest.approx(-0.6) and not jaxpar.read_config(tmp_path)["changes"]


def test_the_order_of_an_examples_keys_is_no_change_of_the_data(tmp_path):
    for example in ({"x": 1.0, "y": 2.0}, {"y": 2.0, "x": 1.0}):
        assert line(out=tmp_path).fit([example] * 8, steps=1)[-1]["step"] == 1


def test_a_run_that_is_older_than_a_step_option_had_its_default(tmp_path, said):
    line(out=tmp_path).fit(ONES, steps=1)
    for steps, value in ((2, None), (3, "highest")):
        config = json.loads((tmp_path / "config.json").read_text())
        del config["settings"]["matmul_precision"]
        (tmp_path / "config.json").write_text(json.dumps(config))
        line(out=tmp_path, matmul_precision=value).fit(ONES, steps=steps)
    assert len(said) == 1 and "another matmul_precision (None in the run, highest here)" in said[0]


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
