"""Trains a small `lm` with dropout and augmentation, as a process of its own or as a rank of a job.

`python -m tests.exact.program DATA OUT STRATEGY` writes one run with `exact=` and one without into the folder OUT.
"""

import json
import sys
from pathlib import Path

import numpy as np
import optax
from flax import nnx

import jaxpar
from experiments.shared import catalog
from experiments.shared.experiment import Experiment


class Dropping(nnx.Module):
    def __init__(self, layer):
        self.layer, self.dropout = layer, nnx.Dropout(0.2, rngs=nnx.Rngs(1))

    @property
    def dtype(self):
        return self.layer.dtype

    def __call__(self, x):
        return self.layer(self.dropout(x))


def misspelt(example, rng):
    return example | {"inputs": np.where(rng.random(16) < 0.1, 0, example["inputs"])}


def train(data, out, **options):
    settings = catalog.settings_type("lm")(data=data, batch_size=11, decoder=(1, 16, 2), length=16)
    experiment = catalog.subclass_in("experiments.lm.experiment", Experiment)(settings)
    model, examples = experiment.model(nnx.Rngs(0)), experiment.train_data()
    model.norm = Dropping(model.norm)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))
    trainer = jaxpar.Trainer(model, optimizer, experiment.loss, batch_size=11, out=out, **options)
    history = trainer.fit(jaxpar.data.map(examples, misspelt), steps=10, log_every=5)
    scores = trainer.evaluate(experiment.test_data()) if options["exact"] else None
    if jaxpar.cluster.rank() == 0:
        Path(f"{out}.json").write_text(json.dumps({"history": history, "scores": scores}))


if __name__ == "__main__":
    data, out, strategy = sys.argv[1:]
    jaxpar.init()
    for name, exact in (("exact", jaxpar.Exact(8)), ("usual", None)):
        train(data, f"{out}/{name}", strategy=strategy, exact=exact)
