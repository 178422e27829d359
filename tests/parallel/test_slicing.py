"""A weight is split where its name or its annotation says, and the result is that of plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AxisType

import jaxpar

X = np.random.default_rng(0).normal(size=(7, 8)).astype(np.float32)
# By their shapes alone, all would be split along their longer axis.
SPECS = {"a": ("fsdp", "tp"), "b": (None, "model"), "c": (None, None)}
EXPECTED = {"a": (2, 16), "b": (16, 2), "c": (8, 16)}
SHAPES = {"a": (8, 16), "b": (16, 8), "c": (8, 16)}


def first(name):
    return lambda *_: jnp.asarray(np.random.default_rng(ord(name)).normal(size=SHAPES[name]) / 4, jnp.float32)


def forward(weights, x):
    return (jnp.tanh(jnp.tanh(x @ weights["a"]) @ weights["b"]) @ weights["c"]).sum(1) ** 2


class WithNnx(nnx.Module):
    def __init__(self):
        self.dropout = nnx.Dropout(0.0, rngs=nnx.Rngs(0))
        for name, spec in SPECS.items():
            setattr(self, name, nnx.Param(nnx.with_partitioning(first(name), spec)()))

    def __call__(self, x):
        return forward({name: getattr(self, name)[...] for name in SPECS}, self.dropout(x))


class WithLinen(linen.Module):
    mesh: jax.sharding.Mesh | None = None

    @linen.compact
    def __call__(self, x):
        boxed = {name: linen.with_partitioning(first(name), spec, self.mesh) for name, spec in SPECS.items()}
        return forward({name: self.param(name, boxed[name]) for name in SPECS}, x)


def mesh_of(kind):
    return jax.make_mesh((2, 2, 2), ("fsdp", "tp", "model"), (kind,) * 3)


def built_under(kind):
    with jax.set_mesh(mesh_of(kind)):
        return WithNnx()


def bound(module):
    return module.bind(module.init(jax.random.key(0), X))


MODELS = {
    "a function": lambda: WithNnx,
    "built under an automatic mesh": lambda: built_under(AxisType.Auto),
    "built under an explicit mesh": lambda: built_under(AxisType.Explicit),
    "linen": lambda: bound(WithLinen()),
    "linen with its own mesh": lambda: bound(WithLinen(mesh_of(AxisType.Auto))),
}


def trained(model, loss=lambda model, x: model(x), **options):
    """One step of SGD, which must be plain JAX's. Returns the shape of a device's slice of each weight and moment."""
    trainer = jaxpar.Trainer(model, optax.sgd(0.1, 0.9), loss, batch_size=7, devices=4, **options)
    trainer.fit(X, steps=1)
    start = {name: first(name)() for name in SHAPES}
    gradients = jax.grad(lambda weights: forward(weights, X).mean())(start)
    for name, weight in trainer.state.params.items():
        np.testing.assert_allclose(np.asarray(weight), start[name[0]] - 0.1 * gradients[name[0]], atol=1e-5)
    parts = trainer.state.params, trainer.state.opt_state
    return [[x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(part)] for part in parts]


@pytest.mark.parametrize("kind", MODELS)
def test_annotated_weights_and_their_moments_are_split_as_the_model_says(kind):
    model = (lambda: WithNnx()) if kind == "a function" else MODELS[kind]()
    assert trained(model, strategy="fsdp") == [list(EXPECTED.values())] * 2
    assert trained(model, strategy="pmap") == [list(SHAPES.values())] * 2


def test_names_choose_the_axes_of_any_model_and_overrule_annotations():
    plain = {name: first(name)() for name in SHAPES}
    axes = {"*": 0, "b": -1, "c": None}
    assert trained(plain, forward, strategy="fsdp", fsdp_axes=axes)[0] == list(EXPECTED.values())
    assert trained(lambda: WithNnx(), strategy="fsdp", fsdp_axes={"a": 1})[0][0] == (8, 4)
    with pytest.raises(jaxpar.InputError, match=r"the axis 2, but a has the shape \(8, 16\)"):
        trained(plain, forward, strategy="fsdp", fsdp_axes={"a": 2})


def test_a_mesh_that_is_still_set_is_refused_with_the_fix():
    with jax.set_mesh(mesh_of(AxisType.Auto)), pytest.raises(jaxpar.InputError, match="train after that block"):
        trained(WithNnx())


def test_a_constraint_on_an_activation_is_refused_with_its_line():
    def loss(model, x):
        return model(jax.lax.with_sharding_constraint(x, jax.P("fsdp")))

    with pytest.raises(jaxpar.InputError, match=r"test_slicing\.py:\d+ .*Remove"):
        trained(lambda: WithNnx(), loss)
