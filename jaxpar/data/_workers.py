"""An ordered map over background threads, and a cache that such threads share."""

import atexit
import itertools
import logging
import os
import queue
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Generator, Iterable
from concurrent.futures import Future, wait
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_log = logging.getLogger("jaxpar")
_PATIENCE_SECONDS = 120
_EXIT_SECONDS = 10
_THREAD = "jaxpar-loader"

_unfinished: set[Future[Any]] = set()
# Reads that nobody waits for: those inside another read, which is waited for itself, and those that were under way
# when another of their map failed, since they may go on asking a dead server for minutes.
_unawaited: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unfinished.clear)


@atexit.register
def _let_reads_finish() -> None:
    """A daemon thread that returns from C++, such as OpenCV, while Python shuts down aborts the process."""
    wait([future for future in _unfinished.copy() if not future.cancel()], _EXIT_SECONDS)


def let_reads_end() -> None:
    """Waits for the reads that have been asked for. No more start until a loader is asked for its next batch."""
    _wait_for([future for future in _unfinished.copy() if future not in _unawaited])


def _wait_for(reads: Collection[Future[Any]]) -> None:
    while reads and wait(reads, _PATIENCE_SECONDS).not_done:
        _log.warning("No batch has come for %d seconds. Is reading the data blocked?", _PATIENCE_SECONDS)


def ordered_map(fn: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R, None, None]:
    """Yields `fn(item)` in order, computed a few items ahead. With no workers, computes each when it is asked for.

    The threads are daemons, unlike those of `ThreadPoolExecutor`, so a blocked read can't keep the process from ending.
    """
    if not workers:
        yield from map(fn, items)
        return

    tasks: queue.SimpleQueue[tuple[T, Future[R]] | None] = queue.SimpleQueue()

    def work() -> None:
        while (task := tasks.get()) is not None:
            item, future = task
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(item))
                except BaseException as error:
                    future.set_exception(error)

    for _ in range(workers):
        threading.Thread(target=work, name=_THREAD, daemon=True).start()
    items = iter(items)
    pending: deque[Future[R]] = deque()
    try:
        while True:
            for item in itertools.islice(items, workers + 2 - len(pending)):
                pending.append(Future())
                if threading.current_thread().name == _THREAD:
                    _unawaited.add(pending[-1])
                _unfinished.add(pending[-1])
                pending[-1].add_done_callback(_unfinished.discard)
                tasks.put((item, pending[-1]))
            if not pending:
                return
            _wait_for([pending[0]])
            yield pending.popleft().result()
    except Exception:
        _unawaited.update(pending)
        raise
    finally:
        for future in pending:
            future.cancel()
        for _ in range(workers):
            tasks.put(None)


class Lru(Generic[T]):
    """A cache that drops its least recently used values once their costs exceed `capacity`. It is pickled empty."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._values: OrderedDict[Any, tuple[T, int]] = OrderedDict()
        self._cost = 0
        self._lock = threading.Lock()
        self._loading: dict[Any, threading.Lock] = {}

    def __reduce__(self) -> Any:
        return Lru, (self.capacity,)

    def __contains__(self, key: Any) -> bool:
        return key in self._values

    def get(self, key: Any, load: Callable[[Any], tuple[T, int]]) -> T:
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
