import os
import statistics
import time
from collections import Counter

import jax
import numpy as np
import tyro

import jaxpar
from jaxpar._activity import waiting_for
from jaxpar.cluster import detect
from jaxpar.parallel import Placement
from jaxpar.runs import versions
from jaxpar.storage import cache_folder

_FLOATS, _ROUNDS = 1 << 20, 9


def doctor(cpu_devices: int | None = None, cloud_tpu: bool = False) -> int:
    """Shows versions, devices and the detected cluster, and times a collective. Run it under your launcher too.

    Args:
        cpu_devices: Emulate this many CPU devices in each process.
        cloud_tpu: Find the other hosts of a TPU slice by asking the cloud's metadata server.
    """

    def say(topic: str, text: str) -> None:
        if jaxpar.cluster.rank() == 0:
            print(f"{topic:<12}{text}", flush=True)

    if cloud_tpu:  # Until then, every host takes itself for rank 0.
        jaxpar.init(cpu_devices, cloud_tpu=True)
    say("versions", ", ".join(f"{name} {version}" for name, version in versions().items()))
    say("cache", str(cache_folder()))
    if (seat := detect(os.environ)) and seat.size > 1:
        host, port = seat.coordinator(os.environ)
        say("cluster", f"{seat.size} processes from {seat.launcher.name}, meeting at {host}:{port}")
    elif jaxpar.cluster.world_size() > 1:
        say("cluster", f"{jaxpar.cluster.world_size()} hosts of a Cloud TPU slice")
    else:
        say("cluster", "none detected: this is the only process")
    jaxpar.init(cpu_devices)
    kinds = Counter(device.device_kind for device in jax.devices())
    listed = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    say("devices", f"{listed}; {jax.local_device_count()} in this process")
    if jax.device_count() == 1:
        say("all-reduce", "not timed, with one device. --cpu-devices N emulates more.")
        return 0
    seconds, is_right = _time_all_reduce()
    say(
        "all-reduce", f"4 MiB from each device in {1e3 * seconds:.2f} ms; the sum is {'right' if is_right else 'WRONG'}"
    )
    return 0 if is_right else 1


def _time_all_reduce() -> tuple[float, bool]:
    strategy, times = Placement("sharded", None, jax.device_count(), 1), []
    rows = strategy.place_rows(np.ones((len(strategy.host_devices), _FLOATS), np.float32))
    add = jax.jit(lambda rows: rows.sum(0), out_shardings=strategy.replicated)
    with waiting_for("an all-reduce"):
        total = strategy.to_host(add(rows))
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            add(rows).block_until_ready()
            times.append(time.perf_counter() - start)
    return statistics.median(times), bool((total == jax.device_count()).all())


def main(arguments: list[str]) -> int:
    return tyro.cli(doctor, args=arguments, prog="python -m jaxpar doctor")
