"""Streams: sources that can only be read in order, such as a user's iterable, and how a run finds its place in one.

Every host goes through all the *items* of a stream and keeps its own rows, so a stream too gives one result on any
topology. An item is an example, or says where to find one. Maps run later, in the workers, on a host's rows alone.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
import json
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpar import storage
from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar.data._collate import is_field
from jaxpar.data._native import Unsized
from jaxpar.data._schedules import Pick, Schedule, schedule_for
from jaxpar.data._sources import read

_log = logging.getLogger("jaxpar")

NO_EPOCHS = "A mixture has no epochs. Leave out epoch=, and take as many batches as you need."
NO_END = "A mixture has no end, so it can't be evaluated or predicted. Pass its sources one by one."
READ_ONCE = "a generator or an iterator can be read only once, so pass an object whose __iter__ starts again."


class Epoch(NamedTuple):
    """Says which pass over a stream is meant. A user's iterable is told the number alone."""

    number: int
    seed: int
    shuffle: bool


Items = Generator[Any, None, None]
Find = Callable[[Any], tuple[Any, int]]


def alone(item: Any) -> tuple[Any, int]:
    """Returns a source that holds just this example, and its index there."""
    return {0: item}, 0


@dataclasses.dataclass(frozen=True, eq=False)
class Stream(Unsized):
    """A source that gives its examples one after another.

    Attributes:
        items: `items(epoch, state, cursor)` yields an epoch's items, from its start if `state` is None. It sets
            `cursor.state` to a function that returns the state which leads back to the next item.
        find: Leads from an item to the source that holds its example, and the index there. Workers are sent this.
        sources: The sources that the stream is made of, by name.
        settings: Whatever else decides its order, by name.
        iterable: The user's iterable, if the stream is just that.
        held: The items of one step, by their place in the epoch.
    """

    items: Any
    find: Find = alone
    sources: dict[str, Any] = dataclasses.field(default_factory=dict)
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    is_endless: bool = False
    iterable: Any = None
    held: Mapping[int, Any] = dataclasses.field(default_factory=dict)

    def __iter__(self) -> Iterator[Any]:
        """Yields the examples as the first epoch with seed 0 sees them."""
        with contextlib.closing(Cursor(self, Epoch(0, 0, True), {})) as cursor:
            for number, item in enumerate(cursor):
                yield read(*self.find(item), (0, 0, number))

    def each(self, wrap: Callable[[Any], Any]) -> "Stream":
        return dataclasses.replace(self, find=functools.partial(_find_wrapped, self.find, wrap))

    def holding(self, items: Mapping[int, Any]) -> "Stream":
        """Returns a source of just these items, which can be sent to a worker."""
        return Stream(None, self.find, held=items)

    def locate(self, index: int) -> tuple[Any, int]:
        return self.find(self.held[index])

    def parts(self) -> dict[str, Any]:
        return self.sources

    def files(self) -> dict[str, str]:
        return self.settings | super().files()

    def schedule(self, *settings: Any) -> "StreamSchedule":
        return StreamSchedule(self, None, *settings)


def _find_wrapped(find: Find, wrap: Callable[[Any], Any], item: Any) -> tuple[Any, int]:
    source, index = find(item)
    return wrap(source), index


def stream_of(iterable: Iterable[Any]) -> Stream:
    """Wraps a user's iterable. Its state is its own `state_dict`, or that of its iterator, or Grain's `get_state`."""

    def items(epoch: Epoch, state: Any, cursor: Cursor) -> Items:
        data: Any = iterable
        if hasattr(data, "set_epoch"):
            data.set_epoch(epoch.number)
        with contextlib.ExitStack() as stack:
            if (has_state := hasattr(data, "state_dict") and hasattr(data, "load_state_dict")) and state is not None:
                # The loaded state would otherwise be where the iterable's next use starts.
                stack.callback(data.load_state_dict, copy.deepcopy(data.state_dict()))
                data.load_state_dict(copy.deepcopy(state))
            examples = iter(data)
            if examples is not data and hasattr(examples, "close"):
                stack.callback(examples.close)
            cursor.state = data.state_dict if has_state else lambda: None
            for getter, setter in (("state_dict", "load_state_dict"), ("get_state", "set_state")):
                if not has_state and hasattr(examples, getter) and hasattr(examples, setter):
                    cursor.state = getattr(examples, getter)
                    if state is not None:
                        getattr(examples, setter)(copy.deepcopy(state))
            for example in examples:  # noqa: UP028 (`yield from` would close a generator that the user may go on with.)
                yield example

    return Stream(items, iterable=iterable)


def as_stream(source: Any, batch_size: int) -> Stream:
    """Makes any source a stream. If it isn't one, its items are its indices, as steps of `batch_size` have them."""
    if isinstance(source, Stream):
        return source

    def items(epoch: Epoch, state: int | None, cursor: Cursor) -> Items:
        cursor.state, (step, row) = lambda: cursor.taken, divmod(state or 0, batch_size)
        schedule = schedule_for(source, batch_size, epoch.seed, shuffle=epoch.shuffle)
        picks = schedule.picks(epoch.number, step, until_epoch=epoch.number + 1)
        yield from itertools.islice((index for pick in picks for index in pick.indices.tolist()), row, None)

    if isinstance(source, Unsized):
        return Stream(items, source.locate, is_endless=True)
    return Stream(items, lambda index: (source, index))


