"""Which devices a process uses."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from jaxpar._errors import InputError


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
