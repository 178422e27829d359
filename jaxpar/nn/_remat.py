"""Recomputes named parts of a model in the backward pass, in place of keeping their activations.

A part's calls are only marked while the model is traced, and the marked stretches of the program are then put under
`jax.checkpoint`. So the part runs as it always does: with any arguments, the same dropout masks and its own state.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from flax import linen, nnx

from jaxpar._errors import InputError
from jaxpar._jaxpr import recomputing
from jaxpar._trees import matching

_calls = itertools.count()


def parts_named(remat: str | Sequence[str] | None, model: Any, weights: Iterable[str]) -> frozenset[str]:
    """The paths of the modules that these globs match, and of all modules inside them."""
    patterns = [] if remat is None else [remat] if isinstance(remat, str) else remat
    if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"remat must be globs over the names of modules, such as 'blocks/*', not {remat!r}.")
    if patterns and not isinstance(model, nnx.Module | linen.Module):
        raise InputError("remat names parts of an NNX or a Linen module. For other models, use jax.checkpoint.")
    paths = {name[:at]: None for name in weights for at, letter in enumerate(name) if letter == "/"}
    return frozenset(path for pattern in patterns for path in matching(pattern, paths, "module"))


def marking(model: Any, parts: frozenset[str]) -> AbstractContextManager[None]:
    """Inside, these parts of a step's private copy of the model leave their mark on what they compute."""
    if not parts:
        return contextlib.nullcontext()
    if isinstance(model, nnx.Module):
        for path, module in list(nnx.iter_modules(model)):
            if (name := "/".join(map(str, path))) in parts:
                object.__setattr__(module, "__class__", _marked(type(module), name))

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        name = None if context.module.scope is None else "/".join(context.module.path)
        return (_with_mark(call, name, context.method_name) if name in parts else call)(*args, **kwargs)

    return linen.intercept_methods(intercept)


@functools.cache
def _marked(kind: type, name: str) -> type:
    """A part may be run through `__call__`, or through methods of its own."""
    own = {method for base in kind.__mro__ if not base.__module__.startswith("flax.") for method in vars(base)}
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
