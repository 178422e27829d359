"""Which examples come next. To the loop, data is a position and a stream of batches, some of which end an epoch."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxpar import cluster
from jaxpar._errors import InputError, check_count
from jaxpar._trees import fingerprint, named_leaves
from jaxpar.data._given import as_source
from jaxpar.data._loader import Loaded, Loader, Workers, map_on
from jaxpar.data._native import MapInOrder, native
from jaxpar.data._pack import STREAMED
from jaxpar.data._schedules import Pick, Sampler, Schedule
from jaxpar.data._streams import digest


@dataclass(frozen=True)
class Limit:
    """Where a run ends: at whichever total comes first."""

    epochs: int | None
    steps: int | None

    def __post_init__(self) -> None:
        if self.epochs is None and self.steps is None:
            raise InputError("fit needs to know when to stop. Pass epochs=, steps= or both.")
        for name, total in vars(self).items():
            check_count(name, total, 0, optional=True)


class Feed:
    """The batches of one `fit`, from a given step to the run's limit.

    Attributes:
        epoch: How many epochs the batches given so far have finished.
        pause: Waits until no worker reads the data.
        name_of: Names an example by its index and its path.
        identity: What a run must keep in order to be continued, and what all hosts must agree on.
    """

    def __init__(
        self, schedule: Schedule, loader: Loader, limit: Limit, step: int, stored: Mapping[str, Any] | None = None
    ) -> None:
        """`stored` is the `position` of an earlier feed."""
        if schedule.is_endless and limit.steps is None:
            raise InputError("A mixture has no epochs, so fit would never end. Pass steps=.")
        self._schedule, self._loader, self._limit = schedule, loader, limit
        self.pause, self.name_of = loader.pause, loader.name_of
        first_epoch_steps = schedule.epoch_steps(0)
        self._step, (self.epoch, self._number) = step, schedule.locate(step, stored)
        self._epoch_steps = schedule.epoch_steps(self.epoch)
        self._resume = stored if stored and stored["step"] == step else {}
        self.identity: dict[str, Any] = {
            "data_length": schedule.length,
            "epoch_steps": first_epoch_steps,
            "shuffle": schedule.shuffle,
            "drop_last": schedule.drop_last,
            **({"files": loader.files} if loader.files else {}),
            **vars(limit),
        }

    def describe(self) -> str:
        return self._schedule.describe()

    @property
    def position(self) -> dict[str, Any]:
        """The feed's place, as JSON. With the step alone, a sampler or an iterable would replay earlier epochs."""
        place = {"step": self._step, "epoch": self.epoch, "number": self._number}
        return {**self._resume, **place, "first_epoch_steps": self.identity["epoch_steps"]}

    def follow(self, earlier: dict[str, Any]) -> None:
        """Refuses a limit in epochs if the steps taken under the `earlier` identity count as other epochs now."""
        before, now = earlier["epoch_steps"], self.identity["epoch_steps"]
        if self._step and self._limit.epochs is not None and len({before, now} - {None}) > 1:
            raise InputError(
                f"An epoch now has {now} steps, not {before}, so epochs= can't count the {self._step} steps taken. "
                "Give the run's total as steps=, or make a new Trainer from trainer.model, which counts from 0."
            )

    @property
    def is_over(self) -> bool:
        epochs, steps = self._limit.epochs, self._limit.steps
        return (epochs is not None and self.epoch >= epochs) or (steps is not None and self._step >= steps)

    @property
    def last_step(self) -> int | None:
        """The run's last step. It is an estimate if epochs differ in length, and None while nothing is known."""
        ends = [] if self._limit.steps is None else [self._limit.steps]
        if self._limit.epochs is not None and self._epoch_steps:
            ends.append(self._step + (self._limit.epochs - self.epoch) * self._epoch_steps - self._number)
        return min(ends, default=None)

    def row_counts(self, first: Pick) -> set[int]:
        """Returns the numbers of rows that steps have in the epoch of `first`, if the run gets to that epoch's end."""
        end = self._step - first.number - 1 + (first.epoch_steps or 0)
        return self._schedule.row_counts(first.epoch) if end <= (self._limit.steps or end) else set()

    def batches(self, *, data_may_change: bool = True) -> Generator[Loaded, None, None]:
        """With `data_may_change`, no batch is loaded before its epoch begins, so it sees what a callback has done."""
        first_step, last_step = self._step, self._limit.steps
        while not self.is_over:
            until_epoch = self.epoch + 1 if data_may_change else self._limit.epochs
            picks = self._schedule.picks(self.epoch, self._number, until_epoch=until_epoch)
            picks = itertools.islice(picks, last_step and last_step - self._step)
            with contextlib.closing(self._loader.batches(picks)) as loading:
                for loaded in loading:
                    pick = loaded.pick
                    if self._step == first_step:
                        agree_on_examples(pick)
                    self._step, self._epoch_steps = self._step + 1, pick.epoch_steps or self._epoch_steps
                    (self.epoch, self._number), self._resume = pick.following, pick.resume
                    yield loaded


def training_source(
    data: Any,
    *,
    sampler: Sampler | None = None,
    workers: Workers = 0,
    stored_files: Mapping[str, str] | None = None,
    alone: bool = False,
) -> Any:
    """Returns the source that a run trains on: `data`, with each large `pack` in it turned into a stream.

    Args:
        stored_files: The "files" of the run that is continued. If that began on measured rows, it keeps them.
        alone: Whether this host calls it without the others.
    """
    source = as_source(data)
    if sampler is not None or (stored_files and not any(name.startswith(STREAMED) for name in stored_files)):
        return source
    # One thread means that reads never overlap, which a thread for each pack would break.
    map_in_order = functools.partial(map_on, 0 if workers in (None, 1) else workers)
    if not alone:
        _index_files(source, map_in_order)
    return native(source).streamed(map_in_order) or source


def _index_files(source: Any, map_in_order: MapInOrder) -> None:
    """Prepares only the innermost sources, so that they know their lengths and no pack is measured."""
    if not (parts := native(source).parts()):
        native(source).prepare(map_in_order)
    for part in parts.values():
        _index_files(part, map_in_order)


def agree_on_batch(indices: Any, data: Any) -> None:
    """Refuses a job whose hosts have picked other examples for their first step, or have other shapes."""
    if cluster.world_size() > 1:
        shapes = {name: f"{leaf.dtype}{list(leaf.shape[1:])}" for name, leaf in named_leaves(data).items()}
        cluster.agree(
            {"first step's examples (the sampler's choice)": fingerprint(indices), "examples' shapes": shapes}
        )


def agree_on_examples(pick: Pick) -> None:
    """Refuses a job whose hosts get other examples from an iterable."""
    if pick.examples is not None and cluster.world_size() > 1:
        cluster.agree(
            {"iterable's first examples (it must not split itself by rank)": digest(list(map(digest, pick.examples)))}
        )
