"""Each kind of source has its own way from a step's number to its examples."""

import contextlib
import hashlib
import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxpar._errors import InputError
from jaxpar.data._collate import is_field
from jaxpar.data._cursor import Cursor
from jaxpar.data._mix import Mixture
from jaxpar.data._native import Unsized, native
from jaxpar.data._samplers import Pick, Sampler, Schedule, SizedSchedule
from jaxpar.data._sources import Stream

_log = logging.getLogger("jaxpar")


def schedule_for(
    source: Any,
    batch_size: int,
    seed: int,
    *,
    shuffle: bool = False,
    drop_last: bool = False,
    sampler: Sampler | None = None,
) -> Schedule:
    if isinstance(source, Unsized) and sampler is not None:
        raise InputError("A sampler needs data with a length, which a mixture or an iterable lacks. Leave it out.")
    if isinstance(source, Mixture):
        return _MixtureSchedule(source, None, batch_size, seed, shuffle, drop_last)
    if isinstance(source, Stream):
        return StreamSchedule(source.iterable, None, batch_size, seed, shuffle, drop_last)
    if not len(source):
        raise InputError("The data is empty: it has no examples. Check its path and any filter or split.")
    return SizedSchedule(native(source).blocks(), len(source), batch_size, seed, shuffle, drop_last, sampler)


class _MixtureSchedule(Schedule):
    """One epoch that never ends."""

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
            raise InputError("A mixture has no epochs. Leave out epoch=, and take as many batches as you need.")
        steps = self._mixture.steps(self.batch_size, self.seed if self.shuffle else None, number)
        rows = np.arange(self.batch_size)
        return (Pick(x, n * len(rows) + rows, len(rows), 0, n, None) for n, x in enumerate(steps, number))

    def single_pass(self) -> Iterator[Pick]:
        raise InputError("A mixture has no end, so it can't be evaluated or predicted. Pass its sources one by one.")


class StreamSchedule(Schedule):
    """Epochs are passes over the iterable. It is read a step ahead, to tell which step ends one."""

    def __init__(self, iterable: Any, *settings: Any) -> None:
        super().__init__(*settings)
        self.iterable = iterable
        self._stored: Mapping[str, Any] = {}
        # An iterator can't start again, so a later `fit` must go on from exactly where the last one left it.
        self._place: tuple[int, int] | None = None
        self._open: Iterator[Pick] = iter(())

    def describe(self) -> str:
        return "an iterable"

    def locate(self, step: int, stored: Mapping[str, Any] | None = None) -> tuple[int, int]:
        if stored and stored["step"] == step:
            self._stored = stored
            return stored["epoch"], stored["number"]
        place = 0, 0
        for pick in itertools.islice(self.picks(0), step):
            place = pick.following
        return place

    def picks(self, epoch: int, number: int = 0, *, until_epoch: int | None = None) -> Iterator[Pick]:
        if not isinstance(self.iterable, Iterator) or self._place is None:
            self._open = self._epochs(epoch, number)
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
        return self._epoch(0, 0, {})

    def _epochs(self, first: int, number: int) -> Iterator[Pick]:
        yield from self._epoch(first, number, self._stored if number else {})
        for epoch in itertools.count(first + 1):
            yield from self._epoch(epoch, 0, {})

    def _epoch(self, epoch: int, number: int, stored: Mapping[str, Any]) -> Iterator[Pick]:
        cursor, examples = self._enter(epoch, number, stored)
        with contextlib.closing(cursor):
            if not self._is_step(examples):
                raise InputError(
                    f"The iterable gave no {'whole batch' if self.drop_last else 'example'} for step {number + 1} of "
                    f"epoch {epoch + 1}. If it is a generator or an iterator, it can be read only once: pass an object "
                    "whose __iter__ starts again."
                )
            while self._is_step(examples):
                state, following = cursor.state(), self._take(cursor)
                rows, steps = number * self.batch_size + np.arange(len(examples)), None
                if not self._is_step(following):
                    steps, following = number + 1, []
                resume = {"state": state, "next": digest(following[0])} if following else {}
                yield Pick(rows, rows, self.batch_size, epoch, number, steps, examples, resume)
                examples, number = following, number + 1

    def _enter(self, epoch: int, number: int, stored: Mapping[str, Any]) -> tuple[Cursor, list[Any]]:
        """A cursor past step `number`, and that step's examples."""
        if stored.get("state") is not None:
            cursor = Cursor(self.iterable, epoch, stored["state"])
            if (examples := self._take(cursor)) and digest(examples[0]) == stored["next"]:
                return cursor, examples
            # That of a Hugging Face set, for one, leaves out its shuffle buffer.
            _log.info("The iterable's state doesn't lead back to the run's next example.")
            cursor.close()
        cursor = Cursor(self.iterable, epoch)
        if number:
            _log.info("Reading the epoch's first %d examples again, to resume after them.", number * self.batch_size)
            cursor.skip(number * self.batch_size)
        examples = self._take(cursor)
        if examples and stored.get("next") not in (None, digest(examples[0])):
            cursor.close()
            raise InputError(
                f"The iterable gives other examples after step {number} of epoch {epoch + 1} than it did before, so "
                "the run would repeat some and miss others. Give it the same files and a fixed seed, or begin a new "
                "run from these weights, with start_from= or trainer.model."
            )
        return cursor, examples

    def _take(self, cursor: Cursor) -> list[Any]:
        return list(itertools.islice(cursor.examples, self.batch_size))

    def _is_step(self, examples: list[Any]) -> bool:
        return len(examples) >= (self.batch_size if self.drop_last else 1)


def digest(example: Any) -> str:
    """Of the numbers and the text in an example."""
    found = hashlib.sha256()
    for leaf in jax.tree.leaves(dict(example) if isinstance(example, Mapping) else example, is_leaf=is_field):
        with contextlib.suppress(ValueError):
            if (array := np.asarray(leaf)).dtype != object:
                found.update(array.tobytes())
    return found.hexdigest()[:16]
