"""How the work is split."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpar
from jaxpar.parallel import per_device


@pytest.mark.parametrize("strategy", ["sharded", "pmap", "fsdp"])
def test_each_device_works_on_its_own_rows(strategy):
    def rows_seen(model, batch):
        return per_device(lambda weight, rows: weight * jnp.full_like(rows, len(rows)), model["w"])(batch["x"] + 1)

    options = {"batch_size": 24, "accumulate": 2, "devices": 4, "strategy": strategy}
    trainer = jaxpar.Trainer({"w": np.float32(10)}, optax.identity(), rows_seen, **options)

    assert trainer.predict({"x": np.zeros(24, np.float32)}, rows_seen).tolist() == [30] * 24
