"""This process's place in the job, and exchanges of values between its processes, which are called ranks.

All ranks must call an exchange together, and in the same order. In a single process each returns at once.
"""

import contextlib
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from jaxpar._activity import doing
from jaxpar._errors import InputError, shorten
from jaxpar.cluster._environment import detect
from jaxpar.cluster._link import Link
from jaxpar.storage import Confirm, Location, claimed

T = TypeVar("T")
_BALLOT_SECONDS = 0.5


class membership:
    """What `init` learns when it joins a job."""

    link: Link | None = None
    local_rank = 0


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
    """The connection to the other ranks, or None in a lone process. A launched one that hasn't joined is refused."""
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


def agree(facts: Mapping[str, Any]) -> None:
    """Raises the same error on all ranks if they differ in any fact."""
    first, *others = exchange(f"the check of {next(iter(facts))}", dict(facts))
    for name, expected in first.items():
        for rank, other in enumerate(others, start=1):
            if other.get(name) != expected:
                raise InputError(
                    f"The hosts disagree on the {name}: rank 0 has {expected}, and rank {rank} has {other.get(name)}. "
                    "All hosts must run the same program with the same settings and the whole data set."
                )


class Ballot:
    """Lets any host's wish, such as to stop or to save, take effect on all of them at the same step.

    Rank 0 spaces the votes about half a second apart, by step number, so short steps don't each pay for an exchange.
    """

    def __init__(self) -> None:
        self._alone = world_size() == 1
        self._next_step, self._last = 0, (0, time.monotonic())

    def is_due(self, step: int) -> bool:
        return step >= self._next_step

    def count(self, step: int, **wishes: int) -> dict[str, int]:
        """Returns, on all ranks, the largest value that any of them gave for each wish."""
        if self._alone:
            return wishes
        (last_step, last_time), now = self._last, time.monotonic()
        steps = step - last_step if self._next_step else 0
        gap = max(1, min(2 * steps, int(steps * _BALLOT_SECONDS / max(now - last_time, 1e-6))))
        votes = exchange(f"the vote after step {step}", (gap, wishes))
        self._next_step, self._last = step + votes[0][0], (step, now)
        return {name: max(theirs[name] for _, theirs in votes) for name in wishes}


def unshared(folder: Location) -> dict[int, str]:
    """The ranks that don't see a file that rank 0 writes to this folder, with the reason for each.

    Equal paths prove nothing, since each host may have a disk of its own there.
    """
    probe, problem = folder / broadcast(f".probe-{uuid.uuid4().hex}"), None
    if rank() == 0:
        with contextlib.suppress(OSError, InputError):
            probe.mark()
    barrier()
    try:
        if not folder.names(probe.name):  # Listing refreshes what an NFS client knows.
            problem = "can't see a file that rank 0 wrote there" if rank() else "can't write there"
    except (OSError, InputError) as error:
        problem = f"can't read it ({error})"
    problems = {other: text for other, text in enumerate(gather(problem)) if text}
    on_first_rank(lambda: None if 0 in problems else probe.delete())
    return problems


@contextlib.contextmanager
def claimed_by_all(folder: Location) -> Iterator[Confirm]:
    """Has rank 0 claim a folder for the whole job, and checks that all ranks see that same folder."""
    confirms: list[Confirm] = [lambda: None]
    with contextlib.ExitStack() as held:
        on_first_rank(lambda: confirms.append(held.enter_context(claimed(folder))))
        if world_size() > 1 and (problems := unshared(folder)):
            raise InputError(
                f"The folder {folder} isn't shared: rank {shorten(problems)} {next(iter(problems.values()))}. "
                "Use a folder on a file system that all hosts mount, or a bucket that all may write."
            )
        yield confirms[-1]
