"""Processes that work together: joining, exchanging host values, failing together, and once-per-host work."""

from jaxpar._files._fetch import fetch
from jaxpar._files._once import build_once
from jaxpar.cluster._group import abort, barrier, broadcast, gather, local_rank, rank, slow_work, world_size
from jaxpar.cluster._join import init

__all__ = [
    "abort",
    "barrier",
    "broadcast",
    "build_once",
    "fetch",
    "gather",
    "init",
    "local_rank",
    "rank",
    "slow_work",
    "world_size",
]
