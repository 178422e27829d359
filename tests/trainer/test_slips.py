"""Natural ways to write a model or a run that would go wrong without a word."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxpar
from jaxpar.runs import is_higher_better
from tests import toy
from tests.toy import Net, make_data, make_trainer

LINE = {"x": np.ones(8, np.float32)}


def on_a_line(**options):
    """The weight rises towards 1, so the loss on smaller values gets worse."""
    return make_trainer({"w": 0.0}, loss=lambda params, batch: (params["w"] - batch["x"]) ** 2, **options)


@pytest.mark.parametrize("model", [lambda: {"a": Net()}, lambda: nnx.state(Net(), nnx.Any(nnx.Param, nnx.BatchStat))])
def test_modules_in_a_plain_container_are_refused(model):
    with pytest.raises(jaxpar.InputError, match=r"nnx\.Dict"):
        make_trainer(model())


def test_named_validation_sets_decide_the_best_and_the_stop(tmp_path):
    options = {"checkpoints": jaxpar.Checkpoints(best_by="loss"), "callbacks": [jaxpar.EarlyStopping(patience=1)]}
    trainer = on_a_line(out=tmp_path, **options)
    assert len(trainer.fit(LINE, epochs=9, val={"far": {"x": -LINE["x"]}})) == 2
    assert jaxpar.load_weights({"w": 0.0}, tmp_path)["w"] == pytest.approx(0.2)


def test_a_metrics_direction_is_known_or_asked_for():
    lower, higher = ["mse", "val/nll", "word_error"], ["mAP", "top5", "macro_f1", "rank1", "instance_miou"]
    directions = [is_higher_better(name, None) for name in lower + higher]
    assert directions == [False] * len(lower) + [True] * len(higher)
    for name in ("ce", "brier_score", "anomaly_score", "loss_reduction", "accuracy_gap"):
        for make in (lambda name: jaxpar.Checkpoints(best_by=name), jaxpar.EarlyStopping):
            with pytest.raises(jaxpar.InputError, match="higher_is_better"):
                make(name)


def test_epochs_of_another_length_are_not_added_up():
    trainer, longer = on_a_line(), {"x": np.ones(40, np.float32)}
    trainer.fit(LINE, epochs=2)
    with pytest.raises(jaxpar.InputError, match="now has 3 steps, not 1"):
        trainer.fit(longer, epochs=1)
    trainer.fit(longer, steps=5)
    assert trainer.model["w"] == pytest.approx(1 - 0.8**5)


def test_a_mistyped_metric_does_not_cost_the_epoch(tmp_path, monkeypatch):
    with pytest.raises(jaxpar.InputError, match="val/loss"):
        on_a_line(out=tmp_path, checkpoints=jaxpar.Checkpoints(best_by="acc")).fit(LINE, epochs=3, val=LINE)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert jaxpar.load_weights({"w": 0.0}, "~")["w"] == pytest.approx(0.2)


def test_divergence_at_an_epochs_first_step_is_reported_as_such():
    with pytest.raises(jaxpar.NonFiniteError):
        on_a_line().fit({"x": np.full(8, np.nan, np.float32)}, epochs=30)


def test_evaluation_overrules_a_default_of_training():
    class Insisting(Net):
        def __call__(self, x, train=True):
            x = nnx.tanh(self.norm(self.hidden(x), use_running_average=not train))
            return self.head(self.dropout(x, deterministic=not train))

    data = make_data(9)
    toy.assert_close(make_trainer(Insisting()).predict(data, toy.logits_of), Insisting()(data["x"], train=False))


def test_weights_load_into_a_model_that_has_only_shapes(tmp_path):
    (trainer := make_trainer(out=tmp_path)).fit(make_data(), steps=1)
    loaded = jaxpar.load_weights(nnx.eval_shape(Net), tmp_path)

    assert make_trainer(loaded).evaluate(make_data()) == trainer.evaluate(make_data())
    with pytest.raises(jaxpar.InputError, match="no values"):
        make_trainer(nnx.eval_shape(Net))


def test_a_type_that_precision_changed_is_pointed_out():
    trainer = make_trainer(
        {"w": 1.0}, loss=lambda params, batch: jax.lax.mul(params["w"], batch["x"]), precision="bfloat16"
    )
    with pytest.raises(TypeError, match="never casts the batch"):
        trainer.evaluate(LINE)


def test_early_stopping_with_no_validation_is_pointed_out(caplog, monkeypatch):
    trainer = make_trainer({"w": 1.0}, loss=lambda p, batch: p["w"] * batch["x"], callbacks=[jaxpar.EarlyStopping()])
    monkeypatch.setattr("jaxpar.trainer._fit._log.propagate", True)
    trainer.fit(LINE, epochs=2)
    assert "EarlyStopping watches validations" in caplog.text
