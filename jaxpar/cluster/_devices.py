"""Which devices a process uses, and starting JAX on them, alone or in a job. JAX is imported at the first call."""

import importlib.util
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxpar._errors import InputError
from jaxpar._host import patient_threads
from jaxpar._internals import bind_cpu_collectives, jax_has_started, jax_job


@dataclass(frozen=True)
class DeviceRequest:
    """What the user has asked for, such as `gpu:0,1`. None leaves the choice to JAX."""

    platform: str | None = None
    gpus: tuple[int, ...] | None = None

    @classmethod
    def parse(cls, text: str | None) -> "DeviceRequest":
        if text is None:
            return cls()
        match = re.fullmatch(r"(cpu|tpu|gpu)|gpu:(\d+(?:,\d+)*)", str(text).lower().replace(" ", ""))
        if not match:
            raise InputError(f"devices must be 'cpu', 'gpu', 'gpu:0,1' or 'tpu', not {text!r}.")
        return cls(match[1]) if match[1] else cls("gpu", tuple(dict.fromkeys(map(int, match[2].split(",")))))


@dataclass(frozen=True)
class GpuClaim:
    """What a process asks of its host's GPUs. Processes of one host with equal claims split what they claim.

    Attributes:
        numbers: The GPUs that the user or the launcher chose, counted within the visible ones.
        visible: CUDA_VISIBLE_DEVICES.
        task: The SLURM task, if it has GPUs of its own. Every such task sees them as number 0 and up.
    """

    numbers: tuple[int, ...] | None
    visible: str | None
    task: str | None

    @classmethod
    def of(cls, request: DeviceRequest, env: Mapping[str, str]) -> "GpuClaim | None":
        """This process's claim, or None if it uses no GPU."""
        visible = env.get("CUDA_VISIBLE_DEVICES")
        if request.platform in ("cpu", "tpu") or visible in ("", "-1", "NoDevFiles"):
            return None
        task = env.get("SLURM_PROCID") if visible and _task_has_own_gpus(env, _count(visible)) else None
        return cls(request.gpus or _launchers_choice(env), visible, task)

    def share(self, place: int, sharers: int) -> list[int] | None:
        """The GPUs of the process at `place` among the `sharers`: None for all it sees, empty if there are too few."""
        if self.numbers is None and sharers == 1:
            return None
        pool = list(self.numbers or range(_count(self.visible) if self.visible else sharers))
        each = len(pool) // sharers
        return pool[place * each : (place + 1) * each]


def _count(visible: str) -> int:
    return len(visible.strip(", ").split(","))


def _launchers_choice(env: Mapping[str, str]) -> tuple[int, ...] | None:
    for name in ("JAX_LOCAL_DEVICE_IDS", "FLAGS_selected_gpus"):  # The second is Paddle's.
        if text := env.get(name, "").replace(" ", ""):
            if not re.fullmatch(r"\d+(,\d+)*", text):
                raise InputError(f"The environment variable {name} must list GPU numbers, like 0,1, not {text!r}.")
            return tuple(map(int, text.split(",")))
    return None


def _task_has_own_gpus(env: Mapping[str, str], visible: int) -> bool:
    """Whether SLURM has bound this task to GPUs, as opposed to showing it all those of its node."""
    binding = env.get("SLURM_GPU_BIND") or env.get("SLURM_TRES_BIND", "").partition("gres/gpu:")[2]
    if binding.endswith("none"):
        return False
    per_task = re.search(r"(\d+)$", env.get("SLURM_GPUS_PER_TASK", "")) or re.search(
        r"gres[/:]gpu[^,]*[:=](\d+)", env.get("SLURM_TRES_PER_TASK", "")
    )
    if per_task:
        return visible <= int(per_task[1])
    # One GPU can't be split, so a task that sees one keeps it, whichever option brought that about.
    return visible == 1 or re.search("mask_gpu|per_task", binding) is not None


def require_unstarted() -> None:
    if jax_has_started():
        raise InputError("jaxpar.init() came too late: JAX has already started. Call it before making any array.")


def configure(request: DeviceRequest, cpu_devices: int | None) -> None:
    import jax

    if jax_has_started():
        present = jax.local_device_count("cpu") if cpu_devices else None
        if present != cpu_devices or request.gpus or request.platform not in (None, jax.default_backend()):
            require_unstarted()
        return
    if request.platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if cpu_devices:
        jax.config.update("jax_num_cpu_devices", cpu_devices)


def is_cpu_only(request: DeviceRequest) -> bool:
    """Whether only CPUs will be used. It doesn't start JAX, so that a program may still change its settings."""
    import jax

    if jax_has_started():
        return jax.default_backend() == "cpu"
    has_plugins = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    return request.platform == "cpu" or jax.config.values["jax_platforms"] == "cpu" or not has_plugins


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
        bind_cpu_collectives(own_address, patient_threads)
    jax.devices()


def connect_cpus() -> None:
    """Runs a first collective now, since Gloo connects then, and gives up on a rank that is 30 s late."""
    import jax
    import numpy as np

    if jax.default_backend() == "cpu" and jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("all",))
        split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("all"), jax.P()))
        ones = jax.make_array_from_callback((mesh.size,), split, lambda _: np.ones(1, np.float32))
        jax.jit(lambda ones: ones.sum(), out_shardings=whole)(ones).block_until_ready()


def join_cloud_tpu(timeout: float) -> tuple[int, int, str]:
    """Lets JAX detect the slice. Returns the rank, the size, and the address of JAX's coordinator."""
    import jax

    if not jax.distributed.is_initialized():
        require_unstarted()
        try:
            jax.distributed.initialize(**_yielding_to_the_hub(timeout))
        except ValueError as error:
            raise InputError(
                f"JAX finds no Cloud TPU slice here ({error}). Run this on each of a slice's hosts with jaxpar[tpu] "
                "installed, or leave out cloud_tpu (--cloud-tpu)."
            ) from None
    return jax_job()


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
