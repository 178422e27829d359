"""Sources made of several others: `mix` draws from one of them for each row, and `zip` from all."""

import bisect
import builtins
import contextlib
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxpar._errors import InputError, check_choice, check_count
from jaxpar.data._collate import is_field, refuse_masked
from jaxpar.data._given import as_source
from jaxpar.data._native import NEVER_SKIPPED, MapInOrder, SourceError, Unsized, native
from jaxpar.data._order import AHEAD, USUAL_STRANDS, Blocks, Repeating, hashed
from jaxpar.data._schedules import Pick, Schedule
from jaxpar.data._sources import Key, Keyed, read, where_is, why_unreadable
from jaxpar.data._streams import NO_END, NO_EPOCHS, READ_ONCE, Cursor, Epoch, Items, Stream, as_stream
from jaxpar.data._workers import Lru

_BITS = 38  # A share is a fraction with this many bits. What is left of 63 bounds the draws that are computed at once.
_MOST_STACKED = 1 << 16


def mix(sources: Sequence[Any], weights: Sequence[float]) -> "Mixture | Stream":
    """Draws from `sources` in the shares that `weights` give. Each repeats on its own, shuffled if it has a length.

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
    used = [(as_source(x, may_be_empty=True), float(w)) for x, w in builtins.zip(sources, weights, strict=True) if w]
    if any(isinstance(source, Stream) for source, _ in used):
        return _mixed_stream([source for source, _ in used], np.array([weight for _, weight in used]))

    def streamed(map_in_order: MapInOrder) -> Any:
        found = [native(source).streamed(map_in_order) or source for source, _ in used]
        return mix(found, [weight for _, weight in used]) if any(isinstance(x, Stream) for x in found) else None

    def weigh() -> np.ndarray:
        return np.concatenate([weight * (x.shares if isinstance(x, Mixture) else np.ones(1)) for x, weight in used])

    return Mixture([leaf for x, _ in used for leaf in (x.sources if isinstance(x, Mixture) else [x])], weigh, streamed)


class Mixture(Unsized):
    """A mixture of sources with a length. Which example is draw *n* is computed from *n*, so it has no state.

    Its examples are numbered through all sources in turn.

    Args:
        weigh: Returns the weights. It is called late, since it may need the sources' lengths.
        stream: Does the work of `streamed`.
    """

    is_endless = True

    def __init__(
        self, sources: list[Any], weigh: Callable[[], np.ndarray], stream: Callable[[MapInOrder], Any]
    ) -> None:
        self.sources, self._weigh, self._stream = sources, weigh, stream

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
        """Yields the examples as `fit` draws them with seed 0 and batches of one."""
        return (read(self, int(index), (0, 0, draw)) for draw, (index,) in enumerate(self.steps(1, 0, 0)))

    def each(self, wrap: Callable[[Any], Any]) -> "Mixture":
        def stream(map_in_order: MapInOrder) -> Any:
            return (found := self._stream(map_in_order)) and found.each(wrap)

        return Mixture([wrap(source) for source in self.sources], lambda: self.shares, stream)

    def locate(self, index: int) -> tuple[Any, int]:
        number = bisect.bisect_right(self.starts, index) - 1
        return self.sources[number], index - self.starts[number]

    def parts(self) -> dict[str, Any]:
        return _numbered(self.sources)

    def streamed(self, map_in_order: MapInOrder) -> Any:
        return self._stream(map_in_order)

    def fetch(self, indices: np.ndarray) -> None:
        for source, start, stop in builtins.zip(self.sources, self.starts, self.starts[1:], strict=False):
            native(source).fetch(indices[(indices >= start) & (indices < stop)] - start)

    def files(self) -> dict[str, str]:
        return _weights_setting(self.shares) | super().files()

    def schedule(self, *settings: Any) -> Schedule:
        return _MixtureSchedule(self, None, *settings)

    def steps(self, batch_size: int, seed: int | None, first: int) -> Iterator[np.ndarray]:
        """Yields the examples of each step from `first` on, sorted by strand. With no seed, nothing is shuffled."""
        orders = [Repeating(len(x), native(x).blocks(), seed, number) for number, x in enumerate(self.sources)]
        count = max(AHEAD // batch_size, 1) * batch_size
        while True:
            indices, side = np.zeros(count, np.int64), np.zeros(count)
            for number, (places, draws) in enumerate(_deal(self.shares, first * batch_size, count)):
                indices[places], side[places] = orders[number].at(draws)
                indices[places] += self.starts[number]
            by_strand = np.argsort(side.reshape(-1, batch_size), kind="stable")
            yield from np.take_along_axis(indices.reshape(-1, batch_size), by_strand, 1)
            first += count // batch_size


def _numbered(sources: list[Any]) -> dict[str, Any]:
    return {f"source {number}": source for number, source in enumerate(sources)}


@functools.lru_cache(256)
def _own_seed(seed: int, number: int) -> int:
    """Gives each source a seed of its own, so that it isn't shuffled or mapped as the others are."""
    return int(hashed(seed, number)[0])


