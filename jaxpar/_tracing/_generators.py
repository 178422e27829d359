"""Catches a draw from Python's or NumPy's global generator, even one that leaves no mark on a trace."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from jaxpar._errors import users_line


def generator_states() -> object:
    """Equal before and after some code, unless that code or another thread drew a number."""
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest


@contextlib.contextmanager
def noting_draws() -> Iterator[list[str]]:
    """Lists the user's lines that draw in this thread. Loaders may be drawing in others."""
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
