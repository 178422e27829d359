"""As lean a loop as JAX allows: the state is a flat, donated list, and nothing is loaded, masked, checked or logged."""

from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.workload import Epoch, Workload

_QUEUED = 16  # With 32 steps queued, XLA's CPU collectives can deadlock.


def epochs(work: Workload, devices: int) -> Epoch:
    mesh = Mesh(np.array(jax.devices()[:devices]), ("batch",))
    whole, by_rows = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))
    model, optimizer = nnx.clone(work.model), optax.adam(work.learning_rate)
    model.train()
    for number, (_, layer) in enumerate(list(nnx.iter_modules(model))):
        if isinstance(layer, nnx.Dropout) and layer.rngs is None:
            layer.rngs = nnx.data(nnx.Rngs(number).default)
        if work.precision != "float32" and getattr(layer, "dtype", False) is None:
            vars(layer)["dtype"] = work.precision
    graph, params, stats = nnx.graphdef(model), nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param))
    leaves, structure = jax.tree.flatten((params, stats, optimizer.init(params)))
    leaves = jax.device_put([leaf.copy() for leaf in leaves], whole)
    batches = [
        jax.device_put({name: column[start : start + work.batch_size] for name, column in work.data.items()}, by_rows)
        for start in range(0, len(work.data["label"]), work.batch_size)
    ]

    def mean_loss(params: nnx.State, stats: nnx.State, batch: Any) -> tuple[jax.Array, nnx.State]:
        merged = nnx.merge(graph, params, stats, copy=True)
        return work.loss(merged, batch).mean(), nnx.state(merged, nnx.Not(nnx.Param))

    @jax.jit(donate_argnums=0, out_shardings=whole)
    def step(leaves: list[jax.Array], batch: Any) -> tuple[list[jax.Array], jax.Array]:
        params, stats, opt_state = jax.tree.unflatten(structure, leaves)
        (loss, stats), gradients = jax.value_and_grad(mean_loss, has_aux=True)(params, stats, batch)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return jax.tree.leaves((optax.apply_updates(params, updates), stats, opt_state)), loss

    def epoch(shuffle: bool) -> float:
        """It never shuffles, and reads its losses only for the comparison of the unshuffled first epoch."""
        nonlocal leaves
        losses = []
        for batch in batches:
            leaves, loss = step(leaves, batch)
            losses.append(loss)
            if len(losses) > _QUEUED:
                losses[-_QUEUED - 1].block_until_ready()
        jax.block_until_ready(leaves)
        return float("nan") if shuffle else float(np.mean(jax.device_get(losses)))

    return epoch
