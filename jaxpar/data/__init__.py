"""Data: which examples form a step depends on the seed and the step's number alone."""

from jaxpar.data._identities import IdentitySampler
from jaxpar.data._sources import map
from jaxpar.data._token_budget import TokenBudgetSampler
from jaxpar.parallel._batch import Batch

__all__ = ["Batch", "IdentitySampler", "TokenBudgetSampler", "map"]
