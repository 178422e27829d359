"""Trains the experiments' own models on their own data, as a process of its own or as a rank of a job.

`python -m tests.exact.program OPTIONS` takes JSON: the `data` folder, and under `runs` the arguments of each `train`.
"""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import optax
from flax import nnx

import jaxpar
from experiments.partseg import pointnet
from experiments.partseg.layers import Mlp, dense
from experiments.shared import catalog
from experiments.shared.experiment import Experiment

SETTINGS = {
    "digits": {"batch_size": 20},
    "cifar": {"batch_size": 11, "depth": 8, "width": 4, "image_size": 8},
    "partseg": {"batch_size": 7, "model": "pointnet", "points": 8},
    "lm": {"batch_size": 11, "decoder": (1, 16, 2), "length": 16},
}


class Dropping(nnx.Module):
    def __init__(self, layer):
        self.layer, self.dropout = layer, nnx.Dropout(0.2, rngs=nnx.Rngs(1))

    @property
    def dtype(self):
        return self.layer.dtype

    def __call__(self, x):
        return self.layer(self.dropout(x))


def narrow_pointnet():
    """Inside, a new PointNet has a sixteenth of its channels, and no more layers in an MLP than it needs."""

    def narrow(channels):
        return sum(divmod(channels, 16))  # Coordinates and categories stay.

    def mlp(inputs, widths, *args, **more):
        return Mlp(narrow(inputs), list(map(narrow, widths[-2 if widths[-1] == 1024 else -1 :])), *args, **more)

    transform_net = pointnet.TransformNet
    return mock.patch.multiple(
        pointnet,
        Mlp=mlp,
        dense=lambda inputs, *args, **more: dense(narrow(inputs), *args, **more),
        TransformNet=lambda channels, size, rngs: transform_net(channels, narrow(size), rngs),
    )


def noisy(example, rng):
    return example | {"image": example["image"] + rng.normal(0, 0.1, (8, 8, 1)).astype(np.float32)}


def misspelt(example, rng):
    return example | {"inputs": np.where(rng.random(16) < 0.1, 0, example["inputs"])}


def job(name, data):
    """The experiment, its model and its training data, with dropout and augmentation added where it has none."""
    settings = catalog.settings_type(name)(data=None if name == "digits" else f"{data}/{name}", **SETTINGS[name])
    experiment = catalog.subclass_in(f"experiments.{name}.experiment", Experiment)(settings)
    with narrow_pointnet():
        model, examples = experiment.model(nnx.Rngs(0)), experiment.train_data()
    if name == "cifar":  # Compiling is most of the time. This block has a stride, and a convolution for its shortcut.
        model.blocks, model.head = nnx.List([model.blocks[1]]), nnx.Linear(8, 3, rngs=nnx.Rngs(0))
    if layer := {"cifar": "head", "partseg": "classifier", "lm": "norm"}.get(name):
        setattr(model, layer, Dropping(getattr(model, layer)))
    augment = {"digits": noisy, "lm": misspelt}.get(name)
    return experiment, model, jaxpar.data.map(examples, augment) if augment else examples


class Kill(jaxpar.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, trainer, logs):
        if logs["step"] == self.step and jaxpar.cluster.rank() == jaxpar.cluster.world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)


def train(data, name, out, steps, lanes, kill_at=None, save_every=None, **options):
    experiment, model, examples = job(name, data)
    trainer = jaxpar.Trainer(
        model,
        optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3)),
        experiment.loss,
        batch_size=experiment.settings.batch_size,
        exact=lanes and jaxpar.Exact(lanes),
        ema=jaxpar.Ema(0.9) if name == "digits" else None,
        out=out,
        checkpoints=jaxpar.Checkpoints(every_steps=save_every, every_epochs=None),
        callbacks=[Kill(kill_at)] if kill_at else [],
        **options,
    )
    history = trainer.fit(examples, steps=steps, log_every=5)
    assert not trainer.state.skipped
    scores = trainer.evaluate(experiment.test_data()) if lanes else None
    if jaxpar.cluster.rank() == 0:
        Path(f"{out}.json").write_text(json.dumps({"history": history, "scores": scores}))


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    jaxpar.init()
    for run in given["runs"]:
        train(given["data"], **run)
