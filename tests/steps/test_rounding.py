"""What 16 bits must not spoil: the gradient of a table, and a pytree's frozen constants."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxpar
from jaxpar.backend._compiled import collectives_in
from jaxpar.models._blocks import Table
from tests.toy import make_trainer

ONE_TOKEN = np.full((16, 256), 3, np.int32)
ZEROS = np.zeros((8, 1), np.float32)


def in_turn(table, ids):
    return jax.lax.map(lambda column: table[column], ids.T).swapaxes(0, 1)


TABLES = {
    "pytree": lambda: ({"table": ZEROS}, lambda model, ids: model["table"][ids]),
    "scaled": lambda: ({"table": ZEROS.T}, lambda model, ids: jnp.take(2 * model["table"], ids, axis=1)[0] / 2),
    "in a scan": lambda: ({"table": ZEROS}, lambda model, ids: in_turn(model["table"], ids.repeat(4, 1))),
    "nnx": lambda: (nnx.Embed(8, 1, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)), lambda model, ids: model(ids)),
    "linen": lambda: (linen.Embed(8, 1).bind({"params": {"embedding": ZEROS}}), lambda model, ids: model(ids)),
    "equinox": lambda: (eqx.nn.Embedding(weight=ZEROS), lambda model, ids: jax.vmap(jax.vmap(model))(ids)),
    "jaxpar": lambda: (Table(8, 1, nnx.Rngs(0)), lambda model, ids: model(ids)),
}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("pytree", {"devices": 1}),
        ("nnx", {"devices": 4}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *((kind, {"devices": 4}) for kind in TABLES if kind != "nnx"),
                ("pytree", {"devices": 4, "strategy": "pmap", "accumulate": 2}),
                ("nnx", {"devices": 1, "precision": "float32"}),
                ("nnx", {"devices": 4, "strategy": "fsdp", "precision": "float16"}),
                ("nnx", {"devices": 3, "exact": jaxpar.Exact(4)}),
            ]
        ),
    ],
)
def test_a_token_in_4096_places_gets_its_whole_gradient(kind, options):
    model, look_up = TABLES[kind]()

    def loss(model, ids):
        found = look_up(model, ids)
        assert found.dtype.itemsize == 2
        return found.astype(jnp.float32)

    trainer = make_trainer(model, optax.sgd(1), loss, **{"precision": "bfloat16", **options})
    [before] = map(np.array, trainer.state.params.values())
    trainer.fit(ONE_TOKEN, steps=1)
    [after] = trainer.state.params.values()
    np.testing.assert_allclose((before - after).ravel(), np.eye(8)[3], atol=1e-6)


def test_each_lookup_reaches_its_own_row_and_no_device_sends_its_lookups():
    rng = np.random.default_rng(0)
    data = {"ids": rng.integers(50, size=(13, 5)), "pull": rng.normal(size=(13, 5, 3))}
    expected = np.zeros((50, 3))
    np.add.at(expected, data["ids"], data["pull"] / data["pull"].size)

    def loss(model, batch):
        return model["table"][batch["ids"]] * batch["pull"]

    trainer = make_trainer({"table": np.zeros((50, 3))}, optax.sgd(-1), loss, devices=4, precision="bfloat16")
    step = trainer.train_step.lower(trainer.state, next(trainer.batches(data)))
    trainer.fit(data, steps=1)
    np.testing.assert_allclose(trainer.model["table"], expected, atol=2e-4)
    assert {each.kind for each in collectives_in(step.compile().as_text(), 4)} == {"all-reduce"}
    assert "tensor<4x50x3xbf16>" in step.as_text()  # Each device's sums, as they are sent.


FREQUENCIES = (10_000 ** -np.linspace(0.01, 1, 8)).astype(np.float32)
PLACES = np.arange(4000, 4016, dtype=np.int32)
ANGLES = np.arange(4016, dtype=np.float32)[:, None] * FREQUENCIES


def in_blocks(model, places):
    @jax.checkpoint
    def layer(_, frequencies):
        return None, jax.lax.cond(frequencies[0] > 0, jnp.cos, jnp.sin, places[:, None] * frequencies)

    return jax.lax.scan(layer, None, model["by layer"])[1][1]


@pytest.mark.parametrize(
    ("cosines", "options"),
    [
        (lambda model, places: jnp.cos(jnp.outer(places, model["vector"])), {}),
        (lambda model, places: jnp.cos(2 * np.pi * model["turns"] * places[:, None]), {"exact": jaxpar.Exact(4)}),
        (lambda model, places: jnp.cos(jnp.take(model["angles"], places, axis=0)), {"strategy": "fsdp"}),
        (lambda model, places: jnp.cos(places[:, None].astype(float) @ model["by layer"][:1]), {}),
        (in_blocks, {"strategy": "pmap"}),
    ],
)
def test_frozen_constants_keep_their_precision(cosines, options):
    model = {"w": 1.0, "vector": FREQUENCIES, "turns": FREQUENCIES / (2 * np.pi), "angles": ANGLES}
    model["by layer"] = np.stack([FREQUENCIES] * 2)

    def output(model, batch):
        return model["w"] * cosines(model, batch["places"])

    def loss(model, batch):
        return jnp.abs(output(model, batch) - batch["y"])

    trainer = make_trainer(model, optax.sgd(0), loss, trainable="w", precision="bfloat16", devices=2, **options)
    data = {"places": PLACES, "y": np.cos(PLACES[:, None] * FREQUENCIES.astype(np.float64))}
    np.testing.assert_allclose(trainer.predict(data, output), data["y"], atol=2**-8)
    assert trainer.fit(data, steps=1)[0]["loss"] < 2**-8


def test_frozen_layers_still_compute_in_16_bits():
    key = jax.random.key(0)
    layers = [eqx.nn.Conv1d(2, 2, 1, key=key), jnp.ravel, eqx.nn.LayerNorm(6), eqx.nn.MLP(6, 1, 4, 1, key=key)]

    def loss(layers, x):
        x = x.reshape(-1, 2, 3).astype(jnp.bfloat16)
        for layer in layers:
            x = jax.vmap(layer)(x)
            assert x.dtype == jnp.bfloat16
        return x

    trainer = make_trainer(layers, loss=loss, trainable="3/layers/1", precision="bfloat16")
    text = trainer.train_step.lower(trainer.state, next(trainer.batches(np.ones((16, 6))))).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line or "stablehlo.convolution" in line]
    assert len(products) >= 3 and not any("f32" in line for line in products)
