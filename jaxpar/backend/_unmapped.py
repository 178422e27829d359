"""Keeps a kernel out of `jax.vmap`.

JAX's rule for cuDNN's attention works only if every array is mapped along its first axis and the mask has all heads.
A mask of that size would cost the memory that the kernel saves.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

Function = Callable[..., Any]


def unless_mapped(kernel: Function, plain: Function) -> Function:
    """`kernel`, but `plain` under a `vmap`, even one that is added after tracing. Both take arrays and give one.

    A `custom_vmap` can't be differentiated, so the forward and the backward pass each have their own.
    """

    def forward(*arrays: Any) -> tuple[jax.Array, Any]:
        kept: list[Any] = []

        def by_kernel(*arrays: Any) -> tuple[jax.Array, list[jax.Array]]:
            result, pullback = jax.vjp(kernel, *arrays)
            residuals, structure = jax.tree.flatten(pullback)
            kept[:] = structure, [(x.shape, x.dtype) for x in residuals]
            return result, residuals

        def by_plain(*arrays: Any) -> tuple[jax.Array, list[jax.Array]]:
            return plain(*arrays), [jnp.zeros(*like) for like in kept[1]]  # Its backward pass starts from `arrays`.

        result, residuals = _either(by_kernel, by_plain)(*arrays)
        return result, (arrays, jax.tree.unflatten(kept[0], residuals))

    def backward(kept: Any, of_result: jax.Array) -> Any:
        return _either(
            lambda arrays, pullback, of_result: _floats(pullback(of_result)),
            lambda arrays, pullback, of_result: _floats(jax.vjp(plain, *arrays)[1](of_result)),
        )(*kept, of_result)

    chosen = jax.custom_vjp(lambda *arrays: _either(kernel, plain)(*arrays))
    chosen.defvjp(forward, backward)
    return chosen


def _either(alone: Function, mapped: Function) -> Function:
    def rule(_: int, is_mapped: Any, *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda is_so: 0 if is_so else None, tuple(is_mapped))
        results = jax.vmap(mapped, axes)(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    fn = custom_vmap(alone)
    fn.def_vmap(rule)
    return fn


def _floats(gradients: Any) -> Any:
    """A mask's gradient has a type that no program can return."""
    return jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, gradients)
