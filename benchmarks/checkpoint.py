"""How long a checkpoint of ResNet-50 with Adam holds up the loop, as a share of the whole save."""

import dataclasses
import statistics
import tempfile
import time

import jax
import numpy as np
import optax
from flax import nnx

import jaxpar
from benchmarks.timing import Figures
from jaxpar.models import ResNet
from jaxpar.runs import Store
from jaxpar.storage import Location


def run(rounds: int) -> list[Figures]:
    jaxpar.init()
    rng = np.random.default_rng(0)

    def drawn(like: jax.Array) -> np.ndarray:
        """Zeros would compress to nothing."""
        return rng.standard_normal(like.shape, np.float32).astype(like.dtype)

    model = nnx.Sequential(ResNet("resnet50", rngs=nnx.Rngs(0)), nnx.Linear(2048, 1000, rngs=nnx.Rngs(0)))
    state = jaxpar.Trainer(model, optax.adam(1e-3), lambda model, batch: 0, batch_size=1).state
    state = jax.tree.map(lambda x: jax.device_put(drawn(x), x.sharding), state)
    stalls, wholes = [], []
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Location.of(folder), {})
        for step in range(1 + rounds):
            state = jax.block_until_ready(dataclasses.replace(state, step=0 * state.step + step))
            start = time.perf_counter()
            store.save(state, None, {})
            stalls.append(time.perf_counter() - start)
            store.wait()
            wholes.append(time.perf_counter() - start)
    shares = [stall / whole for stall, whole in zip(stalls[1:], wholes[1:], strict=True)]
    values = {
        "MB": sum(leaf.nbytes for leaf in jax.tree.leaves(state)) // 10**6,
        "stall seconds": statistics.median(stalls[1:]),
        "blocking seconds": statistics.median(wholes[1:]),
        "ratio": statistics.median(shares),
        "lowest": min(shares),
        "highest": max(shares),
        "target below": 0.1,
    }
    return [Figures("checkpoint of ResNet-50 with Adam", values)]
