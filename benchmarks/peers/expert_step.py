"""A train step in bfloat16 as big_vision or MaxText would write it. Nothing is masked, checked or counted.

Under FSDP each array is split along its longest axis, a layer casts its weights where it uses them, and each layer's
output is constrained to be split by row. XLA places the collectives.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.large_models import Job

_SMALLEST_SPLIT = 2**18


def compiled(job: Job, devices: Sequence[Any], compiler_options: Mapping[str, Any]) -> Any:
    mesh = Mesh(np.array(devices), ("devices",))
    whole, by_rows = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("devices"))
    batch_size = job.rows * len(devices)

    def sharding_of(array: jax.ShapeDtypeStruct) -> NamedSharding:
        if job.strategy != "fsdp" or array.size < _SMALLEST_SPLIT:
            return whole
        return NamedSharding(mesh, PartitionSpec(*[None] * int(np.argmax(array.shape)), "devices"))

    @functools.cache
    def constrained(layer: Any) -> type:
        def call(self: Any, *args: Any, **kwargs: Any) -> jax.Array:
            out = layer.__call__(self, *args, **kwargs)
            return jax.lax.with_sharding_constraint(out, by_rows) if len(out) == batch_size else out

        return type(layer.__name__, (layer,), {"__call__": call})

    model = nnx.eval_shape(job.build) if job.strategy == "fsdp" else job.build()
    model.train()
    for _, layer in list(nnx.iter_modules(model)):
        if hasattr(layer, "dtype"):
            vars(layer)["dtype"] = jnp.bfloat16
        if job.strategy == "fsdp" and callable(layer):
            object.__setattr__(layer, "__class__", constrained(type(layer)))
    graph, params, rest = nnx.graphdef(model), nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param))

    def mean_loss(params: nnx.State, rest: nnx.State, batch: Any) -> tuple[jax.Array, nnx.State]:
        merged = nnx.merge(graph, params, rest, copy=True)
        return job.loss(merged, batch).mean(), nnx.state(merged, nnx.Not(nnx.Param))

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        params, rest, opt_state = state
        (loss, rest), gradients = jax.value_and_grad(mean_loss, has_aux=True)(params, rest, batch)
        updates, opt_state = job.optimizer.update(gradients, opt_state, params)
        return (optax.apply_updates(params, updates), rest, opt_state), loss

    state = (params, rest, jax.eval_shape(job.optimizer.init, params))
    shardings = jax.tree.map(sharding_of, state)
    batch = {name: jax.ShapeDtypeStruct((batch_size, *x.shape[1:]), x.dtype) for name, x in job.data.items()}
    jitted = jax.jit(step, donate_argnums=0, in_shardings=(shardings, by_rows), out_shardings=(shardings, whole))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
    return jitted.lower(shapes, batch).compile(dict(compiler_options))
