"""What jaxpar knows of GPUs and TPUs, from their makers' data sheets."""

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxpar._jaxpr import Program, flops_of

_GIB = 2**30


@dataclass(frozen=True)
class Chip:
    """One accelerator.

    Attributes:
        kind: JAX's `device_kind` for it.
        memory: In bytes.
        peak: Dense bfloat16 FLOP/s.
    """

    kind: str
    memory: int
    peak: float

    @property
    def available(self) -> int:
        """What JAX may use of the memory."""
        return self.memory


@dataclass(frozen=True)
class Gpu(Chip):
    """A GPU, with the facts that XLA's compiler would otherwise ask the driver for."""

    capability: int
    cores: int
    gigahertz: float
    bandwidth: float
    cache_mib: int

    @property
    def available(self) -> int:
        names = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
        return int(self.memory * float(next(filter(None, map(os.environ.get, names)), 0.75)))


@dataclass(frozen=True)
class Tpu(Chip):
    """A TPU. `slices` are the shapes that can be rented, by their number of chips."""

    slices: dict[int, str]


_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8", 512: "8x8x8"}
_CUBIC |= {1024: "8x8x16", 2048: "8x16x16"}

CHIPS: dict[str, Chip] = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 85_100_000_000, 312e12, 8, 108, 1.41, 2.039e12, 40),
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", 42_300_000_000, 312e12, 8, 108, 1.41, 1.555e12, 40),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 84_900_000_000, 989e12, 9, 132, 1.98, 3.352e12, 50),
    "h200": Gpu("NVIDIA H200", 150_000_000_000, 989e12, 9, 132, 1.98, 4.8e12, 50),
    "b200": Gpu("NVIDIA B200", 191_500_000_000, 2250e12, 10, 148, 1.965, 7.672e12, 126),
    "v5e": Tpu("TPU v5 lite", 16 * _GIB, 197e12, _FLAT),
    "v5p": Tpu("TPU v5", 95 * _GIB, 459e12, _CUBIC),
    "v6e": Tpu("TPU v6 lite", 32 * _GIB, 918e12, _FLAT),
}


class FlopMeter:
    """Counts a run's FLOPs, on hardware whose peak is known."""

    def __init__(self, devices: Sequence[Any]) -> None:
        peak = next((chip.peak for chip in CHIPS.values() if chip.kind == devices[0].device_kind), 0)
        self.done, self._peak = 0.0, peak * len(devices)
        self._per_step: dict[Hashable, float] = {}

    def add(self, form: Hashable, steps: int, program: Callable[[], Program]) -> None:
        """Counts so many more steps. `program` is called only once for each `form` of batch."""
        if self._peak:
            if form not in self._per_step:
                self._per_step[form] = flops_of(program())
            self.done += steps * self._per_step[form]

    def describe(self, per_second: float) -> str:
        return f"{per_second / 1e12:,.1f} TFLOP/s ({per_second / self._peak:.0%} of the bfloat16 peak)"


def float32_products(platform: str, matmul_precision: str | None) -> str | None:
    """What a product of float32 arrays rounds its inputs to, if anything. Its sums are float32 in any case."""
    if platform == "cpu" or matmul_precision in ("highest", "float32"):
        return None
    if matmul_precision not in (None, "default", "bfloat16", "high", "tensorfloat32"):
        return matmul_precision  # One of JAX's named algorithms.
    if platform == "tpu":
        return "three passes of bfloat16" if matmul_precision in ("high", "tensorfloat32") else "bfloat16"
    return "TF32 where the GPU has it"
