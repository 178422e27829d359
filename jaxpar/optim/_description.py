"""What an optimizer is made of. An optax transformation is two functions, so that is read from what they close over."""

import contextlib
import functools
import numbers
import types
from collections.abc import Iterator, Mapping
from typing import Any

import optax

_OWN = ("optax.", "jaxpar.optim.")
_PLUMBING = ("chain", "named_chain", "with_extra_args_support", "identity")
_MOST_PARTS = 2000


def parts_of(optimizer: Any) -> list[str]:
    """Such as `scale_by_adam(b1=0.9, b2=0.999)`: each transformation and schedule, with its numbers."""
    parts, waiting = [], [optimizer.update]
    seen: dict[int, Any] = {}  # It holds them, so that no id is used twice.
    while waiting and len(seen) < _MOST_PARTS:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        inner = dict(_inside(value))
        waiting += [each for each in inner.values() if callable(each) or isinstance(each, list | tuple | dict)][::-1]
        if isinstance(value, types.FunctionType) and str(value.__module__).startswith(_OWN):
            name = value.__qualname__.partition(".")[0]
            if name not in _PLUMBING and not name.startswith("_"):
                parts.append(f"{name}({', '.join(_settings(inner))})")
    return parts


def _inside(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                yield name, cell.cell_contents
    elif isinstance(value, optax.GradientTransformation):
        yield "update", value.update
    elif isinstance(value, list | tuple):
        yield from enumerate(value[:_MOST_PARTS])
    elif isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, functools.partial):
        yield from {"function": value.func, "arguments": value.args, **value.keywords}.items()
    elif isinstance(value, types.MethodType):
        yield "owner", vars(value.__self__) if type(value.__self__).__module__.startswith(_OWN) else None
    elif type(value).__module__.startswith(_OWN):
        yield from getattr(value, "__dict__", {}).items()


def _settings(values: Mapping[Any, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, numbers.Real):
            yield f"{name}={value}"
        elif isinstance(value, dict) and len(value) < 20:
            yield from (f"{key}={each}" for key, each in value.items() if isinstance(each, numbers.Real))
