"""Claims a folder for a job of several hosts."""

import contextlib
import uuid
from collections.abc import Iterator

from jaxpar import cluster
from jaxpar._errors import InputError, shorten
from jaxpar.cluster import on_first_rank
from jaxpar.storage import Confirm, Location, claimed


@contextlib.contextmanager
def claimed_by_all(folder: Location) -> Iterator[Confirm]:
    """On all hosts: rank 0 holds the folder, once it is sure that all of them see the same one."""
    confirms: list[Confirm] = [lambda: None]
    with contextlib.ExitStack() as held:
        on_first_rank(lambda: confirms.append(held.enter_context(claimed(folder))))
        if cluster.world_size() > 1:
            _check_shared(folder)
        yield confirms[-1]


def _check_shared(folder: Location) -> None:
    name = cluster.broadcast(f".probe-{uuid.uuid4().hex}")
    on_first_rank((folder / name).mark)
    try:
        problem = None if folder.names(name) else "can't see a file that rank 0 wrote there"  # Listing refreshes NFS.
    except (OSError, InputError) as error:
        problem = f"can't read it ({error})"
    problems = {rank: text for rank, text in enumerate(cluster.gather(problem)) if text}
    on_first_rank((folder / name).delete)
    if problems:
        raise InputError(
            f"The folder {folder} isn't shared: rank {shorten(problems)} {next(iter(problems.values()))}. "
            "Use a folder on a file system that all hosts mount, or a bucket that all may write."
        )
