"""Which arrays of a model are split between devices, and along which axis."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpar._errors import shorten
from jaxpar._trees import PyTree

_log = logging.getLogger("jaxpar")

SplitAxis = int | None

LARGE = 2**18
"""An array of this many elements is worth a collective of its own, whatever the model."""
_SMALL_SHARE = 1 / 16


@dataclass(frozen=True)
class Slicing:
    """A rule for arrays of any shape, so that an optimizer's state and an average lie like their weights.

    Attributes:
        mesh: Arrays are split over its last axis, and replicated over any other.
        smallest: Arrays of fewer elements are replicated.
    """

    mesh: Mesh
    smallest: float

    @classmethod
    def of(cls, weights: PyTree, mesh: Mesh) -> "Slicing":
        """Leaves whole the smallest of the weights, up to a sixteenth of the model, but no large one."""
        counts = Counter(int(np.size(weight)) for weight in jax.tree.leaves(weights))
        room = _SMALL_SHARE * sum(size * count for size, count in counts.items())
        for size, count in sorted(counts.items()):
            room -= size * count
            if room < 0 or size >= LARGE:
                return cls(mesh, min(size, LARGE))
        return cls(mesh, LARGE)

    @property
    def parts(self) -> int:
        return self.mesh.devices.shape[-1]

    def _wants_split(self, shape: tuple[int, ...]) -> bool:
        return self.parts > 1 and math.prod(shape) >= self.smallest

    def axis(self, shape: tuple[int, ...]) -> SplitAxis:
        """The longest that divides evenly. The first of three or more comes last, since a scan may run along it."""
        even = [axis for axis, size in enumerate(shape) if size % self.parts == 0 and self._wants_split(shape)]
        return max(even, key=lambda axis: (axis > 0 or len(shape) < 3, shape[axis]), default=None)

    def warn_of_uneven(self, weights: Mapping[str, Any]) -> None:
        sizes = {name: np.size(weight) for name, weight in weights.items()}
        large = {name: np.shape(weights[name]) for name, size in sizes.items() if size >= LARGE}
        whole = {name: shape for name, shape in large.items() if self._wants_split(shape) and self.axis(shape) is None}
        if sum(sizes[name] for name in whole) > _SMALL_SHARE * sum(sizes.values()):
            fitting = math.gcd(
                self.parts, *(max(math.gcd(size, self.parts) for size in shape) for shape in large.values())
            )
            _log.warning(
                "Each device holds all of %s, since no axis divides into %d slices. Change those sizes%s.",
                shorten((f"{name} {shape}" for name, shape in whole.items()), 3),
                self.parts,
                f", or give fsdp_group={fitting}" if fitting > 1 else " or the number of devices",
            )

    def along(self, axis: SplitAxis) -> NamedSharding:
        spec = () if axis is None else (*[None] * axis, self.mesh.axis_names[-1])
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        return self.along(self.axis(shape))
