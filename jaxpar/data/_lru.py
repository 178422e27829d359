"""A bounded cache that threads share."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Lru(Generic[T]):
    """Drops the least recently used values once their costs exceed `capacity`. It is pickled empty."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._values: OrderedDict[int, tuple[T, int]] = OrderedDict()
        self._cost = 0
        self._lock = threading.Lock()
        self._loading: dict[int, threading.Lock] = {}

    def __reduce__(self) -> Any:
        return Lru, (self.capacity,)

    def __contains__(self, key: int) -> bool:
        return key in self._values

    def get(self, key: int, load: Callable[[int], tuple[T, int]]) -> T:
        """`load(key)` gives a missing value and its cost. Threads that want the same one wait for a single load."""
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key][0]
            turn = self._loading.setdefault(key, threading.Lock())
        with turn:
            value, cost = self._values.get(key) or load(key)
            with self._lock:
                self._loading.pop(key, None)
                if key not in self._values:
                    self._values[key] = value, cost
                    self._cost += cost
                while self._cost > self.capacity and len(self._values) > 1:
                    self._cost -= self._values.popitem(last=False)[1][1]
        return value
