import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from jaxpar.models import Gpt2, Gpt2Config


def test_an_id_beyond_the_vocabulary_is_named_and_other_large_integers_pass():
    def loss(model, batch):
        logits = model(jnp.where(batch["times"] > 0, batch["tokens"], 0)[:, :-1])
        return logits.mean((1, 2)) * batch["times"][:, 0]

    model = Gpt2(Gpt2Config(9, 0, 4, 0, 4, 1, 4), nnx.Rngs(0))
    trainer = jaxpar.Trainer(model, optax.sgd(0), loss, batch_size=3, devices=2, quiet=True)
    data = {"tokens": np.ones((7, 4), np.int32), "times": np.full((7, 4), 5000)}
    data["tokens"][6, 1] = 1234

    for call in (
        lambda: trainer.evaluate(data),
        lambda: trainer.predict(data, loss),
        lambda: trainer.fit(data, epochs=1),
    ):
        with pytest.raises(jaxpar.InputError, match=r"id 1234 is beyond.*end at 8"):
            call()
    assert np.isfinite(trainer.evaluate({name: x[:6] for name, x in data.items()})["loss"])


def test_shards_that_no_device_can_hold_are_refused():
    def build():
        return Gpt2(Gpt2Config(9, 0, 4, 1, 112_000, 1, 448_000), nnx.Rngs(0))

    with pytest.raises(jaxpar.InputError, match=r"weights take 30\d GB on a device"):
        jaxpar.Trainer(build, optax.sgd(0), lambda model, batch: 0, batch_size=2, devices=2, strategy="fsdp")
