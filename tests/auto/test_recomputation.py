"""`remat=True` finds the blocks of any model, and each level changes what is kept and nothing else."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import io_callback

import jaxpar
from jaxpar._jaxpr._loads import _cheapest_cuts
from tests.parallel import models
from tests.parallel.models import assert_same_weights, compiled_step, rows, trainer_for, weights_of

WIDTH, DEPTH = 16, 9


def flat():
    """It has no module for a block."""
    rngs = nnx.Rngs(0)
    layers = (nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.gelu, nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs))
    return nnx.Sequential(
        *(nnx.clone(layer) if at != 1 else layer for _ in range(DEPTH) for at, layer in enumerate(layers))
    )


def with_linen():
    module = linen.Sequential(
        [x for _ in range(DEPTH) for x in (linen.Dense(4 * WIDTH), linen.gelu, linen.Dense(WIDTH))]
    )
    return module.bind(module.init(jax.random.key(0), np.zeros((1, WIDTH), "f")))


class EquinoxNet(eqx.Module):
    blocks: list

    def __init__(self):
        keys = jax.random.split(jax.random.key(0), DEPTH)
        self.blocks = [eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=key) for key in keys]

    @eqx.filter_jit
    def __call__(self, x):
        for block in self.blocks:
            x += jax.vmap(block)(x)
        return x


def wrapped():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn = torch.nn
    blocks = (nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)) for _ in range(DEPTH))
    return jaxpar.pytorch.wrap(nn.Sequential(*blocks))


def trained(build, count=21, **options):
    trainer = trainer_for(build(), **options)
    trainer.fit(rows(count), epochs=1)
    return weights_of(trainer)


@pytest.mark.parametrize(
    ("build", "remat"),
    [
        (flat, True),
        (lambda: models.plain(WIDTH, DEPTH), True),
        pytest.param(with_linen, True, marks=pytest.mark.slow),
        pytest.param(EquinoxNet, True, marks=pytest.mark.slow),
        pytest.param(EquinoxNet, "blocks/*", marks=pytest.mark.slow),
        pytest.param(wrapped, True, marks=pytest.mark.external),
    ],
)
def test_any_model_keeps_less_than_half(build, remat):
    kept, recomputed = (
        compiled_step(trainer_for(build(), remat=each, batch_size=4096, devices=1), rows(4096))[0]
        for each in (None, remat)
    )
    assert recomputed < kept / 2


@pytest.mark.parametrize(
    ("build", "level", "strategy"),
    [
        (models.listed, "host", "fsdp"),
        (models.plain, "light", "pmap"),
        pytest.param(models.scanned, "host", "sharded", marks=pytest.mark.slow),
        pytest.param(EquinoxNet, "light", "fsdp", marks=pytest.mark.slow),
        pytest.param(with_linen, "full", "fsdp", marks=pytest.mark.slow),
        pytest.param(wrapped, "host", "fsdp", marks=pytest.mark.external),
    ],
)
def test_each_level_trains_the_same_weights(build, level, strategy):
    recomputed = trained(build, remat=True, remat_level=level, strategy=strategy, devices=2)
    assert_same_weights(trained(build, devices=1), recomputed)


def test_the_light_level_repeats_no_product_and_the_full_one_does():
    def products(**options):
        trainer = trainer_for(models.listed(), devices=1, **options)
        return trainer.train_step.lower(trainer.state, next(trainer.batches(rows()))).as_text().count("dot_general")

    assert products() == products(remat=True, remat_level="light") < products(remat=True)


def test_a_tiny_loop_with_a_recomputed_block_compiles():
    def loss(params, x):
        return jnp.sin(jnp.sin(jnp.sin(params["w"] * x)))

    trainer = trainer_for({"w": 0.0}, loss=loss, remat=True, accumulate=2, devices=1)
    trainer.fit(np.ones(16), steps=1)
    assert trainer.model["w"] == pytest.approx(-0.05)


def test_an_effect_inside_the_model_happens_once():
    calls = []

    def loss(model, batch):
        x = batch["x"]
        for block in model.layers:
            x = block(x)
            io_callback(lambda: calls.append(1), None)
        return jnp.square(x).mean(-1)

    trainer_for(models.listed(), loss=loss, remat=True, devices=1).fit(rows(16), steps=1)
    assert len(calls) == 3


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=8), st.integers(0, 20))
def test_the_cuts_are_the_cheapest_that_keep_each_block_small(items, most):
    sizes, prices = [size for size, _ in items], [*(price for _, price in items), 0]

    def least(start):
        ends = (end for end in range(start + 1, len(sizes) + 1) if end == start + 1 or sum(sizes[start:end]) <= most)
        return min((prices[end] + least(end) for end in ends), default=0)

    spans = list(_cheapest_cuts(sizes, prices, most))
    assert [at for span in spans for at in span] == list(range(len(sizes)))
    assert all(len(span) == 1 or sum(sizes[span.start : span.stop]) <= most for span in spans)
    assert sum(prices[span.stop] for span in spans) == least(0)
