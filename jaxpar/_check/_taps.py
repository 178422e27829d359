"""Notes what goes into and comes out of each layer while a loss is traced, to tell where two runs first part."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax.extend import core

from jaxpar._trees import PyTree
from jaxpar.parallel._collectives import sum_type

_ARRAYS_PER_CALL = 4
_active: ContextVar["Taps"] = ContextVar("jaxpar_taps")


class Taps:
    """Keeps two numbers for each local row of each array: a fixed projection, and the row's norm.

    Attributes:
        places: In call order, a description of each array and what must match for two runs' arrays to be comparable.
        digests: `[rows, 2]` for each of them.
    """

    def __init__(self, rows: int) -> None:
        self.places: list[tuple[str, tuple[int, ...]]] = []
        self.digests: list[jax.Array] = []
        self._rows, self._trace = rows, core.get_opaque_trace_state()
        self._callers = ["the loss function"]
        self._paths: dict[int, tuple[Any, ...]] = {}

    @contextlib.contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        """`model` must be the step's private copy, since its layers change class."""
        for path, layer in list(nnx.iter_modules(model)) if isinstance(model, nnx.Module) else ():
            if callable(layer):
                self._paths[id(layer)] = path
                object.__setattr__(layer, "__class__", _tapped(type(layer)))
        token = _active.set(self)
        try:
            with linen.intercept_methods(self._intercept):
                yield
        finally:
            _active.reset(token)

    def _intercept(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        is_call = context.method_name == "__call__" and context.module.scope is not None
        return self.around(context.module, context.module.path if is_call else None, call, args, kwargs)

    def around(self, layer: Any, path: tuple[Any, ...] | None, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # Values inside a scan, a vmap or a remat can't leave it, so the layer around it answers for them.
        if path is None or core.get_opaque_trace_state() != self._trace:
            return call(*args, **kwargs)
        name = f"the layer {'/'.join(map(str, path))!r}" if path else "the model"
        name += f" ({type(layer).__name__})"
        self._note(f"the input of {name}, computed in {self._callers[-1]}", (args, kwargs))
        self._callers.append(name)
        try:
            result = call(*args, **kwargs)
        finally:
            self._callers.pop()
        self._note(f"the output of {name}", result)
        return result

    def _note(self, description: str, tree: PyTree) -> None:
        leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Module | nnx.Rngs))
        for array in [leaf for leaf in leaves if self._has_rows(leaf)][:_ARRAYS_PER_CALL]:
            rows = jax.lax.stop_gradient(array).real.reshape(self._rows, -1).astype(sum_type(array.real.dtype))
            rows = jnp.where(jnp.isfinite(rows), rows, 0)
            projection = (rows * jnp.sin(12.9898 * jnp.arange(1, rows.shape[1] + 1, dtype=rows.dtype))).sum(1)
            self.places.append((description, (len(array) // self._rows, *array.shape[1:])))
            self.digests.append(jnp.stack([projection, jnp.linalg.norm(rows, axis=1)], 1))

    def _has_rows(self, leaf: Any) -> bool:
        is_numeric = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.number)
        return is_numeric and leaf.ndim > 0 and leaf.size > 0 and len(leaf) % self._rows == 0


@functools.cache
def _tapped(layer_type: Any) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        taps = _active.get()
        return taps.around(self, taps._paths.get(id(self)), functools.partial(layer_type.__call__, self), args, kwargs)

    return type(layer_type)(layer_type.__name__, (layer_type,), {"__call__": call})
