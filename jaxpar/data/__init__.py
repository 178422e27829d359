"""Data: which examples form a step depends on the seed and the step's number alone."""

from jaxpar.data._identities import IdentitySampler
from jaxpar.data._mix import mix
from jaxpar.data._pack import pack
from jaxpar.data._processes import Processes
from jaxpar.data._shards._source import shards
from jaxpar.data._sources import map
from jaxpar.data._token_budget import TokenBudgetSampler
from jaxpar.parallel._batch import Batch

__all__ = ["Batch", "IdentitySampler", "Processes", "TokenBudgetSampler", "map", "mix", "pack", "shards"]
