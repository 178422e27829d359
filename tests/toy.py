"""The small model and data that most tests share, and a reference loop that uses no jaxpar."""

import jax
import numpy as np
import optax
from flax import nnx

import jaxpar

FEATURES, CLASSES = 6, 3
SKIPPING = jaxpar.Tolerance(non_finite_steps=25)


class Net(nnx.Module):
    def __init__(self, dropout=0.25, width=8, seed=0):
        rngs = nnx.Rngs(seed)
        self.hidden = nnx.Linear(FEATURES, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(width, CLASSES, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.tanh(self.norm(self.hidden(x)))))


def loss(model, batch):
    logits = model(batch["x"])
    per_example = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return per_example, {"accuracy": logits.argmax(-1) == batch["label"]}


def logits_of(model, batch):
    return model(batch["x"])


def make_data(length=103, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(length, FEATURES)).astype(np.float32)
    return {"x": x, "label": (x[:, :CLASSES] + rng.normal(size=(length, CLASSES))).argmax(-1).astype(np.int32)}


def as_list(data):
    return [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]


def jitter(example, rng):
    return {**example, "x": example["x"] + rng.normal(scale=0.1, size=FEATURES).astype(np.float32)}


def make_trainer(model=None, optimizer=None, loss=loss, **options):
    options = {"batch_size": 16, "devices": 1, "quiet": True, **options}
    return jaxpar.Trainer(Net() if model is None else model, optimizer or optax.sgd(0.1), loss, **options)


def weights(model):
    """Parameters and running statistics, by path."""
    state = nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat))
    return {"/".join(map(str, path)): np.asarray(variable[...]) for path, variable in nnx.to_flat_state(state)}


def assert_close(actual, expected, atol=1e-5):
    """With atol=0, equal to the bit."""
    actual, expected = (weights(x) if isinstance(x, nnx.Module) else x for x in (actual, expected))
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, atol=atol, rtol=0, err_msg=jax.tree_util.keystr(path))


@nnx.jit
def _plain_step(model, optimizer, batch):
    optimizer.update(model, nnx.grad(lambda model: loss(model, batch)[0].mean())(model))


_SGD = optax.sgd(0.1)


def plain_loop(model, data, steps, optimizer=_SGD):
    """Stock Flax on one device, with no padding. `steps` lists each step's indices."""
    optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    for indices in steps:
        _plain_step(model, optimizer, {name: column[indices] for name, column in data.items()})
    return model


def in_order(length, batch_size, epochs=1):
    return [np.arange(start, min(start + batch_size, length)) for start in range(0, length, batch_size)] * epochs
