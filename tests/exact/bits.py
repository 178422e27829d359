"""What the tests compare."""

import jax
import numpy as np
import optax

import jaxpar
from jaxpar._trees import named_leaves
from tests import toy

CLIPPED_ADAM = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-2))


def trainer_on(devices, strategy="sharded", model=None, optimizer=CLIPPED_ADAM, loss=toy.loss, lanes=8, **options):
    options = {"batch_size": 21, "exact": lanes and jaxpar.Exact(lanes)} | options
    return toy.make_trainer(model, optimizer, loss, devices=devices, strategy=strategy, **options)


def bits_of(tree):
    leaves = {name: np.asarray(leaf) for name, leaf in named_leaves(jax.device_get(tree)).items()}
    assert all(np.isfinite(leaf.astype(complex)).all() for leaf in leaves.values())
    return {name: leaf.tobytes() for name, leaf in leaves.items()}


def differing(one, other):
    one, other = bits_of(one), bits_of(other)
    assert one.keys() == other.keys()
    return [name for name in one if one[name] != other[name]]
