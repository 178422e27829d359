"""Two ways to keep XLA from rounding by context.

It fuses neighbouring operations, and a fused product and sum round once instead of twice. What is a neighbour changes
with the topology. A CPU's compiler drops `optimization_barrier` before it fuses, so both ways rest on a zero that the
compiler can't know to be one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxpar.parallel._programs import Program, bare


def hidden_zero(integer: jax.Array) -> jax.Array:
    """From any integer that is known only at run time: a square leaves 0 or 1 when it is divided by 4."""
    return (integer * integer) & 2


def hidden(constants: Sequence[Any], zero: jax.Array) -> list[jax.Array]:
    """XLA moves a constant into a branch only for one device, and there turns a division by it into a product."""
    return [jnp.where(zero == 0, x, jnp.zeros_like(x)) for x in constants]


def sealed(
    program: Program, inputs: Sequence[Any], zero: jax.Array, edge: Callable[[Any], Any] = list
) -> list[jax.Array]:
    """Runs `program` as a branch that is always taken. XLA compiles a branch by itself, whatever is around it.

    Arrays go in and out as vectors, so that no choice of layout does. Inside the branch, they pass through `edge`.
    """
    jaxpr = bare(program)

    def shaped(vectors: Sequence[jax.Array], variables: Sequence[Any]) -> list[jax.Array]:
        return [x.reshape(variable.aval.shape) for x, variable in zip(vectors, variables, strict=True)]

    def run(*vectors: jax.Array) -> list[jax.Array]:
        return edge(_as_vectors(jax.core.eval_jaxpr(jaxpr, (), *shaped(edge(vectors), jaxpr.invars))))

    def never(*_: jax.Array) -> list[jax.Array]:
        return _as_vectors([zeros_for(result) for result in jaxpr.outvars])

    return shaped(jax.lax.switch(zero, [run, never], *_as_vectors(inputs)), jaxpr.outvars)


def _as_vectors(arrays: Sequence[Any]) -> list[Any]:
    return [x.reshape(-1) if jnp.ndim(x) > 1 else x for x in arrays]


def zeros_for(variable: Any) -> jax.Array:
    return jnp.zeros(variable.aval.shape, variable.aval.dtype)


@jax.custom_jvp
def _pinned(x: jax.Array, zero: jax.Array) -> jax.Array:
    bits = jnp.dtype(f"uint{8 * x.dtype.itemsize}")
    return jax.lax.bitcast_convert_type(jax.lax.bitcast_convert_type(x, bits) ^ zero.astype(bits), x.dtype)


_pinned.defjvps(lambda change, *_: change, None)
pinned = jax.jit(_pinned)
"""The floats `x`, rounded to their type here and now. Unlike a branch, it leaves XLA free to fuse and to split."""
