"""Digests of a checkpoint's arrays, which are read one at a time."""

import hashlib
from dataclasses import dataclass

import numpy as np

from jaxpar.runs._catalog import Catalog
from jaxpar.runs._matching import WEIGHTS
from jaxpar.runs._reading import Reader
from jaxpar.runs._run_folder import read_config
from jaxpar.storage import Location, PathLike


@dataclass(frozen=True)
class Snapshot:
    """One checkpoint's arrays.

    Attributes:
        digests: Of each one's type, shape and bytes, by name. The weights come first.
    """

    step: int
    digests: dict[str, str]
    reader: Reader

    @classmethod
    def of(cls, run: PathLike, which: str | int) -> "Snapshot":
        read_config(run)
        catalog = Catalog(Location.of(run))
        manifest = catalog.choose(which)
        reader, names = (
            Reader(catalog, manifest),
            sorted(manifest["arrays"], key=lambda x: (not x.startswith(WEIGHTS), x)),
        )
        return cls(manifest["step"], {name: _digest(reader.whole(name)) for name in names}, reader)

    @property
    def digest(self) -> str:
        """It doesn't depend on how the arrays were split, or on the files that hold them."""
        return hashlib.sha256(repr(sorted(self.digests.items())).encode()).hexdigest()[:32]

    def differing(self, other: "Snapshot") -> list[str]:
        return [name for name in self.digests | other.digests if self.digests.get(name) != other.digests.get(name)]

    def difference(self, other: "Snapshot", name: str) -> str:
        if name not in self.digests.keys() & other.digests.keys():
            return f"only the {'first' if name in self.digests else 'second'} run has it"
        ours, theirs = self.reader.whole(name), other.reader.whole(name)
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"{ours.dtype}{list(ours.shape)} and {theirs.dtype}{list(theirs.shape)}"
        unequal = (_bytes(ours) != _bytes(theirs)).reshape(ours.size, -1).any(1)
        first, second = (x.ravel()[unequal].astype(complex) for x in (ours, theirs))
        return f"{unequal.sum():,} of {ours.size:,} values, by up to {np.abs(first - second).max():.3g}"


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _digest(array: np.ndarray) -> str:
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    digest.update(_bytes(array).data)
    return digest.hexdigest()
