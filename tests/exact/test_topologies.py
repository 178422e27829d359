"""`exact=` gives the same bytes on any number of devices, under any strategy."""

import numpy as np
import pytest

import jaxpar
from tests import toy
from tests.exact.bits import differing, trainer_on

DATA = toy.make_data()


def all_results(devices, strategy, **options):
    trainer = trainer_on(devices, strategy, ema=jaxpar.Ema(0.9), **options)
    history = trainer.fit(DATA, steps=12)
    return trainer.state, history, trainer.evaluate(DATA), trainer.predict(DATA, toy.logits_of)


@pytest.mark.slow
@pytest.mark.promise
def test_state_logs_scores_and_predictions_have_the_same_bytes():
    assert differing(all_results(1, "sharded"), all_results(3, "fsdp")) == []


@pytest.mark.promise
def test_a_division_by_a_constant_array_rounds_alike_on_one_device_and_on_two():
    def loss(model, batch):
        return toy.loss(model, batch | {"x": batch["x"] / np.linspace(0.2, 0.3, toy.FEATURES, dtype=np.float32)})

    trainers = [trainer_on(devices, loss=loss) for devices in (1, 2)]
    for trainer in trainers:
        trainer.fit(toy.make_data(), steps=2)
    assert differing(*(trainer.state for trainer in trainers)) == []
