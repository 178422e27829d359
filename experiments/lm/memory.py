"""Refuses a decoder that can't fit, before any data is read or any weight is drawn."""

import os

import jax

import jaxpar
from experiments.lm.settings import LmSettings
from jaxpar.models import Gpt2Config


def require_room(config: Gpt2Config, settings: LmSettings) -> None:
    """Counts only the weights and Adam's two moments, so whatever it refuses could never have run."""
    per_layer = 4 * config.width**2 + 2 * config.width * config.feed_forward
    weights = config.layers * per_layer + (config.vocabulary + config.positions) * config.width
    devices = settings.devices or jax.device_count()
    shares = (settings.fsdp_group or devices) if settings.strategy in ("auto", "fsdp") else 1
    needed = weights * 4 * (1 if settings.lora else 3) / shares
    if needed > (room := _memory_of_a_device(devices)):
        raise jaxpar.InputError(
            f"The decoder has {weights / 1e9:,.1f} billion weights, and training takes over {needed / 1e9:,.0f} GB "
            f"on each device, which has {room / 1e9:,.0f} GB. Give a smaller --decoder, or --strategy fsdp on more "
            "devices. `lm plan --hardware h100:64` tells what fits."
        )


def _memory_of_a_device(devices: int) -> float:
    """Emulated devices share their machine's memory."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return float(limit)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / max(devices // jax.process_count(), 1)
