"""Trains an experiment's own model, data and loss on different device counts."""

import re

import optax
import pytest
from flax import nnx

import jaxpar
from tests.toy import assert_close


def assert_devices_agree(experiment, **several):
    """One epoch of SGD in float64 with the short last batch kept, then an evaluation."""
    model, results = experiment.model(nnx.Rngs(0)), []
    train, batch_size = experiment.train_data(), experiment.settings.batch_size
    assert len(train) % batch_size
    for options in ({"devices": 1}, several):
        trainer = jaxpar.Trainer(
            model, optax.sgd(0.01), experiment.loss, batch_size=batch_size, precision="float64", quiet=True, **options
        )
        (epoch,) = trainer.fit(train, epochs=1, shuffle=False)
        assert epoch["skipped"] == 0 and epoch["examples"] == len(train)
        results.append((trainer.model, epoch["loss"], trainer.evaluate(experiment.test_data())))

    (model, loss, scores), (other_model, other_loss, other_scores) = results
    assert_close(other_model, model, atol=1e-8)
    assert abs(other_loss - loss) < 1e-9
    assert other_scores == pytest.approx(scores, abs=1e-8, nan_ok=True)

    # Resizing and shifting must not make XLA move rows between devices.
    compiled = trainer.train_step.lower(trainer.state, next(trainer.batches(train))).compile().as_text()
    assert "all-reduce" in compiled
    moves = re.findall(r".* (?:all-gather|all-to-all|collective-permute)\(.*", compiled)
    # XLA can't split the gradient of a max pool in float64. test_resnet.py covers the other types.
    assert [line for line in moves if "select_and_scatter" not in line] == []
