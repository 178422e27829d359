import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpar
from jaxpar.steps._options import LossScale
from tests.toy import SKIPPING, assert_close, loss, make_data, make_trainer


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float64"])
def test_layers_compute_in_the_precision_and_master_weights_stay_wide(precision):
    seen = set()

    def watching(model, batch):
        seen.add((str(batch["x"].dtype), str(model.norm(model.hidden(batch["x"])).dtype)))
        return loss(model, batch)

    trainer = make_trainer(loss=watching, precision=precision, devices=3, strategy="pmap")
    plain = make_trainer(loss=lambda model, batch: (model.norm(model.hidden(batch["x"])), loss(model, batch))[1])
    for each in (trainer, plain):
        each.fit(make_data(), epochs=1)

    assert seen == {("float32", precision)}
    assert {str(w.dtype) for w in trainer.state.weights.values()} == {
        precision if precision == "float64" else "float32"
    }
    assert_close(trainer.model, plain.model, atol=1e-5 if precision == "float64" else 2e-2)
    assert jnp.zeros(1).dtype == jnp.float32


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["sharded", "pmap", "fsdp"])
def test_an_infinity_on_one_device_skips_the_step_everywhere(strategy):
    data = make_data(64)
    data["x"][45, 0] = np.inf
    trainer = make_trainer(
        optimizer=optax.adam(0.1), devices=4, strategy=strategy, ema=jaxpar.Ema(0.9), tolerance=SKIPPING
    )

    def snapshot():
        state = trainer.state
        leaves = jax.tree.leaves((state.weights, state.opt_state, state.ema))
        return [np.array(shard.data) for leaf in leaves for shard in leaf.addressable_shards]

    trainer.fit(data, steps=2, shuffle=False)
    before = snapshot()
    trainer.fit(data, steps=3, shuffle=False)
    assert_close(snapshot(), before, atol=0)

    [record] = trainer.fit(data, steps=4, shuffle=False)
    assert (trainer.step, trainer.state.skipped, record["skipped"], record["examples"]) == (4, 1, 1, 48)
    assert np.isfinite(record["loss"])


@pytest.mark.slow
def test_the_accelerators_way_of_skipping_agrees_with_the_cpus(monkeypatch):
    data = make_data(48)
    data["x"][20] = np.inf
    trainers = []
    for tuning in ("on", "off"):
        monkeypatch.setenv("JAXPAR_TUNING", tuning)
        trainers.append(make_trainer(optimizer=optax.sgd(0.1, 0.9), devices=2, ema=jaxpar.Ema(0.5), tolerance=SKIPPING))
        [record] = trainers[-1].fit(data, epochs=1, shuffle=False)
    assert record["skipped"] == 1
    assert_close(*(jax.tree.leaves((t.state.weights, t.state.opt_state, t.state.ema)) for t in trainers), atol=1e-6)


def test_many_non_finite_steps_in_a_row_stop_the_run():
    data = make_data()
    data["label"][:] = 255
    with pytest.raises(jaxpar.NonFiniteError, match=r"25 steps in a row.*label outside the classes"):
        make_trainer(tolerance=SKIPPING).fit(data, epochs=10)


def test_loss_scaling_backs_off_from_overflow_and_rescues_tiny_gradients():
    def product(params, batch):
        return (params["w"] * batch["x"]).astype(jnp.float32) * batch["factor"]

    def train(factor, steps):
        trainer = make_trainer({"w": 0.0}, optax.sgd(1 / factor), product, precision="float16", batch_size=1)
        trainer.fit({"x": np.ones(1, np.float16), "factor": np.float32([factor])}, steps=steps)
        return float(trainer.model["w"]), int(trainer.state.skipped), float(trainer.state.loss_scale.factor)

    assert train(2.0**-30, 1) == (-1, 0, 2**15)
    assert train(8.0, 4) == (-1, 3, 2**12)


def test_the_loss_scale_doubles_after_2000_good_steps():
    assert LossScale(8.0, 1998).after(jnp.array(True)) == (8, 1999)
    assert LossScale(8.0, 1999).after(jnp.array(True)) == (16, 0)
