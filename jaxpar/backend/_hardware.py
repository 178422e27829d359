"""What jaxpar knows of GPUs and TPUs from their data sheets, and stand-ins for them that XLA can compile for."""

import functools
import importlib.util
import os
import re
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from jax.experimental import topologies

from jaxpar._errors import InputError
from jaxpar._host import host_memory
from jaxpar._jaxpr import Program, flops_of

_GIB = 2**30
_GPUS_PER_HOST, _MOST_GPUS = 8, 16384
_SECONDS_PER_HOP = 1e-6

planned_for: ContextVar[str | None] = ContextVar("jaxpar_planned_for", default=None)
"""The platform of the absent devices that a step is being traced for, if it is."""

# Unless it is told all this, libtpu asks a cloud's metadata server where it is, and reports its uptime.
_TPU_ALONE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_LOG_DIR": "disabled",
}


@dataclass(frozen=True)
class Chip:
    """One accelerator.

    Attributes:
        kind: JAX's `device_kind` for it.
        memory: In bytes.
        peak: Dense bfloat16 FLOP/s.
        bandwidth: The bytes a second of its memory.
        link: The bytes a second that it can send to others of its host. For a TPU, it is to those of its slice.
        network: The bytes a second that it can send to other hosts.
    """

    kind: str
    memory: int
    peak: float
    bandwidth: float
    link: float
    network: float

    @property
    def to_host(self) -> float:
        """The bytes a second between it and its host's memory, while its neighbours do the same."""
        return 25e9

    def exchange(self, size: float, times: int, devices: int, stride: int = 1) -> float:
        """The seconds to gather or to scatter `size` bytes in so many parts, among every `stride`th device."""
        is_in_a_host = devices * stride <= _GPUS_PER_HOST
        # Those of the ring that share a host use all their network cards together.
        rate = self.link if is_in_a_host else min(self.link, 0.8 * self.network * max(_GPUS_PER_HOST // stride, 1))
        return (devices - 1) * (size / devices / rate + times * _SECONDS_PER_HOP)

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
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 85_100_000_000, 312e12, 2.039e12, 300e9, 25e9, 8, 108, 1.41, 40),
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", 42_300_000_000, 312e12, 1.555e12, 300e9, 25e9, 8, 108, 1.41, 40),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 84_900_000_000, 989e12, 3.352e12, 450e9, 50e9, 9, 132, 1.98, 50),
    "h200": Gpu("NVIDIA H200", 150_000_000_000, 989e12, 4.8e12, 450e9, 50e9, 9, 132, 1.98, 50),
    "b200": Gpu("NVIDIA B200", 191_500_000_000, 2250e12, 7.672e12, 900e9, 50e9, 10, 148, 1.965, 126),
    "v5e": Tpu("TPU v5 lite", 16 * _GIB, 197e12, 0.819e12, 200e9, 200e9, _FLAT),
    "v5p": Tpu("TPU v5", 95 * _GIB, 459e12, 2.765e12, 600e9, 600e9, _CUBIC),
    "v6e": Tpu("TPU v6 lite", 32 * _GIB, 918e12, 1.64e12, 448e9, 448e9, _FLAT),
}
_STAND_INS = {"gpu": CHIPS["a100"], "tpu": CHIPS["v5e"], "cpu": Chip("cpu", 0, 1e11, 2e10, 5e9, 1e9)}


def chip_of(device: Any) -> Chip:
    """The device's chip. For one that isn't listed, a like one stands in, which is enough to compare two steps."""
    known = (chip for chip in CHIPS.values() if chip.kind == device.device_kind)
    return next(known, _STAND_INS.get(device.platform, _STAND_INS["gpu"]))


def memory_stat(devices: Sequence[Any], name: str) -> list[int]:
    """One of JAX's figures for these devices' memory, such as "bytes_limit". A CPU has none."""
    return [stats[name] for device in devices if name in (stats := device.memory_stats() or {})]


def compiled_from(lowered: Any) -> Any:
    """Compiles a step. One for absent GPUs will never run, so no time goes into its kernels' speed."""
    quick = {
        "xla_gpu_autotune_level": 0,
        "xla_backend_optimization_level": 0,
        "xla_llvm_disable_expensive_passes": True,
    }
    return lowered.compile(quick if planned_for.get() == "gpu" else None)


