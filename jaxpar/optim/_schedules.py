"""Schedules: functions of the number of updates made so far, counted from 0."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxpar._errors import InputError, check_count


def step_decay(
    rate: float, milestones: Sequence[int] = (), *, every: int | None = None, factor: float = 0.1, floor: float = 0.0
) -> optax.Schedule:
    """Multiplies `rate` by `factor` at each milestone, or once `every` so many steps, down to `floor`."""
    check_count("every", every, optional=True)
    if milestones and every:
        raise InputError("step_decay takes milestones or every, not both.")

    def schedule(step: Any) -> jax.Array:
        drops = step // every if every else jnp.sum(step >= jnp.asarray(milestones))
        return jnp.maximum(rate * factor ** jnp.asarray(drops, float), floor)

    return schedule


def cosine(rate: float, total: int, *, floor: float = 0.0) -> optax.Schedule:
    """Falls from `rate` to `floor` over `total` steps, along half a cosine, and stays there."""
    check_count("total", total)
    return lambda step: _glide(rate, floor, step / total)


def warmup(schedule: optax.ScalarOrSchedule, length: int, *, start: float = 0.0) -> optax.Schedule:
    """Multiplies a rate or a schedule by a ramp that rises from `start` to 1 over the first `length` steps."""
    check_count("length", length, 0)

    def warmed(step: Any) -> jax.Array:
        ramp = jnp.where(step < length, start + (1 - start) * step / max(length, 1), 1.0)
        return ramp * (schedule(step) if callable(schedule) else schedule)

    return warmed


class OneCycle(NamedTuple):
    rate: optax.Schedule
    momentum: optax.Schedule


def one_cycle(peak: float, total: int, *, rise: float = 0.3, momentum: tuple[float, float] = (0.95, 0.85)) -> OneCycle:
    """PyTorch's `OneCycleLR`, which `optax.cosine_onecycle_schedule` is not.

    The rate climbs from `peak / 25` for the share `rise` of `total` steps, then falls to `peak / 250,000` and stays.
    The momentum moves from the first value of `momentum` to the second and back.
    """
    check_count("total", total)
    if not 0 < rise < 1:
        raise InputError(f"rise must lie between 0 and 1, not {rise}.")
    top = rise * total - 1

    def cycle(first: float, middle: float, last: float) -> optax.Schedule:
        def schedule(step: Any) -> jax.Array:
            falling = _glide(middle, last, (step - top) / (total - 1 - top))
            return jnp.where(step <= top, _glide(first, middle, step / top), falling) if top > 0 else falling

        return schedule

    return OneCycle(cycle(peak / 25, peak, peak / 25e4), cycle(momentum[0], momentum[1], momentum[0]))


def per_epoch(schedule: optax.Schedule, steps_per_epoch: int) -> optax.Schedule:
    """Turns a schedule of the epoch into one of the step, constant within each epoch."""
    check_count("steps_per_epoch", steps_per_epoch)
    return lambda step: schedule(step // steps_per_epoch)


def _glide(start: float, end: float, progress: Any) -> jax.Array:
    return end + (start - end) * (1 + jnp.cos(jnp.pi * jnp.clip(progress, 0, 1))) / 2
