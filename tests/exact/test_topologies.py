"""`exact=` gives the same bytes on any number of devices, under any strategy."""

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
