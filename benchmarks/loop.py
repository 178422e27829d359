"""`Trainer.fit`, shuffling and loading included, against a hand-written jitted loop on batches already in place."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxpar
from benchmarks.timing import Comparison, interleave
from experiments.cifar.resnet import ResNet

BATCH_SIZE = 128


def _mlp() -> nnx.Module:
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(784, 256, rngs=rngs), nnx.relu, nnx.Linear(256, 10, rngs=rngs))


def _resnet() -> nnx.Module:
    return ResNet(10, depth=20, rngs=nnx.Rngs(0))


def _loss(model: Any, batch: dict[str, jax.Array]) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["image"]), batch["label"])


def _with_jaxpar(model: nnx.Module, data: dict[str, np.ndarray], devices: int) -> Callable[[], int]:
    trainer = jaxpar.Trainer(model, optax.adam(1e-3), _loss, batch_size=BATCH_SIZE, devices=devices, quiet=True)

    def epoch() -> int:
        trainer.fit(data, epochs=trainer.epoch + 1)
        jax.block_until_ready(trainer.state)
        return len(data["label"])

    return epoch


def _by_hand(model: nnx.Module, data: dict[str, np.ndarray], devices: int) -> Callable[[], int]:
    """As lean as JAX allows: the state is a flat, donated list, and nothing is loaded, masked, checked or logged."""
    mesh = Mesh(np.array(jax.devices()[:devices]), ("batch",))
    whole, by_rows = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))
    optimizer = optax.adam(1e-3)
    graph = nnx.graphdef(model)
    params, stats = nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param))
    leaves, structure = jax.tree.flatten((params, stats, optimizer.init(params)))
    leaves = jax.device_put(leaves, whole)
    batches = [
        jax.device_put({name: column[start : start + BATCH_SIZE] for name, column in data.items()}, by_rows)
        for start in range(0, len(data["label"]), BATCH_SIZE)
    ]

    def mean_loss(params: nnx.State, stats: nnx.State, batch: Any) -> tuple[jax.Array, nnx.State]:
        merged = nnx.merge(graph, params, stats, copy=True)
        return _loss(merged, batch).mean(), nnx.state(merged, nnx.Not(nnx.Param))

    @jax.jit(donate_argnums=0, out_shardings=whole)
    def step(leaves: list[jax.Array], batch: Any) -> tuple[list[jax.Array], jax.Array]:
        params, stats, opt_state = jax.tree.unflatten(structure, leaves)
        (loss, stats), gradients = jax.value_and_grad(mean_loss, has_aux=True)(params, stats, batch)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return jax.tree.leaves((optax.apply_updates(params, updates), stats, opt_state)), loss

    def epoch() -> int:
        nonlocal leaves
        losses = []
        for batch in batches:
            leaves, loss = step(leaves, batch)
            losses.append(loss)
            # With 32 steps queued, XLA's CPU collectives can deadlock. This wait leaves the devices 16 to work on.
            if len(losses) > 16:
                losses.pop(0).block_until_ready()
        jax.block_until_ready(leaves)
        return len(data["label"])

    return epoch


def compare(name: str, devices: int, rounds: int) -> Comparison:
    build, shape, steps, target = {"mlp": (_mlp, (784,), 400, 0.75), "resnet20": (_resnet, (32, 32, 3), 3, 0.95)}[name]
    rng = np.random.default_rng(0)
    examples = steps * BATCH_SIZE
    data = {
        "image": rng.random((examples, *shape), np.float32),
        "label": rng.integers(10, size=examples, dtype=np.int32),
    }
    runs = {"jaxpar": _with_jaxpar(build(), data, devices), "hand-written": _by_hand(build(), data, devices)}
    return interleave(f"{name}, {devices} device(s)", runs, rounds=rounds, target=target)


def run(rounds: int) -> list[Comparison]:
    jaxpar.init(cpu_devices=2)
    counts = [count for count in (1, 2) if count <= jax.device_count()]
    return [compare(name, devices, rounds) for name in ("mlp", "resnet20") for devices in counts]
