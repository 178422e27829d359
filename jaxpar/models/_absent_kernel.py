"""A stand-in for cuDNN's attention in a step that is only compiled, since the real kernel needs a GPU for that.

It reads, keeps and writes arrays of the kernel's shapes at the kernel's moments. Its values mean nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxpar._jaxpr import kept_by_light_remat


def _kernel(inputs: Any, results: list[jax.Array]) -> list[jax.Array]:
    """Arrays like `results`, which XLA can make only once all `inputs` are in memory. No row meets another."""
    inputs, results = jax.lax.optimization_barrier((inputs, results))
    read = sum(x.sum((1, 2, 3), keepdims=True) for x in jax.tree.leaves(inputs))
    return jax.lax.optimization_barrier([x * jnp.asarray(read, x.dtype) for x in results])


def _forward(queries: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, Any]:
    made = _kernel([queries, keys, values, bias], [queries, queries[..., :1].astype(jnp.float32)])
    result, log_total = map(kept_by_light_remat, made)
    return result, (queries, keys, values, bias, result, log_total)


def _backward(kept: Any, of_result: jax.Array) -> tuple[Any, ...]:
    return *_kernel([kept, of_result], list(kept[:3])), None


attention = jax.custom_vjp(lambda *inputs: _forward(*inputs)[0])
attention.defvjp(_forward, _backward)
