"""Rules reach into every kind of nested call, and a kind that jaxpar doesn't know is never passed over."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpar
from jaxpar import _jaxpr
from jaxpar._jaxpr import Fact, Flow, Kind, Nest, Trait, programs

ROWS = 613


def with_own_gradient(fn):
    custom = jax.custom_vjp(lambda x: fn(x))
    custom.defvjp(lambda x: (fn(x), None), lambda _, gradient: (gradient,))
    return custom


WRAPPERS = {
    Nest.CALL: jax.jit,
    Nest.REMAT: jax.checkpoint,
    Nest.CUSTOM: with_own_gradient,
    Nest.COND: lambda fn: lambda x: jax.lax.cond(jnp.ones((), bool), fn, lambda x: x, x),
    Nest.SCAN: lambda fn: lambda x: jax.lax.scan(lambda x, _: (fn(x), None), x, length=2)[0],
    Nest.WHILE: lambda fn: lambda x: jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, fn(c[1])), (0, x))[1],
}


def followed(fn):
    program, flow = jax.make_jaxpr(fn)(jnp.ones((ROWS, 2))), Flow(ROWS)
    return program, flow, flow.through(program, [Fact(Trait.LOCAL, runs=(1,))])[0]


@pytest.mark.parametrize("nest", WRAPPERS)
def test_markers_and_crossings_are_found_inside(nest):
    program, flow, result = followed(WRAPPERS[nest](lambda x: jnp.tanh(_jaxpr.marked(x, "here"))))
    assert programs.nest_of(program.eqns[-1]) is nest
    assert Trait.LOCAL in flow.marked["here"][0].traits and result.crossing is None
    assert followed(WRAPPERS[nest](lambda x: x - x.max(0)))[2].crossing.kind is Kind.COMBINES


@pytest.fixture
def unknown_call(monkeypatch):
    """As if a release of JAX had renamed the primitive of `jax.checkpoint`."""
    monkeypatch.delitem(programs._NESTS, "remat2")
    return jax.checkpoint


def test_rows_count_as_crossed_inside_an_unknown_call(unknown_call):
    _, flow, result = followed(unknown_call(lambda x: jnp.tanh(_jaxpr.marked(x, "here"))))
    assert result.crossing.kind is Kind.UNKNOWN and flow.marked["here"][0].crossing


def trainer_for(loss, **options):
    table = {"table": np.zeros((4, 2), np.float32)}
    return jaxpar.Trainer(table, optax.sgd(1.0), loss, batch_size=2, quiet=True, **options)


def looked_up(model, tokens):
    return model["table"][tokens].astype(jnp.float32).sum(2).mean(1)


def test_a_16_bit_lookup_inside_an_unknown_call_is_refused(unknown_call):
    trainer = trainer_for(lambda model, x: unknown_call(looked_up)(model, x), devices=1, precision="bfloat16")
    with pytest.raises(jaxpar.InputError, match=r"test_nesting\.py.*inside JAX's remat2.*16-bit table"):
        trainer.fit(np.zeros((2, 4), np.int32), steps=1)


def test_an_exact_product_inside_an_unknown_call_is_refused(unknown_call):
    def loss(model, x):
        return jaxpar.parallel.per_device(unknown_call(lambda x: x @ model["table"]))(x).sum(1)

    with pytest.raises(jaxpar.InputError, match=r"inside JAX's remat2.*make a product exact"):
        trainer_for(loss, devices=1, exact=jaxpar.Exact(2)).evaluate(np.zeros((2, 4), np.float32))


def test_a_16_bit_table_inside_per_device_gets_its_whole_gradient():
    def loss(model, tokens):
        return jaxpar.parallel.per_device(looked_up, model)(tokens)

    trainer = trainer_for(loss, devices=2, precision="bfloat16")
    trainer.fit(np.zeros((2, 2048), np.int32), steps=1)
    np.testing.assert_array_equal(trainer.model["table"][0], [-1, -1])


def test_a_split_weight_may_enter_a_cond():
    def loss(model, x):
        return jax.lax.cond(model["table"][0, 0] == 0, lambda: x @ model["table"], lambda: x[:, :2]).sum(1)

    trainer = trainer_for(loss, devices=2, strategy="fsdp")
    trainer.fit(np.ones((2, 4), np.float32), steps=1)
    np.testing.assert_array_equal(trainer.model["table"], -np.ones((4, 2)))
