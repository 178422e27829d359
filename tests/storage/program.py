"""`python -m tests.storage.program RUN`: trains, and predicts beside the run."""

import sys

import numpy as np
import optax

import jaxpar
from tests.toy import Net, jitter, logits_of, make_data, make_trainer

MOMENTUM = optax.sgd(0.1, momentum=0.9)


def train(run, **options):
    trainer = make_trainer(Net(width=64), MOMENTUM, out=run, **options)
    started_at = trainer.step
    return trainer, started_at, trainer.fit(jaxpar.data.map(make_data(), jitter), epochs=3, val=make_data(9))


if __name__ == "__main__":
    jaxpar.init()
    trainer, _, _ = train(sys.argv[1], devices=None, strategy="fsdp")
    rows = trainer.predict(make_data(21), logits_of, out=f"{sys.argv[1]}-predictions").arrays
    np.testing.assert_allclose(rows, trainer.model(make_data(21)["x"]), atol=1e-5)
