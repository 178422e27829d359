"""This process's place in the job, and exchanges of host values. In a single process they are trivial."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar.cluster._environment import detect
from jaxpar.cluster._link import Link

T = TypeVar("T")


@dataclass
class _Membership:
    link: Link | None = None
    local_rank: int = 0


membership = _Membership()


def rank() -> int:
    """This process's number, from 0. It is known before `init`, from the launcher's variables."""
    seat = membership.link or detect(os.environ)
    return seat.rank if seat else 0


def world_size() -> int:
    """The number of processes in the job."""
    seat = membership.link or detect(os.environ)
    return seat.size if seat else 1


def local_rank() -> int:
    """This process's number among those on its host."""
    if membership.link is None and (seat := detect(os.environ)):
        return seat.local_rank or 0
    return membership.local_rank


def require_link() -> Link | None:
    if membership.link is None and (seat := detect(os.environ)) and seat.size > 1:
        raise InputError(
            f"{seat.launcher.name} started this process as rank {seat.rank} of {seat.size}, but "
            "jaxpar.init() hasn't been called, so each process would work alone. Call it before making any array."
        )
    return membership.link


def exchange(name: str, value: T) -> list[T]:
    """Every rank's value. Ranks that meet under different names are out of step, which ends the job."""
    link = require_link()
    return [value] if link is None else link.exchange(name, value)


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank.

    Values are numbers, strings, bytes, paths and arrays, in lists, tuples, sets and dicts.
    """
    return exchange("a gather", value)


def broadcast(value: T, root: int = 0) -> T:
    """The value of rank `root`, on every rank."""
    if root not in range(world_size()):
        raise InputError(f"There is no rank {root} to broadcast from; the ranks are 0 to {world_size() - 1}.")
    return exchange(f"a broadcast from rank {root}", value if rank() == root else None)[root]  # type: ignore[return-value]


def barrier() -> None:
    """Waits until every rank has come here."""
    exchange("a barrier", None)


@contextlib.contextmanager
def slow_work(what: str = "doing slow work") -> Iterator[None]:
    """Marks a block or a function that is never a stall, however long the other ranks wait for it.

    `what` completes "rank 0 is ..." in messages. A rank that dies or freezes in it still ends the job.
    """
    with doing(str(what), patient=True):
        yield


def abort(message: str, status: int = 1) -> NoReturn:
    """Prints one message and ends every process of the job with `status`. Any one rank may call it alone."""
    if membership.link is not None:
        membership.link.abort(message if rank() == 0 else f"{message} (on rank {rank()})", status, everywhere=False)
    print(message, file=sys.stderr)
    raise SystemExit(status)


def on_first_rank(work: Callable[[], T]) -> T:
    """Runs `work` on rank 0 alone. All ranks get its result, or its error if that is about input or files."""
    if require_link() is None:
        return work()
    outcome: dict[str, Any] = {}
    if rank() == 0:
        try:
            outcome["result"] = work()
        except (InputError, OSError) as error:
            exchange("rank 0's turn", {"error": str(error), "input": isinstance(error, InputError)})
            raise
    outcome = exchange("rank 0's turn", outcome)[0]
    if "error" in outcome:
        raise (InputError if outcome["input"] else OSError)(outcome["error"])
    return outcome["result"]
