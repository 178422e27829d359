"""`Trainer`, `check` and `plan` share one list of a step's options."""

import inspect

import numpy as np
import optax
import pytest

import jaxpar


def line(**options):
    """Each step adds 1 to the one weight."""
    return jaxpar.Trainer({"w": 0.0}, optax.sgd(1.0), lambda model, x: -model["w"] * x, batch_size=2, **options)


@pytest.mark.parametrize("function", [jaxpar.Trainer.__init__, jaxpar.check, jaxpar.plan])
def test_help_shows_each_option_with_its_default(function):
    assert inspect.signature(function).parameters["strategy"].default == "auto"
    assert "accumulate: Into how many microbatches" in function.__doc__


def test_a_mistyped_option_gets_the_nearest_name():
    with pytest.raises(jaxpar.InputError, match="Did you mean 'accumulate'"):
        line(acumulate=2)


@pytest.mark.parametrize("exact", [None, jaxpar.Exact(lanes=2)])
def test_the_average_follows_its_schedule_also_after_a_resume(tmp_path, exact):
    ema, expected = jaxpar.Ema(lambda count: (1 + count) / (10 + count)), 0.0
    for steps in (2, 5):
        trainer = line(ema=ema, out=tmp_path, devices=2, exact=exact)
        trainer.fit(np.ones(4, np.float32), steps=steps)
    for count in range(5):
        decay = (1 + count) / (10 + count)
        expected = decay * expected + (1 - decay) * (count + 1)
    assert trainer.ema_model["w"] == pytest.approx(expected)


def test_a_schedule_that_leaves_the_range_of_a_decay_is_refused():
    with pytest.raises(jaxpar.InputError, match=r"gives 10\.0 at step 1000"):
        line(ema=jaxpar.Ema(lambda count: count / 100))
