"""Data: which examples form a step depends on the seed and the step's number alone."""

from jaxpar.data._batch import Batch
from jaxpar.data._identities import IdentitySampler
from jaxpar.data._sources import map

__all__ = ["Batch", "IdentitySampler", "map"]
