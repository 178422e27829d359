"""Data: which examples form a step depends on the seed and the step's number alone.

A *source* holds examples. A `Schedule` picks those of each step, a `Loader` reads this host's share of them, and a
`Feed` keeps a run's place.
"""

from jaxpar.data._collate import is_field
from jaxpar.data._feed import Feed, Limit, agree_on_batch, agree_on_examples, training_source
from jaxpar.data._fingerprints import data_fingerprint, quick_fingerprint
from jaxpar.data._given import as_source, map
from jaxpar.data._loader import Collate, Loaded, Loader, Workers, load_examples, map_on
from jaxpar.data._mix import mix, zip
from jaxpar.data._native import native
from jaxpar.data._pack import pack
from jaxpar.data._processes import Processes
from jaxpar.data._samplers import IdentitySampler, TokenBudgetSampler
from jaxpar.data._schedules import Pick, Sampler, Schedule, schedule_for
from jaxpar.data._shards import shards
from jaxpar.data._sources import is_array
from jaxpar.data._streams import StreamSchedule, digest
from jaxpar.parallel import Batch

__all__ = ["Batch", "IdentitySampler", "Processes", "TokenBudgetSampler", "map", "mix", "pack", "shards", "zip"]
