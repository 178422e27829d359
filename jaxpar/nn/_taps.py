"""Shows a function what goes into and comes out of each layer while a loss is traced."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
from flax import linen, nnx

from jaxpar._jaxpr import trace_state
from jaxpar._trees import PyTree

Note = Callable[[str, Any], Any]
"""Gets an array and a description of its place, and returns the array to go on with."""

_ARRAYS_PER_CALL = 4
_active: ContextVar["_Taps"] = ContextVar("jaxpar_taps")


@contextlib.contextmanager
def watching(model: Any, note: Note) -> Iterator[None]:
    """Passes each layer's arrays through `note`. `model` must be the step's own copy, since its layers change class."""
    taps = _Taps(note)
    for path, layer in list(nnx.iter_modules(model)) if isinstance(model, nnx.Module) else ():
        if callable(layer):
            taps.paths[id(layer)] = path
            object.__setattr__(layer, "__class__", _tapped(type(layer)))
    token = _active.set(taps)
    try:
        with linen.intercept_methods(taps.intercept):
            yield
    finally:
        _active.reset(token)


class _Taps:
    def __init__(self, note: Note) -> None:
        self.paths: dict[int, tuple[Any, ...]] = {}
        self._note, self._trace = note, trace_state()
        self._callers = ["the loss function"]

    def intercept(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        is_call = context.method_name == "__call__" and context.module.scope is not None
        return self.around(context.module, context.module.path if is_call else None, call, args, kwargs)

    def around(self, layer: Any, path: tuple[Any, ...] | None, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # Values inside a scan, a vmap or a remat can't leave it, so the layer around it answers for them.
        if path is None or trace_state() != self._trace:
            return call(*args, **kwargs)
        name = f"the layer {'/'.join(map(str, path))!r}" if path else "the model"
        name += f" ({type(layer).__name__})"
        args, kwargs = self._noted(f"the input of {name}, computed in {self._callers[-1]}", (args, kwargs))
        self._callers.append(name)
        try:
            result = call(*args, **kwargs)
        finally:
            self._callers.pop()
        return self._noted(f"the output of {name}", result)

    def _noted(self, place: str, tree: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(
            tree, is_leaf=lambda x: isinstance(x, nnx.Module | nnx.Rngs | nnx.Variable)
        )
        arrays = [number for number, leaf in enumerate(leaves) if isinstance(leaf, jax.Array) and leaf.ndim]
        noted = {number: self._note(place, leaves[number]) for number in arrays[:_ARRAYS_PER_CALL]}
        if all(leaf is leaves[number] for number, leaf in noted.items()):
            return tree
        return jax.tree.unflatten(structure, [noted.get(number, leaf) for number, leaf in enumerate(leaves)])


@functools.cache
def _tapped(layer_type: Any) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        taps = _active.get()
        return taps.around(self, taps.paths.get(id(self)), functools.partial(layer_type.__call__, self), args, kwargs)

    return type(layer_type)(layer_type.__name__, (layer_type,), {"__call__": call})
