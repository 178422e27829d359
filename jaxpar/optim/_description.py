"""What an optimizer is made of. An optax transformation is two functions, so that is read from what they close over."""

import contextlib
import functools
import numbers
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxpar._trees import PyTree, named_leaves

Variables = dict[Any, Any]

_OWN = ("optax.", "jaxpar.optim.")
_PLUMBING = ("chain", "named_chain", "with_extra_args_support", "identity")
_UNNAMED = "scale|scale_by_schedule|init_empty_state|inject_hyperparams|optimizer|groups|partition|masked"
_RENAMED = {"trace": "sgd", "set_to_zero": "frozen", "trace.decay": "momentum", "scale.step_size": "learning_rate"}
_GROUPS = ("transforms", "param_labels", "optimizers")  # The variables in which a partition holds its groups.
_SCHEDULES = ("sched_hps", "schedules", "step_size_fn")
_MOST_PARTS = 2000


def parts_of(optimizer: optax.GradientTransformation) -> list[str]:
    """Each transformation and schedule, such as `scale_by_adam(b1=0.9, b2=0.999)`. Stored runs hold these texts."""
    parts = ((_name(value), _numbers(inner, with_arrays=False)) for value, inner in _walk(optimizer.update))
    return [f"{name}({', '.join(f'{key}={x}' for key, x in found)})" for name, found in parts if name]


def settings_of(optimizer: optax.GradientTransformation) -> dict[str, Any]:
    """The settings that people compare, such as `{"name": "adam", "learning_rate": 0.001, "head.b1": 0.9}`."""
    pairs: list[tuple[str, Any]] = []
    for value, inner in _walk([optimizer.update, optimizer.init], skip=_GROUPS + _SCHEDULES):
        if name := _name(value):
            pairs += [] if re.fullmatch(_UNNAMED, name) else [("name", _RENAMED.get(name, name))]
            pairs += [(_RENAMED.get(f"{name}.{k}", k), abs(x) if name == "scale" else x) for k, x in _numbers(inner)]
            pairs += [pair for key, schedule in _schedules(inner).items() for pair in _schedule_settings(key, schedule)]
    for group, member in (groups := _groups(optimizer)).values():
        pairs += [(f"{group}.{key}" if group else key, x) for key, x in settings_of(member).items()]
    values = {key: list(dict.fromkeys(x for other, x in pairs if other == key)) for key, _ in pairs}
    if len(rates := values.get("learning_rate", [])) > 1 and 1 in rates:  # A `scale(-1)` only turns the sign.
        rates.remove(1)
    names = dict.fromkeys(name.removeprefix("scale_by_") for name in values.pop("name", []))
    name = " + ".join(names).replace("adam + add_decayed_weights", "adamw")
    name = " + ".join(x for x in name.split(" + ") if not x.startswith(("clip", "add_")))  # Their numbers show those.
    settings = {key: each[0] if len(each) == 1 else each for key, each in values.items()}
    return {"name": name or ("groups" if groups else "sgd"), **settings}


def learning_rates(optimizer: optax.GradientTransformation, state: PyTree) -> dict[str, Any]:
    """The rates of the latest update: "learning_rate", and "learning_rate/PATTERN" for each further group.

    An optimizer with no groups has one only if its state keeps it, as with `optax.inject_hyperparams`.
    """
    leaves, groups, rates = named_leaves(state), _groups(optimizer), {}
    for label, (group, member) in (groups or {None: ("", optimizer)}).items():
        own = {name: x for name, x in leaves.items() if not groups or f"inner_states/{label}/" in name}
        found = [x for name, x in own.items() if name.endswith("hyperparams/learning_rate")]
        if groups and not found:
            parts = [inner for _, inner in _walk(member.update, skip=_SCHEDULES)]
            lasts = [(x - 1).clip(0) for name, x in own.items() if name.endswith("count")]  # A schedule's comes last.
            found = [abs(x["step_size_fn"](last)) for x in parts if "step_size_fn" in x for last in lasts[-1:]]
            found += [abs(x["step_size"]) for x in parts if isinstance(x.get("step_size"), numbers.Real)]
        if found:
            rates[f"learning_rate/{group}" if group else "learning_rate"] = found[0]
    return rates


def _groups(optimizer: optax.GradientTransformation) -> dict[Any, tuple[str, optax.GradientTransformation]]:
    """By the label of each group of an `optax.partition`, its name and its optimizer. The default group has no name."""
    for value, inner in _walk(optimizer.update):
        if _name(value) == "partition":
            names = {}
            if _name(labels := inner["param_labels"]) == "groups":
                patterns = dict(_inside(labels))["optimizers"]
                names = {"default": "", **{f"group{number}": pattern for number, pattern in enumerate(patterns)}}
            return {label: (names.get(label, str(label)), each) for label, each in inner["transforms"].items()}
    return {}


