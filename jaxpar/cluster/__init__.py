"""Processes that work together: joining, exchanging host values, failing together, and once-per-host work."""

from jaxpar.cluster._devices import DeviceRequest
from jaxpar.cluster._environment import detect
from jaxpar.cluster._group import (
    Ballot,
    abort,
    agree,
    barrier,
    broadcast,
    claimed_by_all,
    gather,
    local_rank,
    on_first_rank,
    rank,
    slow_work,
    world_size,
)
from jaxpar.cluster._join import init, require_joined
from jaxpar.cluster._launch import Launch, launch
from jaxpar.cluster._logs import log_to_console, log_to_file
from jaxpar.cluster._signals import Preempted, StopSignals, leave_after
from jaxpar.storage import build_once, fetch, writing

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
    "writing",
]
