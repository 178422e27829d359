"""Refuses random numbers that Python draws while JAX traces, since every step would get the same ones."""

import contextlib
import inspect
import pickle
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import numpy as np

from jaxpar._errors import InputError, users_line
from jaxpar._jaxpr import Frames

Result = TypeVar("Result")


def frozen_draw(line: str) -> InputError:
    return InputError(
        f"The code at {line} uses a value that changes whenever Python runs it, such as a number from np.random or "
        "random. JAX runs it once, so every step would get the same one. Draw with jax.random, from ctx.keys for each "
        "row or from ctx.key for the whole batch."
    )


def definition_of(fn: Callable[..., Any]) -> Frames:
    """The frame to name if no operation inside the user's function is to blame."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return [(code.co_filename, code.co_firstlineno)] if code else []


def without_draws(run: Callable[[], Result], fn: Callable[..., Any]) -> Result:
    """Calls `run`, which traces the user's `fn`. Refuses draws from a global generator, or one that `fn` names."""
    own = _generators_of(inspect.unwrap(fn))
    before, result = (_states(own), _states([random, np.random])), run()
    if _states(own) != before[0]:
        raise frozen_draw(users_line(definition_of(fn)))
    if _states([random, np.random]) != before[1]:
        with _noting_draws() as lines:  # It may have been a loader's thread.
            run()
        if lines:
            raise frozen_draw(lines[0])
    return result


def _generators_of(fn: Any) -> list[Any]:
    try:
        named = inspect.getclosurevars(fn)
    except (TypeError, ValueError):  # It is no plain function, or a variable of its closure isn't set yet.
        return []
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return [x for x in (*named.nonlocals.values(), *named.globals.values()) if isinstance(x, kinds)]


def _states(generators: list[Any]) -> bytes:
    def state(generator: Any) -> Any:
        if hasattr(generator, "getstate"):
            return generator.getstate()
        return generator.get_state() if hasattr(generator, "get_state") else generator.bit_generator.state

    return pickle.dumps(list(map(state, generators)))


@contextlib.contextmanager
def _noting_draws() -> Iterator[list[str]]:
    """Lists the user's lines that draw from a global generator in this thread."""
    lines: list[str] = []
    thread = threading.current_thread()

    def noting(draw: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            lines.extend([users_line()] if threading.current_thread() is thread else [])
            return draw(*args, **kwargs)

        return noted

    with contextlib.ExitStack() as stack:
        for module in (random, np.random):
            for name, draw in list(vars(module).items()):
                if isinstance(getattr(draw, "__self__", None), random.Random | np.random.RandomState):
                    stack.enter_context(mock.patch.object(module, name, noting(draw)))
        yield lines
