"""Starting JAX's backends. The only module that uses JAX's private names; it imports JAX when first called."""

import importlib.util
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxpar._backend._devices import DeviceRequest
from jaxpar._backend._scheduling import patient_threads
from jaxpar._errors import InputError

_log = logging.getLogger("jaxpar")
_CACHE_BYTES = 4 * 10**9


def _started() -> bool:
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def require_unstarted() -> None:
    if _started():
        raise InputError("jaxpar.init() came too late: JAX has already started. Call it before making any array.")


def process_count() -> int:
    import jax

    return jax.process_count()


def configure(request: DeviceRequest, cpu_devices: int | None) -> None:
    import jax

    if _started():
        present = jax.local_device_count("cpu") if cpu_devices else None
        if present != cpu_devices or request.gpus or request.platform not in (None, jax.default_backend()):
            require_unstarted()
        return
    if request.platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if cpu_devices:
        jax.config.update("jax_num_cpu_devices", cpu_devices)


def is_cpu_only(request: DeviceRequest) -> bool:
    """Answers without starting JAX, so that a program may still change its settings."""
    import jax

    if _started():
        return jax.default_backend() == "cpu"
    has_plugins = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    return request.platform == "cpu" or jax.config.values["jax_platforms"] == "cpu" or not has_plugins


def keep_compilations(folder: Path) -> None:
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


def avoid_cached_collectives() -> None:
    """On jax 0.12, CPU processes deadlock if one loads a step from the cache and another compiles it."""
    import jax

    if jax.__version_info__ >= (0, 11) and jax.default_backend() == "cpu":
        jax.config.update("jax_enable_compilation_cache", False)


def limit_gpus(gpus: Sequence[int]) -> None:
    import jax

    for option in ("jax_cuda_visible_devices", "jax_rocm_visible_devices"):
        jax.config.update(option, ",".join(map(str, gpus)))


def require_platform(platform: str | None) -> None:
    import jax

    if platform in ("gpu", "tpu") and jax.default_backend() != platform:
        extra = "cuda12] or jaxpar[cuda13" if platform == "gpu" else "tpu"
        raise InputError(f"JAX finds no {platform.upper()}. Install jaxpar[{extra}], or ask for 'cpu'.")


def join(
    coordinator: tuple[str, int], rank: int, size: int, own_address: str, gpus: list[int] | None, timeout: float
) -> None:
    import jax
    from jax._src import distributed, xla_bridge
    from jaxlib import _jax

    host, port = coordinator
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    jax.distributed.initialize(
        address,
        size,
        rank,
        gpus,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        **_yielding_to_the_hub(timeout),
    )
    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        # Left alone, Gloo listens on whatever the host's name resolves to: public for a job on one machine, and often
        # loopback for a job on several.
        def cpu_client() -> object:
            with patient_threads():
                collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=own_address)
                return xla_bridge.make_cpu_client(collectives)

        xla_bridge.register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)
    jax.devices()


def join_cloud_tpu(timeout: float) -> tuple[int, int, str]:
    """Lets JAX detect the slice. Returns the rank, the size, and the address of JAX's coordinator."""
    import jax
    from jax._src import distributed

    require_unstarted()
    jax.distributed.initialize(**_yielding_to_the_hub(timeout))
    found = distributed.global_state
    return found.process_id, found.num_processes, str(found.coordinator_address)


def _yielding_to_the_hub(timeout: float) -> dict[str, Any]:
    """Settings under which jaxpar, not JAX, sees SIGTERM and is the first to notice a failure."""
    import jax

    jax.config.update("jax_enable_preemption_service", False)
    longer = int(timeout) + 60
    return {
        "initialization_timeout": longer,
        "heartbeat_timeout_seconds": 2 * longer,
        "shutdown_timeout_seconds": longer,
    }