class Cursor(Iterator[Any]):
    """Reads one epoch of a stream, from a place that `mark` has returned, or from the start if that is empty.

    It goes there by the stream's state. If there is none, or it leads to another item, it reads up to the place.
    """

    def __init__(self, stream: Stream, epoch: Epoch, mark: Mapping[str, Any]) -> None:
        self._stream, self.epoch = stream, epoch
        state, taken, expected = mark.get("state"), mark.get("taken", 0), mark.get("next")
        if state is not None:
            self._open(state, taken)
            if expected is None or expected == self.mark()["next"]:
                return
            self.close()  # The state of a Hugging Face set, for one, leaves out its shuffle buffer.
        self._open(None, 0)
        if taken:
            _log.info("Reading the epoch's first %d examples again, to resume after them.", taken)
            with doing("reading an iterable up to the run's step", patient=True):
                deque(itertools.islice(self, taken), maxlen=0)
        if expected is not None and expected != self.mark()["next"]:
            self.close()
            raise InputError(
                f"The iterable gives other examples after the first {taken} of epoch {epoch.number + 1} than it did "
                "before, so the run would repeat some and miss others. Give it the same files and a fixed seed, or "
                "begin a new run from these weights, with start_from= or trainer.model."
            )

    def _open(self, state: Any, taken: int) -> None:
        self.state: Callable[[], Any] = lambda: state
        self.taken, self._items = taken, self._stream.items(self.epoch, state, self)
        self._ahead: list[Any] = []  # The next item, once `mark` has looked at it.
        self._mark: dict[str, Any] = {}

    def __next__(self) -> Any:
        item = self._ahead.pop() if self._ahead else next(self._items)
        self.taken, self._mark = self.taken + 1, {}
        return item

    def mark(self) -> dict[str, Any]:
        """Returns this place as JSON: the state if JSON can hold it, the items taken, and a digest of the next."""
        if not self._mark:
            state, copied = self.state(), None
            with contextlib.suppress(TypeError, ValueError):
                copied = json.loads(json.dumps(state, default=storage.jsonable, allow_nan=False))
            self._ahead = list(itertools.islice(self._items, 1))
            self._mark = {"state": copied, "taken": self.taken, "next": digest(self._ahead[0]) if self._ahead else None}
        return self._mark

    def close(self) -> None:
        self._items.close()


class StreamSchedule(Schedule):
    """Makes each pass over a stream an epoch. It reads a step ahead, to tell which step ends one."""

    def __init__(self, stream: Stream, *settings: Any) -> None:
        super().__init__(*settings)
        self._stream, self.iterable, self.is_endless = stream, stream.iterable, stream.is_endless
        self._stored: Mapping[str, Any] = {}
        # An iterator can't start again, so a later `fit` must go on from exactly where the last one left it.
        self._place: tuple[int, int] | None = None
        self._open: Iterator[Pick] = iter(())

    def describe(self) -> str:
        return "a stream" if self.iterable is None else "an iterable"

    def locate(self, step: int, stored: Mapping[str, Any] | None = None) -> tuple[int, int]:
        if stored and stored["step"] == step:
            self._stored = stored
            return stored["epoch"], stored["number"]
        place = 0, 0
        for pick in itertools.islice(self.picks(0), step):
            place = pick.following
        return place

    def picks(self, epoch: int, number: int = 0, *, until_epoch: int | None = None) -> Iterator[Pick]:
        if epoch and self.is_endless:
            raise InputError(NO_EPOCHS)
        if not isinstance(self.iterable, Iterator):
            yield from self._epochs(epoch, number, until_epoch)
            return
        if self._place is None:
            self._open = self._epochs(epoch, number, None)
        elif self._place != (epoch, number):
            raise InputError(
                "This iterator has been read past the run's step, and can't go back. Pass a new one from its start, "
                "or an object whose __iter__ starts again."
            )
        self._place = epoch, number
        while until_epoch is None or self._place[0] < until_epoch:
            pick = next(self._open)
            self._place = pick.following
            yield pick

    def single_pass(self) -> Iterator[Pick]:
        if self.is_endless:
            raise InputError(NO_END)
        return self._epoch(0, 0)

    def _epochs(self, first: int, number: int, until: int | None) -> Iterator[Pick]:
        for epoch in itertools.count(first) if until is None else range(first, until):
            yield from self._epoch(epoch, number if epoch == first else 0)

    def _epoch(self, epoch: int, number: int) -> Iterator[Pick]:
        size, least = self.batch_size, self.batch_size if self.drop_last else 1
        mark = {**self._stored, "taken": number * size} if number else {}
        with contextlib.closing(Cursor(self._stream, Epoch(epoch, self.seed, self.shuffle), mark)) as cursor:
            if len(items := list(itertools.islice(cursor, size))) < least:
                raise InputError(
                    f"The data gave no {'whole batch' if self.drop_last else 'example'} for step {number + 1} of "
                    f"epoch {epoch + 1}. If it isn't empty: {READ_ONCE}"
                )
            while len(items) >= least:
                mark, following = cursor.mark(), list(itertools.islice(cursor, size))
                rows, goes_on = number * size + np.arange(len(items)), len(following) >= least
                resume = {"state": mark["state"], "next": mark["next"]} if goes_on else {}
                yield Pick(rows, rows, size, epoch, number, None if goes_on else number + 1, items, resume)
                items, number = following, number + 1


def digest(example: Any) -> str:
    """Returns a digest of the numbers and the text in an example."""
    pieces = []
    for leaf in jax.tree.leaves(dict(example) if isinstance(example, Mapping) else example, is_leaf=is_field):
        with contextlib.suppress(ValueError):
            if (array := np.asarray(leaf)).dtype != object:
                pieces.append(array.tobytes())
    return storage.digest(pieces, 16)
