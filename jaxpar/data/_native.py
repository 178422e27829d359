"""What jaxpar's own sources can tell a loader beyond their examples. A user's source gets the defaults."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import numpy as np

from jaxpar import cluster
from jaxpar._activity import doing
from jaxpar._errors import InputError, MissingExtra
from jaxpar.data._order import Blocks

MapInOrder = Callable[[Callable[[Any], Any], Iterable[Any]], Generator[Any, None, None]]
"""Works like Python's `map`, on the trainer's workers."""


class SourceError(InputError):
    """A fault of a whole source, such as a server that is down. Skipping an example would only hide it."""


NEVER_SKIPPED = (SourceError, MissingExtra, MemoryError)


class Native:
    """The base of jaxpar's own sources."""

    def parts(self) -> dict[str, Any]:
        """Returns the sources that this one combines, by the names that messages give them."""
        return {}

    def prepare(self, map_in_order: MapInOrder) -> None:
        """Is called on all hosts together before the first read, so that they can share what has to be done once."""
        for part in self.parts().values():
            native(part).prepare(map_in_order)

    def streamed(self, map_in_order: MapInOrder) -> Any:
        """Returns this source with each large `pack` in it turned into a stream, or None if it has none."""
        return None

    def blocks(self) -> Blocks | None:
        """Returns the runs of examples that are cheap to read together, or None if any order costs the same."""
        return None

    def fetch(self, indices: np.ndarray) -> None:
        """Announces the examples that are read next."""

    def make_room(self, examples: int) -> None:
        """Asks that this many more examples of each strand stay cached."""

    def files(self) -> dict[str, str]:
        """Returns digests of the files and of all that decides their order. A run is refused if one changes."""
        digests: dict[str, str] = {}
        for name, part in self.parts().items():
            length = {} if isinstance(part, Unsized) else {"the length": str(len(part))}
            digests |= {f"{key} of {name}": value for key, value in (length | native(part).files()).items()}
        return digests

    def checksum(self, most_bytes: int) -> str | None:
        """Returns a digest of every byte in the files, if they are on this host and no larger than `most_bytes`."""
        return None


class Unsized(Native, ABC):
    """A source with no length: a mixture or a stream."""

    @abstractmethod
    def each(self, wrap: Callable[[Any], Any]) -> "Unsized":
        """Returns the same source with `wrap` applied to whatever its examples are read from."""

    @abstractmethod
    def locate(self, index: int) -> tuple[Any, int]:
        """Returns the source that holds an example, and its index there."""

    @abstractmethod
    def schedule(self, batch_size: int, seed: int, shuffle: bool, drop_last: bool) -> Any:
        """Returns the `Schedule` that cuts this source into steps."""


_PLAIN = Native()


def native(source: Any) -> Native:
    return source if isinstance(source, Native) else _PLAIN


def survey(
    label: str, work: Callable[[Any], Any], parts: Sequence[Any], map_in_order: MapInOrder, *, together: bool
) -> list[Any]:
    """Returns `work(part)` for each part, with a progress bar. If all hosts call it `together`, each does a share."""
    from rich.console import Console
    from rich.progress import track

    rank, size = (cluster.rank(), cluster.world_size()) if together else (0, 1)
    own, hidden = parts[rank::size], cluster.rank() > 0 or not sys.stderr.isatty()
    with doing(label.lower(), patient=True):
        found = map_in_order(work, own)
        results = list(track(found, label, len(own), console=Console(stderr=True), transient=True, disable=hidden))
    shares = cluster.gather(results) if together else [results]
    return [shares[number % size][number // size] for number in range(len(parts))]
