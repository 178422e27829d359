"""Mixtures. Which source gives draw *n*, and which of its examples, is computed from *n*, so they have no state."""

import bisect
import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxpar._errors import InputError
from jaxpar.data._native import MapInOrder, Unsized, native
from jaxpar.data._sources import as_source, read
from jaxpar.data._strands import USUAL_STRANDS, StrandOrder, hashed, scattered, sides

_BITS = 38  # Of a share. What is left of 63 bounds the draws that are computed at once.
_AHEAD = 1 << 13


def mix(sources: Sequence[Any], weights: Sequence[float]) -> "Mixture":
    """Draws from `sources` in the shares that `weights` give, each shuffled and repeating on its own.

    A mixture has no end and no epochs, so bound it with `fit(steps=...)`, and evaluate its sources one by one.
    """
    if not isinstance(sources, list | tuple) or not isinstance(weights, list | tuple | np.ndarray):
        raise InputError("mix takes two lists, such as mix([web, books], [0.8, 0.2]).")
    if not sources or len(sources) != len(weights):
        raise InputError(f"mix needs one weight for each source, but got {len(weights)} for {len(sources)}.")
    if not all(isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf for weight in weights) or not any(
        weights
    ):
        raise InputError(f"mix's weights must be finite, at least 0 and not all 0, but are {list(weights)}.")
    parts = []
    for source, weight in zip(sources, weights, strict=True):
        source = as_source(source, may_be_empty=True)
        if isinstance(source, Unsized) and not isinstance(source, Mixture):
            raise InputError(
                "mix needs sources with a length. Read the files with shards, or interleave the iterables."
            )
        if weight:
            parts.append((source if isinstance(source, Mixture) else Mixture([source], lambda: np.ones(1)), weight))
    leaves = [source for part, _ in parts for source in part.sources]
    return Mixture(leaves, lambda: np.concatenate([float(weight) * part.shares for part, weight in parts]))


class Mixture(Unsized):
    """Its examples are numbered through all sources in turn. `weigh` is put off, since it may need their lengths."""

    def __init__(self, sources: list[Any], weigh: Callable[[], np.ndarray]) -> None:
        self.sources, self._weigh = sources, weigh

    @functools.cached_property
    def starts(self) -> list[int]:
        lengths = [len(source) for source in self.sources]
        if not all(lengths):
            raise InputError(f"Source {lengths.index(0)} of the mixture is empty. Leave it out, or give it weight 0.")
        return np.cumsum([0, *lengths]).tolist()

    @functools.cached_property
    def shares(self) -> np.ndarray:
        weights = self._weigh()
        return weights / math.fsum(weights)

    def __iter__(self) -> Iterator[Any]:
        """The examples as `fit` draws them with seed 0 and batches of one."""
        return (read(self, int(index), (0, 0, draw)) for draw, (index,) in enumerate(self.steps(1, 0, 0)))

    def each(self, wrap: Callable[[Any], Any]) -> "Mixture":
        return Mixture([wrap(source) for source in self.sources], lambda: self.shares)

    def locate(self, index: int) -> tuple[Any, int]:
        number = bisect.bisect_right(self.starts, index) - 1
        return self.sources[number], index - self.starts[number]

    def prepare(self, map_in_order: MapInOrder) -> None:
        for source in self.sources:
            native(source).prepare(map_in_order)

    def fetch(self, indices: np.ndarray) -> None:
        for source, start, stop in zip(self.sources, self.starts, self.starts[1:], strict=False):
            native(source).fetch(indices[(indices >= start) & (indices < stop)] - start)

    def files(self) -> dict[str, str]:
        shares = {"the mixture's weights": " ".join(f"{share:.9g}" for share in self.shares)}
        return shares | {
            f"{name} of source {number}": digest
            for number, source in enumerate(self.sources)
            for name, digest in {"the length": str(len(source)), **native(source).files()}.items()
        }

    def steps(self, batch_size: int, seed: int | None, first: int) -> Iterator[np.ndarray]:
        """The examples of each step from `first` on, sorted by strand. With no seed, each source is read in order."""
        orders = [_Repeating(source, seed, number) for number, source in enumerate(self.sources)]
        count = max(_AHEAD // batch_size, 1) * batch_size
        while True:
            indices, side = np.zeros(count, np.int64), np.zeros(count)
            for number, (places, draws) in enumerate(self._deal(first * batch_size, count)):
                indices[places], side[places] = orders[number].at(draws)
                indices[places] += self.starts[number]
            by_strand = np.argsort(side.reshape(-1, batch_size), kind="stable")
            yield from np.take_along_axis(indices.reshape(-1, batch_size), by_strand, 1)
            first += count // batch_size

    def _deal(self, start: int, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each source: its places among `count` draws from `start`, and the numbers of its own draws there.

        Each takes its share, evenly spaced, of the places that the sources before it left.
        """
        places = np.arange(count)
        for number in range(len(self.sources)):
            share = round(self.shares[number] / math.fsum(self.shares[number:]) * 2**_BITS)
            earlier, rest = divmod(start * share + 2 ** (_BITS - 1), 2**_BITS)
            takes = np.diff((rest + np.arange(len(places) + 1) * share) >> _BITS) > 0
            yield places[takes], earlier + np.arange(takes.sum())
            places, start = places[~takes], start - earlier


class _Repeating:
    """One source's epochs, end to end."""

    def __init__(self, source: Any, seed: int | None, number: int) -> None:
        self._length, blocks = len(source), native(source).blocks()
        self._seed = None if seed is None else int(hashed(seed, number)[0])
        self._strands = blocks.strands if blocks else USUAL_STRANDS
        self._order = None
        if blocks and seed is not None:
            self._order = functools.lru_cache(1)(functools.partial(StrandOrder, blocks, self._seed))

    def at(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The example of each draw, and its side of the batch."""
        epochs, places = np.divmod(draws, self._length)
        indices = places.copy()
        if self._order and self._length > self._strands:
            for epoch in np.unique(epochs).tolist():
                indices[epochs == epoch] = self._order(epoch).at(places[epochs == epoch])
        elif self._seed is not None:
            indices = scattered(places, np.array([self._length]), hashed(self._seed, epochs))
        return indices, sides(places if self._length > self._strands else draws, self._strands)
