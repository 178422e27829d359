"""What can't be exact is refused by name."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxpar
from jaxpar.exact import _lanes, _placement
from tests import toy
from tests.exact.bits import trainer_on

DATA = toy.make_data(21)


@pytest.mark.parametrize("lanes", [0, -1, 2.5, "8", True, None])
def test_lanes_must_be_a_count(lanes):
    with pytest.raises(jaxpar.InputError, match="lanes"):
        jaxpar.Exact(lanes)


@pytest.mark.parametrize("exact", [8, True, False, jaxpar.Exact])
def test_exact_must_be_the_option(exact):
    with pytest.raises(jaxpar.InputError, match=r"must be a jaxpar\.Exact"):
        trainer_on(1, exact=exact)


def test_more_devices_than_lanes():
    with pytest.raises(jaxpar.InputError, match=r"2 lanes can use at most 2 devices, but it has 4"):
        trainer_on(4, lanes=2)


def until_small(model, batch, ctx):
    x = jax.lax.while_loop(lambda x: ctx.mean(x * x).max() > 0.5, lambda x: x / 2, batch["x"])
    return toy.loss(model, batch | {"x": x})


def if_positive(model, batch, ctx):
    is_positive = jaxpar.parallel.per_device(lambda x: x[0, 0] > 0)(batch["x"])  # Or the survey would refuse it first.
    x = jax.lax.cond(is_positive, lambda x: x - ctx.mean(x), jnp.negative, batch["x"])
    return toy.loss(model, batch | {"x": x})


@pytest.mark.parametrize(("loss", "named"), [(until_small, "a while_loop"), (if_positive, "depends on the rows")])
def test_a_sum_that_the_lanes_may_not_reach_together(loss, named):
    with pytest.raises(jaxpar.InputError, match=rf"{named} at .*test_refusals\.py:\d+ \(`x = jax"):
        trainer_on(2, loss=loss).fit(DATA, steps=1)


def test_a_step_inside_the_users_own_jit():
    trainer = trainer_on(1)
    with pytest.raises(jaxpar.InputError, match=r"your own jax\.jit"):
        jax.jit(trainer.train_step)(trainer.state, next(trainer.batches(DATA)))


def by_device_first(lanes, owns):
    """What a plain all-reduce does: each device adds up its own lanes, and those sums are added."""
    return [jax.lax.psum(functools.reduce(jnp.add, own), lanes.axes) for own in owns]


def rounded_with_several_turns(fold, totals, parts, turn, add=_lanes.Fold.add):
    """As if the compiler treated a loop over lanes differently from a single lane."""
    return add(fold, totals, [part * (1 + 2**-20 * (fold.lanes.turns > 1)) for part in parts], turn)


@pytest.mark.parametrize(
    ("devices", "place", "fault", "named"),
    [
        (2, "Lanes.small_sums", by_device_first, "a batch statistic"),
        (1, "Fold.add", rounded_with_several_turns, "a gradient"),
    ],
)
def test_a_machine_whose_sums_depend_on_the_split(devices, place, fault, named, monkeypatch):
    monkeypatch.setattr(_placement, "_fault_of", _placement._fault_of.__wrapped__)  # Without what it remembers.
    monkeypatch.setattr(f"jaxpar.exact._lanes.{place}", fault)
    with pytest.raises(jaxpar.InputError, match=f"can't keep its promise .* {named} depended on how"):
        trainer_on(devices)
