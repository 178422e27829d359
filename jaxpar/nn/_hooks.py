"""Hooks around the calls of a model's layers: one marks them for recomputation, and one watches their arrays.

A part that is to be recomputed only leaves a mark, and the traced program is edited afterwards. So it runs as it always
does: with any arguments, the same dropout masks and its own state.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import jax
from flax import linen, nnx

from jaxpar._errors import InputError
from jaxpar._jaxpr import recomputing, trace_state
from jaxpar._trees import PyTree, matching, name_of
from jaxpar.nn._adopt import is_module

_calls = itertools.count()
Note = Callable[[str, Any], Any]
"""Gets an array and a description of its place, and returns the array to go on with."""

_ARRAYS_PER_CALL = 4
_active: ContextVar["_Taps"] = ContextVar("jaxpar_taps")


def parts_named(remat: bool | str | Sequence[str] | None, model: Any, weights: Iterable[str]) -> frozenset[str]:
    """The paths of the modules that these globs match, and of all modules inside them."""
    patterns = [] if remat is None or isinstance(remat, bool) else [remat] if isinstance(remat, str) else remat
    if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(
            f"remat must be True, False or globs over the names of modules, such as 'blocks/*', not {remat!r}."
        )
    has_modules = any(map(is_module, jax.tree.leaves(model, is_leaf=is_module)))
    if patterns and not (isinstance(model, nnx.Module | linen.Module) or has_modules):
        raise InputError("remat names modules, and a plain pytree has none. Give remat=True, which finds its blocks.")
    paths = {name[:at]: None for name in weights for at, letter in enumerate(name) if letter == "/"}
    return frozenset(path for pattern in patterns for path in matching(pattern, paths, "module"))


def marking(model: Any, parts: frozenset[str]) -> AbstractContextManager[None]:
    """Inside, these parts of a step's private copy of the model leave their mark on what they compute."""
    if not parts:
        return contextlib.nullcontext()
    for name, module in list(_modules_of(model)):
        if name in parts:
            kind: type = type(module)
            object.__setattr__(module, "__class__", _marked(kind, name))

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        name = None if context.module.scope is None else "/".join(context.module.path)
        return (_with_mark(call, name, context.method_name) if name in parts else call)(*args, **kwargs)

    return linen.intercept_methods(intercept)


def _modules_of(model: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The modules of NNX or Equinox in a model, by their paths."""
    if isinstance(model, nnx.Module):
        yield from (("/".join(map(str, path)), module) for path, module in nnx.iter_modules(model))
        return
    for path, part in jax.tree.leaves_with_path(model, is_leaf=lambda node: node is not model and is_module(node)):
        if is_module(part):
            yield name + name_of(path), part
            yield from _modules_of(part, f"{name}{name_of(path)}/")


@functools.cache
def _marked(kind: type, name: str) -> type:
    """A part may be run through `__call__`, or through methods of its own."""
    own = {
        method
        for base in kind.__mro__
        if not base.__module__.startswith(("flax.", "equinox._"))
        for method in vars(base)
    }
    wanted = ["__call__", *(method for method in own if not method.startswith("_"))]
    found = {method: inspect.getattr_static(kind, method, None) for method in wanted}
    marked = {
        method: _with_mark(fn, name, method)
        for method, fn in found.items()
        if inspect.isfunction(fn) and (method in own or callable(kind))
    }
    return type(kind)(kind.__name__, (kind,), marked)


def _with_mark(fn: Callable[..., Any], name: str, method: str) -> Callable[..., Any]:
    @functools.wraps(fn)
    def marked(*args: Any, **kwargs: Any) -> Any:
        # Methods that run one after another make one stretch, but each whole call makes its own.
        number = next(_calls) if method == "__call__" else ""
        with recomputing(f"{name.replace('/', '.')}:{number}"):
            return fn(*args, **kwargs)

    return marked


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
