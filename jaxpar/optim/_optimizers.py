"""Optimizers by name, groups of parameters, and schedules: functions of the number of updates made so far."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxpar._errors import InputError, check_choice, check_count
from jaxpar._trees import PyTree, matching, named_leaves

_NAMES = ("adafactor", "adagrad", "adam", "adamw", "lamb", "lars", "lion", "nadam", "radam", "rmsprop", "sgd")
_DECOUPLED_DECAY = ("adamw", "lamb", "lars", "lion")


def optimizer(
    name: str,
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: optax.ScalarOrSchedule | None = None,
    weight_decay: float = 0.0,
    clip_norm: float | None = None,
    **options: Any,
) -> optax.GradientTransformation:
    """An optax optimizer by name, whose learning rate the trainer can show.

    Args:
        name: adafactor, adagrad, adam, adamw, lamb, lars, lion, nadam, radam, rmsprop or sgd.
        momentum: For Adam and its kin, beta1. By default, optax's own.
        weight_decay: For adamw, lamb, lars and lion, their own decay. For the others, L2 added to the gradient.
        clip_norm: The largest norm of the gradient of all parameters that this optimizer updates, applied before the
            decay. Inside `groups` those are one group's; `groups` has a `clip_norm` for all of them together.
        options: Passed on to the optax function, such as `nesterov=True` or `b2=0.98`.
    """
    name = name.lower()
    check_choice("optimizer", name, _NAMES)
    factory = getattr(optax, name)
    accepted = inspect.signature(factory).parameters
    for option in options:
        check_choice(f"option of {name}", option, accepted)

    scheduled = {"learning_rate": learning_rate}
    if momentum is not None:
        momentum_name = next((key for key in ("b1", "momentum") if key in accepted), None)
        if momentum_name is None:
            raise InputError(f"{name} has no momentum. Leave it out.")
        scheduled[momentum_name] = momentum
    before = [] if clip_norm is None else [_clipping(clip_norm)]
    if name in _DECOUPLED_DECAY:
        options["weight_decay"] = weight_decay
    elif weight_decay:
        before.append(optax.add_decayed_weights(weight_decay))

    # Constants go in as schedules too. Injected as numbers, they would be read back from the checkpoint, and a rerun
    # with another rate would silently keep the old one.
    schedules = {key: value if callable(value) else optax.constant_schedule(value) for key, value in scheduled.items()}

    def build(learning_rate: Any, b1: Any = None, momentum: Any = None) -> optax.GradientTransformation:
        current = {"learning_rate": learning_rate, "b1": b1, "momentum": momentum}
        return optax.chain(*before, factory(**{key: current[key] for key in schedules}, **options))

    return optax.inject_hyperparams(build)(**schedules)


def groups(
    optimizers: Mapping[str, optax.GradientTransformation | None],
    *,
    default: optax.GradientTransformation | None,
    clip_norm: float | None = None,
) -> optax.GradientTransformation:
    """Gives each parameter the optimizer of the first pattern that matches its name; None freezes it.

    Args:
        optimizers: By glob over names like `backbone/layer1/0/conv/kernel`: `"head"`, `"*/bias"`.
        default: For all other parameters.
        clip_norm: The largest norm of the gradient of all groups together, applied first. Frozen ones don't count.
    """

    def labels(params: PyTree) -> PyTree:
        names = list(named_leaves(params))
        label = dict.fromkeys(names, "default")
        for number, pattern in reversed(list(enumerate(optimizers))):
            label.update(dict.fromkeys(matching(pattern, names), f"group{number}"))
        return jax.tree.unflatten(jax.tree.structure(params), list(label.values()))

    chosen = {"default": default} | {f"group{number}": group for number, group in enumerate(optimizers.values())}
    apart = optax.partition({label: group or optax.set_to_zero() for label, group in chosen.items()}, labels)
    if clip_norm is None:
        return apart
    clipping, frozen = _clipping(clip_norm), {label for label, group in chosen.items() if group is None}

    def update(gradients: PyTree, state: PyTree, params: PyTree = None, **more: Any) -> tuple[PyTree, PyTree]:
        live = jax.tree.map(lambda x, label: 0 * x if label in frozen else x, gradients, labels(gradients))
        return apart.update(clipping.update(live, optax.EmptyState())[0], state, params, **more)

    return optax.GradientTransformationExtraArgs(apart.init, update)


def _clipping(clip_norm: float) -> optax.GradientTransformation:
    if not clip_norm > 0:
        raise InputError(f"clip_norm must be positive or None, not {clip_norm}.")
    return optax.clip_by_global_norm(clip_norm)


def evaluation_inputs(weights: Iterable[str], state: Iterable[str]) -> dict[str, tuple[str, str]]:
    """For each weight that a schedule-free optimizer updates, the names of its `z` and of `b1` in the `state`.

    Such an optimizer trains one set of weights and is meant to be judged by another, which follows from those two.
    """
    state = set(state)
    roots = [name.removesuffix("weight_sum") for name in state if name.endswith("weight_sum")]
    return {
        weight: (f"{root}z/{weight}", f"{root}b1")
        for weight in weights
        for root in roots
        if {f"{root}z/{weight}", f"{root}b1"} <= state
    }


def evaluation_weights(
    weights: Mapping[str, Any], state: Mapping[str, Any], inputs: Mapping[str, tuple[str, str]]
) -> dict[str, Any]:
    """The weights to judge a schedule-free optimizer by. Its training weights are `b1 * these + (1 - b1) * z`."""
    return {
        name: ((weights[name] - (1 - state[b1]) * state[z]) / state[b1]).astype(weights[name].dtype)
        for name, (z, b1) in inputs.items()
    }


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
