"""A pass with a batch size of its own, and validation on several things at once."""

from collections import UserDict

import numpy as np
import pytest

import jaxpar
from tests import toy


@pytest.mark.parametrize(("batch_size", "options"), [(1, {"accumulate": 2}), (50, {"strategy": "pmap"})])
def test_a_pass_with_its_own_batch_size_gives_the_same_results_in_other_batches(batch_size, options):
    trainer, data, sizes = toy.make_trainer(devices=3, **options), toy.make_data(23), []

    def collate(examples):
        sizes.append(len(examples))
        return {name: np.stack([example[name] for example in examples]) for name in examples[0]}

    def losses(model, batch):
        return toy.loss(model, batch)[0]

    assert trainer.evaluate(data, batch_size=batch_size, collate=collate) == pytest.approx(trainer.evaluate(data))
    assert sizes == ([1] * 23 if batch_size == 1 else [23])
    own = trainer.predict(data, losses, batch_size=batch_size)
    np.testing.assert_allclose(own, trainer.predict(data, losses), atol=1e-6)
    with pytest.raises(jaxpar.InputError, match="batch_size must be"):
        trainer.evaluate(data, batch_size=0)


def test_named_data_and_named_functions_validate_together(tmp_path):
    val = {"clean": toy.make_data(9, seed=1), "age": lambda trainer: {"steps": trainer.step}}
    policy = jaxpar.Checkpoints(best_by="age/steps", higher_is_better=False)
    trainer = toy.make_trainer(out=tmp_path, checkpoints=policy)
    history = trainer.fit(toy.make_data(), epochs=2, val=val)
    assert [record["val/age/steps"] for record in history] == [record["step"] for record in history]
    assert history[-1]["val/clean/loss"] == trainer.evaluate(val["clean"])["loss"]
    trainer.restore("best")
    assert trainer.step == history[0]["step"]


def test_a_prediction_may_be_any_mapping():
    data, trainer = toy.make_data(5), toy.make_trainer()
    found = trainer.predict(data, lambda model, batch: (UserDict(logits=toy.logits_of(model, batch)),))
    np.testing.assert_array_equal(found[0]["logits"], trainer.predict(data, toy.logits_of))
