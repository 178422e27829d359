"""What `fit`, `evaluate` and `predict` all work with: the steps, the loader and a short queue of running steps."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax

from jaxpar._activity import waiting_for
from jaxpar.data._loader import Collate, Loaded, Loader
from jaxpar.data._samplers import Schedule
from jaxpar.parallel._strategy import Strategy
from jaxpar.steps._compiled import Steps
from jaxpar.steps._precision import Precision
from jaxpar.trainer._tolerance import Tolerance

T = TypeVar("T")

_RUN_AHEAD = 2


@dataclass(frozen=True)
class Engine:
    steps: Steps
    strategy: Strategy
    precision: Precision
    tolerance: Tolerance
    seed: int
    workers: int | None
    quiet: bool

    def schedule(self, source: Any, **order: Any) -> Schedule:
        return Schedule(len(source), self.strategy.layout.batch_size, self.seed, **order)

    def loader(self, source: Any, schedule: Schedule, collate: Collate | None) -> Loader:
        return Loader(
            source,
            self.strategy,
            seed=self.seed,
            workers=self.workers,
            collate=collate,
            one_shape=collate is None and schedule.sampler is None,
            skip_limit=self.tolerance.unreadable_examples,
            scope=self.precision.scope,
        )


class InFlight(Generic[T]):
    """Results of dispatched steps, read a few steps late.

    By then they are ready, so reading doesn't leave the devices idle, and the host can't run far enough ahead to pile
    up batches in memory.
    """

    def __init__(self, what: str, read: Callable[[Loaded, T], None]) -> None:
        self._what, self._read = what, read
        self._queue: deque[tuple[Loaded, T]] = deque()

    def add(self, loaded: Loaded, result: T) -> None:
        self._queue.append((loaded, result))
        self.drain(keep=_RUN_AHEAD)

    @property
    def is_idle(self) -> bool:
        """Whether the devices have finished all that they were given."""
        return not self._queue or jax.tree.leaves(self._queue[-1][1])[0].is_ready()

    def drain(self, keep: int = 0) -> None:
        while len(self._queue) > keep:
            loaded, result = self._queue.popleft()
            with waiting_for(self._what):
                for leaf in jax.tree.leaves(result):
                    leaf.block_until_ready()
            self._read(loaded, result)
