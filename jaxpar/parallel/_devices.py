"""Which devices a trainer uses."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxpar._errors import InputError, check_count


def choose_devices(wanted: int | Sequence[Any] | None) -> list[Any]:
    """The devices to use, grouped by process so that each host's slots are contiguous."""
    if not jax.sharding.get_abstract_mesh().empty:
        raise InputError(
            "jax.set_mesh is in effect, but jaxpar makes its own mesh. Pass a function that builds the model, which "
            "needs no mesh. Or build the model inside `with jax.set_mesh(mesh):`, and train after that block."
        )
    processes = jax.process_count()
    if isinstance(wanted, Sequence | np.ndarray):
        devices = list(wanted)
        if not devices or not all(isinstance(d, jax.Device) for d in devices) or len(set(devices)) < len(devices):
            raise InputError(f"devices must be a count or a list of distinct JAX devices, not {wanted!r}.")
    else:
        check_count("devices", wanted, optional=True)
        devices = jax.devices() if wanted is None else _first_devices(wanted, processes)
    if len({device.process_index for device in devices}) < processes:
        raise InputError(f"All {processes} processes need a device, but devices is {wanted!r}. Leave it out.")
    return sorted(devices, key=lambda device: device.process_index)


def _first_devices(count: int, processes: int) -> list[Any]:
    present = jax.devices()
    if count > len(present):
        raise InputError(
            f"{count} devices were asked for, but JAX has only {len(present)} ({present[0].platform}). Ask for fewer, "
            f"or emulate CPU devices with jaxpar.init(cpu_devices={-(-count // processes)}) before making any array."
        )
    if count == len(present):
        return present
    by_process = [[device for device in present if device.process_index == p] for p in range(processes)]
    chosen = [device for own in by_process for device in own[: count // processes]]
    if len(chosen) != count:
        raise InputError(f"{count} devices can't be shared equally by {processes} processes. Leave devices out.")
    return chosen
