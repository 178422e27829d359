"""A run's history. A checkpoint holds its newest records, and names the files in `history/` that hold the rest."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from jaxpar import cluster
from jaxpar.cluster import on_first_rank
from jaxpar.storage import BucketError, Location, digest, for_each

Record = dict[str, float]

_RECENT_BYTES = 1 << 17
_log = logging.getLogger("jaxpar")


class History:
    """The files are named by their content and never change, so every checkpoint keeps its own past."""

    def __init__(self, run: Location | None) -> None:
        self._folder = run and run / "history"
        self.load({})

    def load(self, progress: Mapping[str, Any]) -> None:
        self.recent: list[Record] = list(progress.get("history", ()))
        self._earlier: list[str] = list(progress.get("earlier_history", ()))

    def stored(self) -> dict[str, Any]:
        """What a checkpoint holds of the history. Older records go into a file first, if they are many."""
        if self._folder and len(content := json.dumps(self.recent[:-1]).encode()) > _RECENT_BYTES:
            self._earlier.append(_name_of(content))
            self.recent = self.recent[-1:]
            if cluster.rank() == 0:
                (self._folder / self._earlier[-1]).write(content)
        return {"history": list(self.recent), "earlier_history": list(self._earlier)}

    def records(self) -> list[Record]:
        """Returns the whole history. All hosts must call it."""
        files = on_first_rank(lambda: for_each(self._read, self._earlier)) if self._folder else []
        return [*(record for content in files for record in json.loads(content)), *map(dict, self.recent)]

    def _read(self, name: str) -> bytes:
        assert self._folder is not None
        try:
            content = (self._folder / name).read()
        except BucketError:
            raise
        except OSError:
            content = b""
        if _name_of(content) != name:
            _log.warning("%s is missing or damaged, so the history lacks its records.", self._folder / name)
            return b"[]"
        return content


def _name_of(content: bytes) -> str:
    return f"{digest(content, 16)}.json"
