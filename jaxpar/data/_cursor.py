"""A place in an iterable, and how to come back to it."""

import contextlib
import copy
import itertools
import json
from collections import deque
from collections.abc import Iterator
from typing import Any

from jaxpar._activity import doing
from jaxpar.storage import jsonable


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
