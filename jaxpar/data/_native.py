"""What jaxpar's own sources tell a feed beyond their examples, and the survey that some make of their data first."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxpar import cluster
from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar.data._strands import Blocks
from jaxpar.storage import build_once, cache_folder

MapInOrder = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


class SourceError(InputError):
    """A fault of a whole source, such as a server that is down. Skipping an example would only hide it."""


class Native:
    def prepare(self, map_in_order: MapInOrder) -> None:
        """Called on all hosts together before the first read, so that they can share what has to be done once."""

    def blocks(self) -> Blocks | None:
        """The runs of examples that are cheap to read together; None if any order costs the same."""
        return None

    def fetch(self, indices: np.ndarray) -> None:
        """Says which examples are read next."""

    def make_room(self, examples: int) -> None:
        """Asks that this many more examples of each strand stay cached."""

    def files(self) -> dict[str, str]:
        """Digests of the files behind the examples, and of what decides their order, by name."""
        return {}


class Unsized(Native, ABC):
    """A source with no length: a mixture or a stream."""

    @abstractmethod
    def each(self, wrap: Callable[[Any], Any]) -> "Unsized":
        """The same, with `wrap` applied to whatever its examples are read from."""

    @abstractmethod
    def locate(self, index: int) -> tuple[Any, int]:
        """The source with a length that holds an example, and its index there."""


_PLAIN = Native()


def native(source: Any) -> Native:
    return source if isinstance(source, Native) else _PLAIN


def survey(
    label: str, work: Callable[[Any], Any], parts: Sequence[Any], map_in_order: MapInOrder, *, together: bool
) -> list[Any]:
    """`work(part)` for each part, with a progress bar. If all hosts call this `together`, each does a share."""
    from rich.console import Console
    from rich.progress import track

    rank, size = (cluster.rank(), cluster.world_size()) if together else (0, 1)
    own, hidden = parts[rank::size], cluster.rank() > 0 or not sys.stderr.isatty()
    with doing(label.lower(), patient=True):
        found = map_in_order(work, own)
        results = list(track(found, label, len(own), console=Console(stderr=True), transient=True, disable=hidden))
    shares = cluster.gather(results) if together else [results]
    return [shares[number % size][number // size] for number in range(len(parts))]


def surveyed_once(
    name: str, run: Callable[[bool], list[Any]], write: Callable[[list[Any], Path], None], *, together: bool
) -> Path:
    """The cached folder `name`, into which `write` puts what `run(together)` found."""
    if together and all(cluster.gather(not (cache_folder() / name).is_dir())):
        results = run(True)
        return build_once(name, lambda folder: write(results, folder))
    return build_once(name, lambda folder: write(run(False), folder))