def _schedules(inner: Variables) -> dict[str, optax.Schedule]:
    """The schedules among a transformation's variables, without the wrappers that optax puts around them."""
    if function := inner.get("step_size_fn"):
        is_wrapped = _name(function) == "scale_by_learning_rate"
        return {"learning_rate": dict(_inside(function))["learning_rate"] if is_wrapped else function}
    return {key: x.schedule_fn for key, x in inner.get("sched_hps", {}).items() if hasattr(x, "schedule_fn")}


def _schedule_settings(key: str, schedule: optax.Schedule) -> list[tuple[str, Any]]:
    """A schedule counts as its highest value. Its kind and its other numbers go under `key.schedule` and the like."""
    parts = [(value, inner) for value, inner in _walk(schedule) if callable(value)]
    pairs = [pair for _, inner in parts for pair in _numbers(inner)]
    if _name(schedule) == "constant_schedule":
        return [(key, number) for _, number in pairs]
    marks = [0, *(10**power for power in range(7))]
    turns = [int(number) + shift for _, number in pairs if 1 <= number < 2**30 for shift in (-1, 0, 1)]
    steps = np.array([*marks, *turns, *range(1000), *np.geomspace(1000, 1e7, 1000)], np.int32)
    values = np.abs(np.asarray(jax.lax.map(schedule, steps), float)).reshape(len(steps), -1).max(1)
    peak = float(f"{np.nan_to_num(values, posinf=0).max():.5g}")
    peak = next((x for _, x in pairs if abs(x - peak) < 1e-3 * peak), peak)  # It may lie between two steps.
    if not all(str(getattr(value, "__module__", "")).startswith(_OWN) for value, _ in parts):
        samples = ", ".join(f"{value:.4g}" for value in values[: len(marks)])  # The user's own code may do anything.
        means = ", ".join(f"{span.mean():.4g}" for span in np.split(values[-2000:], [100, 1000, 1250, 1500, 1750]))
        samples += " at steps 0, 1, 10, 100 and so on"
        return [(key, peak), (f"{key}.schedule", samples), (f"{key}.stage_means", means)]
    kind = " + ".join(name.removesuffix("_schedule") for value, _ in parts if (name := _name(value)))
    others = [(f"{key}.{name}", number) for name, number in pairs if number != peak]
    lists = [(name, x) for _, inner in parts for name, x in inner.items() if isinstance(x, list | tuple) and x]
    others += [(f"{key}.{name}", ", ".join(map(str, x))) for name, x in lists if isinstance(x[0], numbers.Real)]
    return [(key, peak), (f"{key}.schedule", kind), *others]


def _walk(root: Any, skip: tuple[str, ...] = ()) -> Iterator[tuple[Any, Variables]]:
    """Yields all that `root` holds, each with its own variables. It doesn't enter the variables named in `skip`."""
    waiting = [root]
    seen: dict[int, Any] = {}  # It holds them, so that no id is used twice.
    while waiting and len(seen) < _MOST_PARTS:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value
            yield value, (inner := dict(_inside(value)))
            held = [each for name, each in inner.items() if name not in skip]
            waiting += [each for each in held if callable(each) or isinstance(each, list | tuple | dict)][::-1]


def _name(value: Any) -> str:
    """The name of the function of optax's or jaxpar's that made this one; "" for anything else."""
    is_own = isinstance(value, types.FunctionType) and str(value.__module__).startswith(_OWN)
    name = value.__qualname__.partition(".")[0] if is_own else ""
    return "" if name in _PLUMBING or name.startswith("_") else name


def _inside(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                yield name, cell.cell_contents
    elif isinstance(value, optax.GradientTransformation):
        yield "update", value.update
    elif isinstance(value, list | tuple):
        yield from enumerate(value[:_MOST_PARTS])
    elif isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, functools.partial):
        yield from {"function": value.func, "arguments": value.args, **value.keywords}.items()
    elif isinstance(value, types.MethodType):
        yield "owner", vars(value.__self__) if type(value.__self__).__module__.startswith(_OWN) else None
    elif type(value).__module__.startswith(_OWN):
        yield from getattr(value, "__dict__", {}).items()


def _numbers(variables: Mapping[Any, Any], *, with_arrays: bool = True) -> Iterator[tuple[Any, Any]]:
    for name, value in variables.items():
        pairs = value.items() if isinstance(value, dict) and len(value) < 20 else [(name, value)]
        for key, each in pairs:
            is_scalar = isinstance(each, jax.Array | np.ndarray) and not each.shape and "key" not in str(each.dtype)
            if isinstance(each, numbers.Real):
                yield key, each
            elif with_arrays and is_scalar:
                yield key, float(f"{each.item().real:.7g}")
