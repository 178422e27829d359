"""Which devices a process uses."""

import re
from dataclasses import dataclass

from jaxpar._errors import InputError


@dataclass(frozen=True)
class DeviceRequest:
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

    def share(self, visible: str | None, place: int, sharers: int) -> list[int] | None:
        """This process's GPUs, None for all. `sharers` processes of its host made this request and see these GPUs.

        Args:
            visible: CUDA_VISIBLE_DEVICES. GPU numbers count within it.
            place: This process's number among the sharers.
        """
        if self.platform in ("cpu", "tpu") or (sharers == 1 and self.gpus is None):
            return None
        if self.gpus is None and not visible:
            return [place]
        pool = list(self.gpus or range(len((visible or "").split(","))))
        each = len(pool) // sharers
        if not each and self.platform == "gpu":
            raise InputError(f"{sharers} processes on this host can't share {len(pool)} GPU(s). Start fewer.")
        return pool[place * each : (place + 1) * each] or [place]