def capacity_of(devices: Sequence[Any]) -> int:
    """The most bytes that each of a host's devices can hold. Emulated devices share the host's memory."""
    return min(memory_stat(devices, "bytes_limit"), default=host_memory() // len(devices))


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


@dataclass(frozen=True)
class Hardware:
    """A number of chips of one kind, written like "h100:8"."""

    name: str
    count: int

    @classmethod
    def parse(cls, text: str) -> "Hardware":
        match = re.fullmatch(r"([a-z0-9-]+)(?::([0-9]{1,9}))?", str(text).strip().lower())
        if not match or match[1] not in CHIPS:
            raise InputError(
                f"hardware must be a chip and a count, like 'h100:8', not {text!r}. The chips are {', '.join(CHIPS)}."
            )
        chip, count = CHIPS[match[1]], int(match[2] or 1)
        if isinstance(chip, Tpu) and count not in chip.slices:
            raise InputError(f"A {match[1]} slice has {', '.join(map(str, chip.slices))} chips, not {count}.")
        if not 0 < count <= _MOST_GPUS or (count > _GPUS_PER_HOST and count % _GPUS_PER_HOST):
            raise InputError(
                f"The GPUs must be 1 to {_GPUS_PER_HOST}, or whole hosts of {_GPUS_PER_HOST} up to {_MOST_GPUS:,} "
                f"in all, not {count}."
            )
        return cls(match[1], count)

    @property
    def chip(self) -> Chip:
        return CHIPS[self.name]

    def __str__(self) -> str:
        return f"{self.name}:{self.count}"


@functools.cache
def absent_devices(hardware: Hardware) -> list[Any]:
    chip = hardware.chip
    return _gpus(chip, hardware.count) if isinstance(chip, Gpu) else _tpus(hardware)


def _gpus(gpu: Gpu, count: int) -> list[Any]:
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        raise InputError('Compiling for absent GPUs needs Linux and XLA\'s GPU compiler: pip install "jaxpar[plan]".')
    shape = f"1x{-(-count // _GPUS_PER_HOST)}x{min(count, _GPUS_PER_HOST)}"
    describe = functools.partial(
        topologies.get_topology_desc, gpu.kind, "cuda", target_config=_target_config(gpu), topology=shape
    )
    # JAX drops the plugin if CUDA's libraries are missing, though compiling needs none. It may have done so already.
    with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
        try:
            return describe().devices
        except NotImplementedError:
            importlib.import_module("jax_plugins.xla_cuda13").initialize()
            return describe().devices


def _target_config(gpu: Gpu) -> str:
    """XLA's `GpuTargetConfigProto`, as text. The constants are CUDA's limits for compute capability 8.0 to 10.0."""
    is_ampere = gpu.capability == 8
    shared_memory = (164 if is_ampere else 228) * 1024
    extension = "NONE" if is_ampere else "ACCELERATED_FEATURES"
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.kind}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {gpu.capability} feature_extension: {extension} }}
            core_count: {gpu.cores}
            fpus_per_core: {64 if is_ampere else 128}
            clock_rate_ghz: {gpu.gigahertz}
            device_memory_size: {gpu.memory}
            memory_bandwidth: {int(gpu.bandwidth)}
            l2_cache_size: {gpu.cache_mib << 20}
            shared_memory_per_core: {shared_memory}
            shared_memory_per_block_optin: {shared_memory - 1024}
            shared_memory_per_block: 49152
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: 2048
            thread_dim_limit_x: 1024
            thread_dim_limit_y: 1024
            thread_dim_limit_z: 64
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
            dnn_version: "9.23.0"
            device_interconnect_info {{ active_links: {12 if is_ampere else 18} }}
        }}
    """


def _tpus(hardware: Hardware) -> list[Any]:
    if not importlib.util.find_spec("libtpu"):
        raise InputError('Compiling for absent TPUs needs Linux and XLA\'s TPU compiler: pip install "jaxpar[tpu]".')
    assert isinstance(hardware.chip, Tpu)
    if not any(Path("/dev").glob("accel[0-9]*")) and not any(Path("/dev/vfio").glob("[0-9]*")):  # No TPU is here.
        os.environ.update(_TPU_ALONE | {name: os.environ[name] for name in _TPU_ALONE if name in os.environ})
    # A host has four chips unless the slice is smaller than that.
    bounds = {"chips_per_host_bounds": [1, 1, 1]} if hardware.count == 1 else {}
    name = f"{hardware.name}:{hardware.chip.slices[hardware.count]}"
    return topologies.get_topology_desc(name, "tpu", **bounds).devices
