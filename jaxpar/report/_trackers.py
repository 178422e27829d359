"""Experiment trackers, which get every line of `metrics.jsonl` on rank 0."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from jaxpar.checkpoint._location import Location


class Tracker(ABC):
    @abstractmethod
    def _open(self, folder: Location | None, config: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def _add(self, kind: str, record: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def _close(self, interrupted: bool) -> None: ...
