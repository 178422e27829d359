"""The one rule for which arrays of a model are split between devices, and along which axis.

A weight is split along an axis that the user has chosen for its name. Where there is no such choice, its shape decides.
"""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpar._errors import shorten

_log = logging.getLogger("jaxpar")

SplitAxis = int | None

LARGE = 2**18
"""An array of this many elements is worth a collective of its own, whatever the model."""
_SMALL_SHARE = 1 / 16


@dataclass(frozen=True)
class Slicing:
    """Says where each of a model's arrays lies.

    Attributes:
        mesh: Arrays are split over its last axis, and replicated over any other.
        smallest: Arrays of fewer elements are replicated, unless the user has chosen an axis for them.
        chosen: By a weight's name, its shape and the axes that the user wants split. With no axis, it stays whole.
    """

    mesh: Mesh
    smallest: float
    chosen: Mapping[str, tuple[tuple[int, ...], Sequence[int]]] = field(default_factory=dict)

    @classmethod
    def of(cls, weights: Mapping[str, Any], axes: Mapping[str, Sequence[int]], mesh: Mesh) -> "Slicing":
        """Leaves whole the smallest of the weights, up to a sixteenth of the model, but no large one."""
        chosen = {name: (np.shape(weights[name]), each) for name, each in axes.items()}
        counts = Counter(int(np.size(weight)) for weight in weights.values())
        room = _SMALL_SHARE * sum(size * count for size, count in counts.items())
        for size, count in sorted(counts.items()):
            room -= size * count
            if room < 0 or size >= LARGE:
                return cls(mesh, min(size, LARGE), chosen)
        return cls(mesh, LARGE, chosen)

    @property
    def parts(self) -> int:
        return self.mesh.devices.shape[-1]

    def _allowed(self, shape: tuple[int, ...], name: str) -> Sequence[int]:
        """An optimizer's moment or an average lies like the weight whose name ends its own, if their shapes agree."""
        parts = name.split("/")
        for ending in ("/".join(parts[start:]) for start in range(len(parts))):
            if ending in self.chosen and self.chosen[ending][0] == shape:
                return self.chosen[ending][1]
        return range(len(shape)) if math.prod(shape) >= self.smallest else ()

    def axis(self, shape: tuple[int, ...], name: str = "") -> SplitAxis:
        """The longest allowed axis that divides evenly. The first of three or more comes last: a scan may run on it."""
        even = [axis for axis in self._allowed(shape, name) if self.parts > 1 and shape[axis] % self.parts == 0]
        return max(even, key=lambda axis: (axis > 0 or len(shape) < 3, shape[axis]), default=None)

    def warn_of_uneven(self, weights: Mapping[str, Any]) -> None:
        sizes = {name: np.size(weight) for name, weight in weights.items()}
        large = {name: np.shape(weights[name]) for name, size in sizes.items() if size >= LARGE}
        whole = {
            name: shape
            for name, shape in large.items()
            if self._allowed(shape, name) and self.axis(shape, name) is None
        }
        if self.parts > 1 and sum(sizes[name] for name in whole) > _SMALL_SHARE * sum(sizes.values()):
            fitting = math.gcd(
                self.parts, *(max(math.gcd(size, self.parts) for size in shape) for shape in large.values())
            )
            _log.warning(
                "Each device holds all of %s, since no axis that may be split divides into %d slices. Change those "
                "sizes%s.",
                shorten((f"{name} {shape}" for name, shape in whole.items()), 3),
                self.parts,
                f", or give fsdp_group={fitting}" if fitting > 1 else " or the number of devices",
            )

    def along(self, axis: SplitAxis) -> NamedSharding:
        spec = () if axis is None else (*[None] * axis, self.mesh.axis_names[-1])
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def sharding(self, shape: tuple[int, ...], name: str = "") -> NamedSharding:
        return self.along(self.axis(shape, name))
