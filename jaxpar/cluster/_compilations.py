"""JAX's cache of compiled programs, and what it takes for several processes to compile alike."""

import logging
import os
import tempfile
import threading
from pathlib import Path

from jaxpar._activity import Activity, doing
from jaxpar.cluster._group import exchange, unshared
from jaxpar.storage import Location

_log = logging.getLogger("jaxpar")
_CACHE_BYTES = 4 * 10**9
_COMPILE_EVENTS = "/jax/core/compile/"  # Tracing, lowering and compiling.


def keep_in(folder: Path) -> None:
    """Turns the cache on, unless the user has named a folder for it."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"]:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        _log.warning("Compiled steps aren't kept: can't write to %s (%s). Set JAXPAR_CACHE.", folder, error.strerror)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    # Building a model compiles many small programs, which add up.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)


def cache_location() -> str | None:
    """The cache's folder or bucket, or None if nothing is kept."""
    import jax

    settings = jax.config.values
    return settings["jax_compilation_cache_dir"] if settings["jax_enable_compilation_cache"] else None


def keep_only_if_shared() -> None:
    """Either all ranks use one cache, or none uses any.

    Only rank 0 writes to it. With a cache on each host, rank 0 would skip a compilation that the others start, and on
    GPUs they would wait for its share of the autotuning for ever.
    """
    import jax

    locations = exchange("the check of the compilation cache", location := cache_location())
    if location and all(each and "://" not in each for each in locations):
        is_shared = not unshared(Location.of(location))
    else:
        is_shared = len(set(locations)) == 1
    if not is_shared:
        jax.config.update("jax_enable_compilation_cache", False)
        _log.info(
            "Compiled steps aren't kept, since the ranks have no cache that all of them share. To keep them, set "
            "JAX_COMPILATION_CACHE_DIR to a writable folder that every host sees."
        )


def count_as_slow_work() -> None:
    """Keeps a long compilation from counting as a stall. JAX's own events tell of the user's programs too."""
    import jax

    open_in: dict[int, list[Activity]] = {}  # By thread.

    def begin(event: str, *_: object, **__: object) -> None:
        if event.startswith(_COMPILE_EVENTS):
            activity = doing("compiling", slow=True)
            open_in.setdefault(threading.get_ident(), []).append(activity)
            activity.__enter__()

    def end(event: str, *_: object, **__: object) -> None:
        if event.startswith(_COMPILE_EVENTS) and (activities := open_in.get(threading.get_ident())):
            activities.pop().__exit__(None, None, None)

    jax.monitoring.register_scalar_listener(begin)
    jax.monitoring.register_event_duration_secs_listener(end)


def leave_out_source_lines() -> None:
    """On jax 0.12, CPU processes deadlock if their programs differ in no more than the paths and lines they name.

    That happens if the script lies elsewhere on one host, if ranks call a step from different lines, or if one loads
    it from the cache. Other backends may match programs in the same way, so all go without.
    """
    import jax

    if "JAX_TRACEBACK_IN_LOCATIONS_LIMIT" not in os.environ:
        jax.config.update("jax_traceback_in_locations_limit", 0)
