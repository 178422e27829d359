"""Iterables. Every host goes through all their examples and keeps its own rows, so they too give one result."""

import contextlib
import copy
import itertools
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxpar._activity import doing
from jaxpar._files._writing import jsonable
from jaxpar.data._native import Unsized


class Stream(Unsized):
    """`wraps` are the maps that follow the iterable. They run later than it does, and on this host's rows alone."""

    def __init__(self, iterable: Iterable[Any], wraps: tuple[Callable[[Any], Any], ...] = ()) -> None:
        self.iterable, self._wraps = iterable, wraps

    def __iter__(self) -> Iterator[Any]:
        """The examples as evaluation with seed 0 sees them."""
        from jaxpar.data._sources import read  # That module makes streams.

        return (read(self.holding({n: example}), n, (0, 0, n)) for n, example in enumerate(self.iterable))

    def each(self, wrap: Callable[[Any], Any]) -> "Stream":
        return Stream(self.iterable, (*self._wraps, wrap))

    def holding(self, examples: dict[int, Any]) -> "Stream":
        """A source of just these examples, by their place in the epoch."""
        return Stream(examples, self._wraps)

    def locate(self, index: int) -> tuple[Any, int]:
        source = self.iterable
        for wrap in self._wraps:
            source = wrap(source)
        return source, index


class Cursor:
    """One epoch of an iterable, from its start or from a `state`."""

    def __init__(self, iterable: Any, epoch: int, state: Any = None) -> None:
        if hasattr(iterable, "set_epoch"):
            iterable.set_epoch(epoch)
        self._iterable, self._first_state = iterable, None
        if state is not None and hasattr(iterable, "load_state_dict"):
            self._first_state = copy.deepcopy(iterable.state_dict())
            iterable.load_state_dict(copy.deepcopy(state))
        self.examples: Iterator[Any] = iter(iterable)
        self._getter = getattr(iterable, "state_dict", None) if hasattr(iterable, "load_state_dict") else None
        if self._getter is None:
            for getter, setter in (("state_dict", "load_state_dict"), ("get_state", "set_state")):
                if hasattr(self.examples, getter) and hasattr(self.examples, setter):
                    self._getter = getattr(self.examples, getter)
                    if state is not None:
                        getattr(self.examples, setter)(copy.deepcopy(state))

    def state(self) -> Any:
        """What leads back to the next example, if the iterable has that and JSON can hold it."""
        with contextlib.suppress(TypeError, ValueError):
            state = self._getter and self._getter()
            return json.loads(json.dumps(state, default=jsonable, allow_nan=False))
        return None

    def skip(self, count: int) -> None:
        with doing("reading an iterable up to the run's step", patient=True):
            deque(itertools.islice(self.examples, count), maxlen=0)

    def close(self) -> None:
        """A state that was loaded would otherwise be where the iterable's next use starts."""
        if self.examples is not self._iterable and hasattr(self.examples, "close"):
            self.examples.close()
        if self._first_state is not None:
            self._iterable.load_state_dict(self._first_state)
