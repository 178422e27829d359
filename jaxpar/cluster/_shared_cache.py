"""Either all ranks use one cache of compiled programs, or none uses any.

Only rank 0 writes to it. With a cache on each host, rank 0 would skip a compilation that the others start, and on GPUs
they would wait for its share of the autotuning for ever.
"""

import contextlib
import logging
import os
import uuid
from pathlib import Path

from jaxpar.cluster import _compilations
from jaxpar.cluster._group import exchange, rank

_log = logging.getLogger("jaxpar")
_MEETING = "the check of the compilation cache"


def keep_cache_only_if_shared() -> None:
    location = _compilations.cache_location()
    locations = exchange(_MEETING, location)
    if not any(locations):
        return
    if location is not None and all(each and "://" not in each for each in locations):
        shares = _sees_first_ranks_files(Path(location))
    else:
        shares = [each == locations[0] for each in locations]
    if not all(shares):
        _compilations.keep_none()
        _log.info(
            "Compiled steps aren't kept, since the ranks have no cache that all of them share. To keep them, set "
            "JAX_COMPILATION_CACHE_DIR to a writable folder that every host sees."
        )


def _sees_first_ranks_files(folder: Path) -> list[bool]:
    """Equal paths prove nothing: each host may have a disk of its own there."""
    name = f".probe-{uuid.uuid4().hex}"
    if rank() == 0:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
    probe = folder / exchange(_MEETING, name)[0]
    sees = exchange(_MEETING, os.access(probe, os.R_OK))
    if rank() == 0 and sees[0]:
        probe.unlink(missing_ok=True)
    return sees
