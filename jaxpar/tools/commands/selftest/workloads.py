"""The self-test's models and made-up data, and a training loop written without jaxpar."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxpar
from jaxpar.models import Block, BlockConfig

_CLASSES = 8
_QUEUED = 8  # Steps that the bare loop may run ahead. With many more, a CPU's collectives can deadlock.


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nnx.Module]
    example_shape: tuple[int, ...]
    batch_size: int
    precision: str = "float32"

    def data(self, count: int) -> dict[str, np.ndarray]:
        x = np.random.default_rng(0).standard_normal((count, *self.example_shape), np.float32)
        return {"x": x, "label": (np.arange(count) * 5 % _CLASSES).astype(np.int32)}

    def trainer(self, **options: Any) -> "jaxpar.Trainer":
        options.setdefault("precision", self.precision)
        return jaxpar.Trainer(self.build, optimizer(), loss, batch_size=self.batch_size, quiet=True, **options)


def optimizer() -> optax.GradientTransformation:
    """Not Adam, which would hide a wrong factor in the gradient."""
    return optax.sgd(0.02, momentum=0.9)


def loss(model: Any, batch: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]).astype(jnp.float32), batch["label"])


def _drawn() -> dict[str, Any]:
    """A layer's options for weights that NumPy draws. JAX would take seconds to compile each shape's draw."""
    rng = np.random.default_rng(0)

    def kernel_init(_: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32) * math.prod(shape[:-1]) ** -0.5, dtype)

    return {"kernel_init": kernel_init, "rngs": nnx.Rngs(0)}


class ConvNet(nnx.Module):
    def __init__(self, width: int, depth: int, dropout: float = 0) -> None:
        rngs, drawn, inputs = nnx.Rngs(0), _drawn(), [3] + [width] * (depth - 1)
        self.convolutions = nnx.List([nnx.Conv(size, width, (3, 3), use_bias=False, **drawn) for size in inputs])
        self.norms = nnx.List([nnx.BatchNorm(width, rngs=rngs) for _ in inputs])
        self.dropout = nnx.Dropout(dropout, rngs=rngs) if dropout else None
        self.head = nnx.Linear(width, _CLASSES, **drawn)

    def __call__(self, x: jax.Array) -> jax.Array:
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = nnx.silu(norm(convolution(x)))
        x = x.mean((1, 2))
        return self.head(self.dropout(x) if self.dropout else x)


class Transformer(nnx.Module):
    """Causal, with a padding mask made from the example."""

    def __init__(self, width: int, depth: int, heads: int) -> None:
        rngs, drawn = nnx.Rngs(0), _drawn()
        config = BlockConfig(width, heads, 4 * width, norm_first=True, dropout=0, attention_dropout=0)
        self.first = nnx.Linear(8, width, **drawn)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(depth)])
        self.head = nnx.Linear(width, _CLASSES, **drawn)

    def __call__(self, x: jax.Array) -> jax.Array:
        mask, x = (x[..., 0] > -1).at[:, 0].set(True)[:, None, None], self.first(x)
        for block in self.blocks:
            x = block(x, mask, causal=True)
        return self.head(x.mean(1))


def mlp(width: int, depth: int) -> nnx.Module:
    drawn, sizes = _drawn(), [64] + [width] * depth
    layers = [each for size in sizes[:-1] for each in (nnx.Linear(size, width, **drawn), jnp.tanh)]
    return nnx.Sequential(*layers, nnx.Linear(width, _CLASSES, **drawn))


def bare_loop(work: Workload, data: dict[str, np.ndarray]) -> Callable[[int], float]:
    """A function that takes so many more steps and returns the last one's loss. It checks and logs nothing."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    whole, by_rows = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("rows")))
    model, sgd = work.build(), optimizer()
    for _, layer in nnx.iter_modules(model):
        if hasattr(layer, "dtype"):
            vars(layer)["dtype"] = work.precision
    graph, params, stats = nnx.graphdef(model), nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param))
    state, structure = jax.tree.flatten(jax.device_put((params, stats, sgd.init(params)), whole, may_alias=False))
    starts = range(0, len(data["x"]), work.batch_size)
    batches = [{name: column[start : start + work.batch_size] for name, column in data.items()} for start in starts]

    def mean_loss(params: nnx.State, stats: nnx.State, batch: Any) -> tuple[jax.Array, nnx.State]:
        merged = nnx.merge(graph, params, stats, copy=True)
        return loss(merged, batch).mean(), nnx.state(merged, nnx.Not(nnx.Param))

    @jax.jit(donate_argnums=0, out_shardings=whole)
    def step(state: list[jax.Array], batch: Any) -> tuple[list[jax.Array], jax.Array]:
        params, stats, moments = jax.tree.unflatten(structure, state)
        (value, stats), gradients = jax.value_and_grad(mean_loss, has_aux=True)(params, stats, batch)
        updates, moments = sgd.update(gradients, moments)
        return jax.tree.leaves((optax.apply_updates(params, updates), stats, moments)), value

    def run(steps: int) -> float:
        nonlocal state
        losses = []
        for number in range(steps):
            state, value = step(state, jax.device_put(batches[number % len(batches)], by_rows))
            losses.append(value)
            jax.block_until_ready(losses[-_QUEUED - 1 : -_QUEUED])
        return float(jax.block_until_ready((state, value))[1])

    return run
