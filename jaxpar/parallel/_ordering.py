"""Has each convolution's kernel gradient computed before its input gradient.

Left to itself, a GPU's compiler puts all kernel gradients off to the end of the step. Every layer's input and output
gradient stay in memory until then.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding

from jaxpar.parallel._programs import CALLS, Program, bare, equation_of, with_body, with_equations


def kernel_gradients_first(split: NamedSharding | None, program: Program) -> Program:
    """`split` is how the rows of global arrays lie; None in one device's own program."""

    def edited(equation: Any) -> Any:
        if equation.primitive in CALLS:
            return with_body(equation, kernel_gradients_first(split, equation.params["jaxpr"]))
        if equation.primitive.name != "conv_general_dilated" or not _is_usual(equation, split):
            return equation
        convolve = functools.partial(equation.primitive.bind, **equation.params)
        ordered = _in_order(convolve, equation.invars[0].aval, equation.invars[1].aval, split)
        return equation_of(ordered, equation.invars, equation).replace(outvars=equation.outvars)

    return with_equations(program, list(map(edited, bare(program).eqns)))


def _is_usual(convolution: Any, split: NamedSharding | None) -> bool:
    x, numbers = convolution.invars[0].aval, convolution.params["dimension_numbers"]
    has_rows_first = numbers.lhs_spec[0] == numbers.out_spec[0] == 0 and convolution.params["batch_group_count"] == 1
    divides = split is None or x.shape[0] % split.mesh.size == 0
    return has_rows_first and divides and jnp.issubdtype(x.dtype, jnp.floating)


def _in_order(convolve: Callable[..., Any], x_like: Any, kernel_like: Any, split: NamedSharding | None) -> Any:
    def forward(x: Any, kernel: Any) -> tuple[jax.Array, Any]:
        # Each is kept for the other's gradient, if that is wanted.
        kept = x.value if kernel.perturbed else None, kernel.value if x.perturbed else None
        return convolve(x.value, kernel.value), kept

    def own_share(x: jax.Array, of_output: jax.Array) -> jax.Array:
        like = jnp.zeros(kernel_like.shape, kernel_like.dtype)
        return jax.linear_transpose(lambda kernel: convolve(x, kernel), like)(of_output)[0][None]

    def backward(kept: Any, of_output: Any) -> tuple[Any, Any]:
        (x, kernel), of_x, shares = kept, None, None
        if isinstance(of_output, SymbolicZero):
            return None, None
        if x is not None:  # Device by device, so that the input gradient doesn't wait for their sum.
            shares = _on_each_device(own_share, split)(x, of_output)
        if kernel is not None:
            # Only small arrays pass the barrier, so it keeps nothing from being fused into the convolutions.
            kernel, shares = jax.lax.optimization_barrier((kernel, shares))
            like = jax.ShapeDtypeStruct(x_like.shape, x_like.dtype)
            (of_x,) = jax.linear_transpose(lambda x: convolve(x, kernel), like)(of_output)
        return of_x, None if shares is None else jax.lax.reduce_sum(shares, (0,))

    ordered = jax.custom_vjp(lambda x, kernel: convolve(x, kernel))
    ordered.defvjp(forward, backward, symbolic_zeros=True)
    return ordered


def _on_each_device(fn: Callable[..., Any], split: NamedSharding | None) -> Callable[..., Any]:
    if split is None:
        return fn
    return jax.shard_map(fn, mesh=split.mesh, in_specs=split.spec, out_specs=split.spec, check_vma=False)