def _weights_setting(shares: np.ndarray) -> dict[str, str]:
    return {"the mixture's weights": " ".join(f"{share:.9g}" for share in shares)}


def _deal(shares: np.ndarray, start: int, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each source's places among `count` draws from `start`, and the numbers of its own draws there.

    Each source takes its share, evenly spaced, of the places that the sources before it left.
    """
    places = np.arange(count)
    for number in range(len(shares)):
        share = round(shares[number] / math.fsum(shares[number:]) * 2**_BITS)
        earlier, rest = divmod(start * share + 2 ** (_BITS - 1), 2**_BITS)
        takes = np.diff((rest + np.arange(len(places) + 1) * share) >> _BITS) > 0
        yield places[takes], earlier + np.arange(takes.sum())
        places, start = places[~takes], start - earlier


class _MixtureSchedule(Schedule):
    """Gives the steps of a mixture, as one epoch that never ends."""

    is_endless = True

    def __init__(self, mixture: Mixture, *settings: Any) -> None:
        super().__init__(*settings)
        self._mixture = mixture

    def describe(self) -> str:
        return f"a mixture of {self._mixture.starts[-1]} examples"

    def locate(self, step: int, stored: Mapping[str, Any] | None = None) -> tuple[int, int]:
        return 0, step

    def picks(self, epoch: int, number: int = 0, *, until_epoch: int | None = None) -> Iterator[Pick]:
        if epoch:
            raise InputError(NO_EPOCHS)
        steps = self._mixture.steps(self.batch_size, self.seed if self.shuffle else None, number)
        rows = np.arange(self.batch_size)
        return (Pick(x, n * len(rows) + rows, len(rows), 0, n, None) for n, x in enumerate(steps, number))

    def single_pass(self) -> Iterator[Pick]:
        raise InputError(NO_END)


def _mixed_stream(sources: list[Any], weights: np.ndarray) -> Stream:
    """Mixes sources of which some are streams. An item is a source's number and an item of that source."""
    streams, shares = [as_stream(source, USUAL_STRANDS) for source in sources], weights / math.fsum(weights)
    finds = [stream.find for stream in streams]

    def items(epoch: Epoch, state: Any, cursor: Cursor) -> Items:
        cursors: list[Cursor] = []

        def open_source(number: int, place: Mapping[str, Any]) -> Cursor:
            own = Epoch(place["epoch"], _own_seed(epoch.seed, number), epoch.shuffle)
            return Cursor(streams[number], own, place)

        def take(number: int) -> Any:
            with contextlib.suppress(StopIteration):
                return next(cursors[number])
            cursors[number] = open_source(number, {"epoch": cursors[number].epoch.number + 1})
            with contextlib.suppress(StopIteration):
                return next(cursors[number])
            raise InputError(f"Source {number} of the mixture has run out. If it isn't empty: {READ_ONCE}")

        try:
            cursors.extend(itertools.starmap(open_source, enumerate(state or [{"epoch": 0}] * len(streams))))
            cursor.state = lambda: [{"epoch": each.epoch.number, **each.mark()} for each in cursors]
            for start in itertools.count(cursor.taken, AHEAD):
                owners = np.zeros(AHEAD, np.int64)
                for number, (places, _) in enumerate(_deal(shares, start, AHEAD)):
                    owners[places] = number
                yield from ((number, take(number)) for number in owners.tolist())
        finally:
            for each in cursors:
                each.close()

    return Stream(items, lambda item: finds[item[0]](item[1]), _numbered(sources), _weights_setting(shares), True)


def zip(sources: Mapping[str, Any], counts: Mapping[str, int] | None = None) -> "Zipped":
    """Data whose examples are dicts with an example of each of `sources`, under the same keys.

    The first source sets the length, and an epoch has each of its examples once. The others repeat, each shuffled on
    its own, so an example meets other partners in every epoch.

    Args:
        counts: `{"unlabelled": 7}` stacks 7 examples of that source in each example, along a new first axis.
    """
    if not isinstance(sources, Mapping) or not sources or not isinstance(counts, Mapping | None):
        raise InputError("zip takes dicts, such as zip({'labelled': a, 'unlabelled': b}, counts={'unlabelled': 7}).")
    sources = {name: as_source(source, may_be_empty=True) for name, source in sources.items()}
    for name, source in sources.items():
        if isinstance(source, Unsized):
            raise InputError(
                f"zip needs sources with a length, but {name!r} is a mixture or an iterable. Read files with shards, "
                "or make it a list. To weigh several sources, mix zips."
            )
    for name, count in (counts or {}).items():
        check_choice("source in counts", name, sources)
        check_count(f"counts[{name!r}]", count)
        if count > _MOST_STACKED:
            raise InputError(f"counts[{name!r}] is {count:,}, but zip stacks at most {_MOST_STACKED:,} examples.")
        if count > 1 and name == next(iter(sources)):
            raise InputError(f"{name!r} is zip's first source, which gives one example to each row. Put another first.")
    return Zipped(sources, {name: int(count) for name, count in (counts or {}).items()})


class Zipped(Keyed):
    """What `zip` returns. It is ordered like its first source, and a row's position decides its other examples."""

    def __init__(self, sources: dict[str, Any], counts: dict[str, int]) -> None:
        self._sources, self._counts, self._first = sources, counts, next(iter(sources.values()))
        self._orders: Lru[np.ndarray] = Lru(4 * len(sources))

    def __len__(self) -> int:
        for name, source in self._sources.items():
            if not len(source):
                raise SourceError(f"The source {name!r} of zip is empty. Check its path and any filter or split.")
        return len(self._first)

    def example(self, index: int, key: Key) -> dict[str, Any]:
        (seed, epoch, position), example = key, {}
        for number, (name, source) in enumerate(self._sources.items()):
            own_seed, count = _own_seed(seed, number), self._counts.get(name, 1)
            if number:
                first = (epoch * len(self._first) + position) * count
                found = [self._drawn(name, own_seed, draw) for draw in range(first, first + count)]
            else:
                found = [read(source, index, (own_seed, epoch, position))]
            example[name] = _stacked(name, found) if name in self._counts else found[0]
        return example

    def _drawn(self, name: str, seed: int, draw: int) -> Any:
        source, (run, place) = self._sources[name], divmod(draw, AHEAD)

        def order(_: Any) -> tuple[np.ndarray, int]:
            return Repeating(len(source), native(source).blocks(), seed, 0).at(run * AHEAD + np.arange(AHEAD))[0], 1

        index = int(self._orders.get((seed, run), order)[place])
        try:
            return read(source, index, (seed, 0, draw))
        except NEVER_SKIPPED:
            raise
        except Exception as error:
            raise InputError(f"in {name!r}: {why_unreadable(source, index, error)}") from error

    def describe(self, index: int) -> str:
        return where_is(self._first, index) or f"of {next(iter(self._sources))!r}"

    def parts(self) -> dict[str, Any]:
        return {repr(name): source for name, source in self._sources.items()}

    def blocks(self) -> Blocks | None:
        return native(self._first).blocks()

    def fetch(self, indices: np.ndarray) -> None:
        native(self._first).fetch(indices)

    def files(self) -> dict[str, str]:
        counts = " ".join(f"{name}={self._counts.get(name)}" for name in self._sources)
        return {"the sources or counts of zip": counts} | super().files()


def _stacked(name: str, examples: list[Any]) -> Any:
    """Stacks each field. Text stays as it is, in an array of objects, so that a later map can read it."""

    def stack(path: jax.tree_util.KeyPath, *values: Any) -> np.ndarray:
        refuse_masked(path, list(values))
        is_text = any(isinstance(value, str | bytes) for value in values)
        return np.array(values, object if is_text else None)

    try:
        plain = [dict(example) if isinstance(example, Mapping) else example for example in examples]
        return jax.tree.map_with_path(stack, *plain, is_leaf=lambda value: value is None or is_field(value))
    except ValueError as error:
        raise SourceError(
            f"zip can't stack the examples of {name!r} ({error}). Give them the same fields and shapes first, with "
            "jaxpar.data.map."
        ) from None
